"""Many writers, and S3.

64 processes each commit a small slide every five seconds, at a random phase, for 35 seconds, in which the ledger rolls
over several times. The share is the time that they spend in the commit, retries and waiting included. The limit is what
8 writers without a pause commit together. The S3 server runs on loopback, on the same cores. An epoch is 512-tile bags
of 100 slides of 3,000 tiles x 1,024 float16 through `.loader()`, after a first one that fills the cache (median of 25).
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, Figure, race
from tests.store import s3
from tests.store.makers import add, places

SECONDS = 35


def writer(location, name, pause, start, seconds):
    store, spent, done = tilebank.open(location), 0.0, 0
    due = start + random.Random(name).uniform(0, pause)
    while max(due, time.time()) < start + seconds:
        with store.batch():
            time.sleep(max(due - time.time(), 0))
            add(store, f"{name}-{done}")
            began = time.perf_counter()
        spent, done, due = spent + time.perf_counter() - began, done + 1, due + pause
    os.write(1, f"{done} {spent}\n".encode())


def fork_writers(location, writers, pause, seconds):
    import tilebank.api  # noqa: F401 (once, before the forks)

    start = time.time() + 1 + writers / 6  # for each to open the store
    for number in range(writers):
        if not os.fork():
            writer(location, f"w{number}", pause, start, seconds)
            os._exit(0)
    for _ in range(writers):
        os.wait()


def commits(place, location):
    def race_of(name, *arguments):
        store = tilebank.open(f"{location}/{name}", create=True)
        command = [sys.executable, "-Wignore", "-m", __name__, store.bank.location, *map(str, arguments)]
        rows = np.array([line.split() for line in subprocess.check_output(command, text=True).splitlines()], float)
        assert store.refresh().version == rows[:, 0].sum()
        return rows

    rows = race_of("paced", 64, 5, SECONDS)
    share, each = rows[:, 1].sum() / (len(rows) * SECONDS), rows[:, 1].sum() / rows[:, 0].sum()
    ours = f"{64 - len(rows)} failed; {each * 1e3:,.0f} ms a commit"
    yield Figure(
        f"64 writers, {place}", ours, "", f"{share:.1%} of their time", "under 5%", len(rows) == 64 and share < 0.05
    )
    yield Figure(f"the ledger's limit, {place}", f"{race_of('flat-out', 8, 0, 10)[:, 0].sum() / 10:.0f} commits/s")


def epoch(location):
    store, pool = tilebank.open(location, create=True), np.random.default_rng(0).normal(size=(3100, 1024)).astype("f2")
    with store.batch():
        for number in range(100):
            add(store, f"s{number}", vectors=pool[number : number + 3000], xy=places(3000))
    loader = store.cohort().bags("m", size=512).loader(batch_size=16)
    list(loader)
    return lambda: sum(len(batch.vectors) for batch in loader)


def run():
    with TemporaryDirectory(dir=SCRATCH) as folder:
        yield from commits("a local disk", folder)
        with s3.bucket(Path(folder, "served")):
            yield from commits(s3.NAME, "s3://bank")
            seconds = race({"s3": epoch("s3://bank/epochs"), "local": epoch(f"{folder}/epochs")}, 25)
    ratio, local = seconds["s3"] / seconds["local"], f"a local store: {seconds['local'] * 1e3:.1f} ms"
    yield Figure(
        "a later epoch on S3",
        f"{seconds['s3'] * 1e3:.1f} ms",
        local,
        f"{ratio:.2f}x as long",
        "within 10%",
        ratio <= 1.1,
    )


if __name__ == "__main__":
    fork_writers(sys.argv[1], *map(int, sys.argv[2:]))
