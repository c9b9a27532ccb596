"""What an admin controls: caps, drains, pauses and purges."""
