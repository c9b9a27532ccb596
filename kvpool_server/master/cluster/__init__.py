"""What the master knows of the pool: segments, their sessions and drains, and namespaces."""
