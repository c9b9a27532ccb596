"""Runs a trace of requests through the master's core, to measure its hit rate."""
