"""Reaching a store's folder or bucket, and reading and writing its data files."""
