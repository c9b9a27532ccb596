"""The connector for vLLM's encoder cache. docs/encoder-cache.md is its manual."""
