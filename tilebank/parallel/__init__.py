"""Running work in threads, processes and on clusters, within the memory that there is."""
