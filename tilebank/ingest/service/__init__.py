"""Whole slides into a store: planning, encoding on any number of workers, and watching a folder."""

from tilebank.ingest.service.results import IngestError

__all__ = ["IngestError"]
