"""The master's protocol and the nodes' data protocol: limits, keys and packed messages."""
