"""What the master reports: statistics, miss reasons, dump reports, scores and changes."""
