"""Finding damage and undoing it: `verify`, `backup` and `repair`."""
