"""The parts of `kvpool demo` that run in, or set up, a Python with vLLM."""
