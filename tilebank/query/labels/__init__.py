"""A store's labels as typed tables."""
