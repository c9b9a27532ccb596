"""What the commands share: flags, the connection to the master, and printing."""
