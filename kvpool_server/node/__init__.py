"""The node: lends a segment of memory to the pool, and optionally one of disk."""
