import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.ingest.slides import make_slide
from tilebank.ingest.service import IngestError
from tilebank.store.records import Grid, Vectors

TRAPS = str(Path(__file__).parent / "traps")
LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")


def make_slides(folder, names, **options):
    for seed, name in enumerate(names):
        make_slide(folder / f"{name}.tif", seed=seed, **options)
    return folder


def ingest(store, paths, **options):
    """Each slide's row, by its id, whether or not some failed."""
    try:
        frame = store.ingest(paths, **{"cohort": "c", "models": "mean_rgb"} | options)
    except IngestError as error:
        frame = error.slides
    return {row["slide_id"]: row for row in frame.to_dicts()}


def states(rows):
    return {name: row["state"] for name, row in rows.items()}


def contents(store):
    """Every stored coordinate and vector."""
    snapshot = store.refresh().bank.snapshot
    return {r.key: snapshot.read(r).tolist() for kind in (Grid, Vectors) for r in snapshot.find(kind)}


def stored(store):
    return {vectors.slide_id for vectors in store.refresh().bank.snapshot.find(Vectors)}


@contextmanager
def started(store, *arguments, **environment):
    """`tilebank ingest` in a process of its own, with the traps set."""
    command = ["-m", "tilebank", "ingest", store, "--cohort", "c", "--model", "mean_rgb", *arguments]
    with subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | {"PYTHONPATH": TRAPS} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@contextmanager
def ray_cluster(**environment):
    """The address of two nodes with a core each, and a function that kills one. Give clients LOOPBACK."""
    pytest.importorskip("ray")
    command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, lambda: print(file=cluster.stdin, flush=True)
