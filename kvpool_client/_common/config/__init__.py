"""Finds each setting's value. kvpool_client/_common/config/settings.py lists the settings."""
