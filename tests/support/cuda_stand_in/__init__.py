"""A stand-in for CUDA's driver, which runs kvpool's kernel on the CPU."""
