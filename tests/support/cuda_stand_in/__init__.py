"""A stand-in for CUDA's driver, and the tests of the native device path that need no Python."""
