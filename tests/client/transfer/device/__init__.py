"""Tests of the device paths, on a GPU where torch has one, and else on the stand-in driver."""
