"""Tile columns from outside: drawn outlines, masks and tables."""
