"""The statistics of censored times, on plain arrays."""
