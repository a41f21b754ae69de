"""The checksum of a data file that is read, or copied, block by block."""

from collections.abc import Callable
from typing import Any

import xxhash


def hash_blocks(
    read: Callable[[int], Any], block_bytes: int, write: Callable[[Any], object] | None = None
) -> tuple[int, str]:
    """Read a stream to its end, and return its size and checksum. Each block is also given to `write`."""
    digest = xxhash.xxh3_128()
    size = 0
    while block := read(block_bytes):
        digest.update(block)
        size += len(block)
        if write is not None:
            write(block)
    return size, digest.hexdigest()
