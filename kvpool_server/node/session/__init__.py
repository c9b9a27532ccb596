"""A segment's session with the master: joining, heartbeats and copy orders."""
