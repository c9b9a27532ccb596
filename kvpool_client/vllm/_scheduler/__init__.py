"""The half of the connector that runs in vLLM's scheduler process."""
