"""Patches that give an older vLLM a fix from a later one, where its fault would reach the pool."""
