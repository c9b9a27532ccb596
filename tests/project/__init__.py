"""Tests of the project as a whole: its installation, manual, imports and public surface."""
