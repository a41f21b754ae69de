"""The explorer: a store, its slides and its embeddings in a browser."""
