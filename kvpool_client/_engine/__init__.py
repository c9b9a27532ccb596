"""What any inference engine's connector needs. Nothing here imports an engine."""
