"""Chooses and opens the transport to each segment. The transports themselves are in native/."""
