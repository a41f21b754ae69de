"""Synthetic slides and cohorts, for the demo and for tests."""
