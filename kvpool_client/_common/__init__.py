"""What the client and the server share: the protocol, settings, RPC and operating-system calls."""
