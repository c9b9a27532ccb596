"""The commands that only an admin may run."""
