"""The subcommands of `kvpool`. Each module's `add_to(commands)` adds its own to the parser."""
