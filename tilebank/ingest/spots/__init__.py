"""Spatial transcriptomics into a store."""
