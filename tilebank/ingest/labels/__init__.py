"""Clinical and slide tables into a store, as labels."""
