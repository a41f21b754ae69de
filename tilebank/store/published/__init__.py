"""`tiles.lance`, the table that plain lancedb opens, and its index of nearest neighbours."""
