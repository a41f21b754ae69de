"""Outlines as the store keeps them, and the tile columns that follow from them."""
