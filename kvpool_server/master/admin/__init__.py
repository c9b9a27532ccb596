"""The rules that an admin sets for blocks: caps, quotas, pauses and purges."""
