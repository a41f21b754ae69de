"""A limit on the size of files stands in for a full disk, since it needs no privileges."""

import shlex
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import tilebank

resource = pytest.importorskip("resource")


@contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        # Python would keep the cut-off bytecode of a module that is first imported now, here or in a child.
        with patch("sys.dont_write_bytecode", True), patch.dict("os.environ", PYTHONDONTWRITEBYTECODE="1"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "line",
    [
        "labels study.bank clinical.csv --cohort c",
        "import study.bank exported --cohort d --model n",
        "ingest study.bank patches --patches --cohort d --model mean_rgb",
        "ingest study.bank slides --spots spots.csv --cohort d --model mean_rgb",
        "pull new.bank study.bank",
        "share study.bank shared",
        "sql study.bank 'select * from tiles' --output notes.txt",
        "predict run study.bank --cohort c --out notes.txt",
    ],
)
def test_it_is_named_nothing_is_lost_and_the_same_command_works_once_there_is_room(here, cli, line):
    version = tilebank.open("study.bank").version
    with room_for(100):
        said = cli(*shlex.split(line), status=1).stderr
    assert said.count("File too large") == 1 and "free space" in said
    store = tilebank.open("study.bank")
    assert store.version == version and store.verify().ok and Path("notes.txt").read_text() == "Someone's notes."
    cli(*shlex.split(line))


@pytest.mark.parametrize("format", ["stamp", "trident", "clam", "parquet"])
@pytest.mark.parametrize("room", [3000, 100_000])
def test_an_export_that_does_not_fit_leaves_no_folder(store, tmp_path, cli, format, room):
    xy = [(0, 256 * row) for row in range(500)]
    store.add(
        cohort="c", patient_id="p", slide_id="s", model="m", vectors=np.ones((500, 256), "f4"), xy=xy, tile_um=256
    )
    with room_for(room):
        said = cli(
            "export", store.bank.location, tmp_path / "out", "--model", "m", "--format", format, "--mpp", 1, status=1
        )
    assert said.stderr == "Error: File too large. Check the path, its permissions and the free space.\n"
    assert not (tmp_path / "out").exists()
