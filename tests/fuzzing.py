"""What the fuzzers of tables, slide headers and feature files share. TILEBANK_FUZZ_SECONDS makes each run that long."""

import itertools
import os
import random
import time

EDGE_VALUES = (0, 1, 0x7F, 0x80, 0xFF, 0x7FFF, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF)


def rounds(quick):
    """A seeded generator for each of `quick` rounds, or for as many as the time asked for allows."""
    seconds, began = float(os.environ.get("TILEBANK_FUZZ_SECONDS", "0")), time.monotonic()
    for seed in itertools.count():
        if seed >= quick and time.monotonic() - began >= seconds:
            print(f"{seed:,} inputs were tried.")
            return
        yield seed, random.Random(seed)


def mutated(data, rng, within=None):
    """`data` after one to four flips, overwrites, cuts or repeats, each starting in its first `within` bytes."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        if not data:
            break
        at, length = rng.randrange(min(len(data), within or len(data))), rng.choice((1, 2, 4, 8, 64))
        kind = rng.choices(("flip", "number", "noise", "drop", "repeat", "end"), (4, 4, 2, 1, 1, 1))[0]
        if kind == "flip":
            data[at] ^= 1 << rng.randrange(8)
        elif kind == "number":
            value = rng.choice(EDGE_VALUES)
            raw = value.to_bytes(max(1, (value.bit_length() + 7) // 8), rng.choice(("little", "big")))
            data[at : at + len(raw)] = raw
        elif kind == "noise":
            data[at : at + length] = rng.randbytes(length)
        elif kind == "drop":
            del data[at : at + length]
        elif kind == "repeat":
            data[at:at] = data[at : at + length] * rng.choice((1, 2, 1000))
        else:
            del data[at:]
    return bytes(data)
