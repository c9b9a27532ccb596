"""Finds each setting's value. kvpool_client/_settings.py lists the settings."""
