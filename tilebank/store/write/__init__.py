"""Turning slides, vectors and labels into a version's records."""
