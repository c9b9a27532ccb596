"""The chaos test: a real pool under load, while processes and network links fail at random."""
