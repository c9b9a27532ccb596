"""A segment's session with the master: joining, heartbeats, and the copies that it orders."""
