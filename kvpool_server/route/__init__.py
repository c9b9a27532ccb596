"""`kvpool route`: an OpenAI-compatible proxy that sends a prompt where its KV is."""
