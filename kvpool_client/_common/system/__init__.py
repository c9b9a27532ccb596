"""Small wrappers of the operating system: addresses, malloc, NUMA and waits."""
