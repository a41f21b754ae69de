"""What labs do to a store's folder: flipped bits, lost files, copies that stop half-way, and wrong clocks."""

import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

DAY = 86400


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def manifests(folder):
    """The ledger's, newest first."""
    generation = max(int(name) for name in os.listdir(Path(folder, "ledger")) if name.isdecimal())
    return sorted(Path(folder, "ledger", str(generation), "_versions").glob("*.manifest"))


def flip_anywhere(folder, rng):
    """Most of the ledger's files are no longer in use, so the newest are chosen more often."""
    paths = sorted((path for path in files_in(folder) if path.stat().st_size), key=lambda path: path.stat().st_mtime_ns)
    path = rng.choice(rng.choice([paths, [path for path in paths if "/ledger/" in str(path)][-5:]]))
    flip(path, rng.randrange(8 * path.stat().st_size))


def lose_files(folder, rng):
    """As a purge of scratch space does."""
    paths = files_in(folder)
    for path in rng.choice([manifests(folder)[: rng.randint(1, 4)], rng.sample(paths, rng.randint(1, 3))]):
        path.unlink()


def cut_copy(folder, rng):
    """Leave what a copy would that takes each folder's entries in any order, and stops within a file."""

    def walk(place):
        entries = sorted(place.iterdir())
        rng.shuffle(entries)
        return [path for entry in entries for path in (walk(entry) if entry.is_dir() else [entry])]

    order = walk(Path(folder))
    last, *rest = order[-1 - min(rng.randrange(len(order)), rng.randrange(len(order))) :]
    os.truncate(last, last.stat().st_size // 2)
    for path in rest:
        path.unlink()


def put_back(copy, folder):
    """Restore a folder from a copy."""
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


def age(folder, days):
    for path in files_in(Path(folder, "files")):
        os.utime(path, (time.time() - days * DAY,) * 2)


@contextmanager
def clock(days):
    """This process's clock is so many days ahead, while the storage's stays right."""
    real = time.time
    with patch("time.time", lambda: real() + days * DAY):
        yield
