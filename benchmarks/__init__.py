"""Benchmarks, which report ratios within one run. `python -m benchmarks --help` lists them."""
