"""kvpool's settings: `settings` lists them, and `sources` finds the value of each."""
