"""Turns the calls that a live master has recorded into a trace of requests."""
