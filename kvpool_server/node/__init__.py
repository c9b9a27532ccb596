"""The node: lends one segment of memory to the pool."""
