"""One module for each group of subcommands. Each has `add_to(subparsers)`."""
