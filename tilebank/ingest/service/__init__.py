"""Whole slides into a store: planning, encoding on any number of workers, and watching a folder.

`ingest` checks the options, and `running` drives the rest: `planning` compares the files with the store, `dispatch`
hands them to workers, and in each worker `extraction` reads, encodes and writes.
"""

from tilebank.ingest.service.results import IngestError

__all__ = ["IngestError"]
