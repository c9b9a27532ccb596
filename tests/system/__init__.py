"""Tests of whole pools, with real daemons, real engines and injected faults."""
