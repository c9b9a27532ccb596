"""The subcommands, each in a module with `add_to(subparsers)`, and the helpers that they share."""
