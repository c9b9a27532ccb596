"""Tests of the protocol ascend, and the stand-in for CANN on which they run."""
