"""Publishes the pool's blocks in vLLM's KV event stream. docs/events.md is its manual."""
