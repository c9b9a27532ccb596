"""Every patch of vLLM, and every difference between its versions."""
