"""This package holds the parts of `kvpool demo` that set up vLLM or run inside it."""
