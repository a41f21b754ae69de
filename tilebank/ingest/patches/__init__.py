"""Sets of ready patches into a store."""
