"""A reader for each tool's feature files."""
