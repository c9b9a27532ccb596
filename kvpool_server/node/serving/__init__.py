"""The servers through which agents read and write a node's segments."""
