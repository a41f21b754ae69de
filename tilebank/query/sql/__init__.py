"""SQL over a store, with its `tiles` table."""
