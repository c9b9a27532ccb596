"""This package holds the checks that `kvpool doctor` runs on a pool, a host and its GPUs."""
