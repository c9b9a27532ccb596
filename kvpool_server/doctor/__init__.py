"""The checks of `kvpool doctor`."""
