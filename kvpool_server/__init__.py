"""The daemons and command line of kvpool. Only the `kvpool` command is public."""
