"""The options by which `ingest` and `benchmark` spread their work."""

from tilebank.options import Text

MAX_WORKERS = 4096
SHARD = Text("Do one of N parts, counting from 0.", "I/N")
RAY = Text("Run on this Ray cluster.", "ADDRESS")
