"""Probes of frozen vectors, by the Atlas paper's four protocols."""
