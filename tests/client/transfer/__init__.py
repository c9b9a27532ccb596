"""Tests of the data plane: its transports, its device paths and its C++."""
