"""The Agent class, its blocking calls, its background thread and the node that it can start."""
