"""Applying a run to slide files: which encoders made its vectors, how its tiles are cut again, and the scores."""
