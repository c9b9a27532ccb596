"""The rules that an admin sets for blocks: caps, pauses and purges."""
