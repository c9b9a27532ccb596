"""The master: a core that does no I/O, and the gRPC and HTTP shells around it."""
