"""The encoder cache. docs/encoder-cache.md is its manual."""
