"""What the master reports: miss reasons, dump reports, scores, changes and metrics."""
