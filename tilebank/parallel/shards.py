"""Dividing work among jobs that never talk to each other."""

import os
import re
from dataclasses import dataclass

import xxhash

from tilebank.errors import UsageError


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of the slides.

    A slide's shard depends on its id alone, so it stays the same as folders grow.
    """

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if text is None else str(text))
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--shard cannot be {text!r}. Give I/N, with I from 0 to N-1, such as 0/4.")
        return cls(int(match[1]), int(match[2]))

    def __contains__(self, slide_id: str) -> bool:
        return xxhash.xxh3_64_intdigest(os.fsencode(slide_id)) % self.count == self.index
