"""DataFusion within limits, over any frames. It knows nothing of the store."""
