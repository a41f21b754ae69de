"""The subcommands. Each parses, calls the library once and prints. Heavy imports stay inside calls."""
