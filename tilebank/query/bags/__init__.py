"""Vectors out of data files: bags, batches and matrices."""
