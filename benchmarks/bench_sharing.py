"""Share, pull and backup.

1,000 synthetic slides of 500 to 2,500 tiles x 1,024 float16 (3 GB), in the page cache. Each is a whole command into a
new folder, beside `cp -r` and `sync` of the same bytes (median of 3). Memory is the command's peak resident size.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import tilebank
from benchmarks.harness import SCRATCH, Figure, race
from tests.store.makers import add, places
from tilebank.output.progress import size

SLIDES = 1000


def source():
    store, random = tilebank.open(SCRATCH / "sharing-source", create=True), np.random.default_rng(0)
    if store.version == 0:
        pool = random.normal(size=(4000, 1024)).astype(np.float16)
        with store.batch():
            for number, rows in enumerate(random.integers(500, 2500, SLIDES)):
                add(store, f"s{number}", vectors=pool[number : number + rows], xy=places(rows))
    return store


def run():
    store, out, peaks = source(), SCRATCH / "sharing-out", {}
    location = store.bank.location

    def command(*arguments):
        child = subprocess.Popen(
            [Path(sys.executable).with_name("tilebank"), *arguments],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        peaks[arguments[0]] = usage.ru_maxrss * 1024

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()

    runners = {
        "cp": lambda: (subprocess.run(["cp", "-r", location, out], check=True), os.sync()),
        "backup": lambda: command("backup", location, out),
        "pull": lambda: command("pull", out, location),
        "share": lambda: command("share", location, out),
    }
    seconds = race(runners, before=clear)
    for name in ("share", "pull", "backup"):
        ratio, ours = seconds[name] / seconds["cp"], f"{seconds[name]:.1f} s, {size(peaks[name])}"
        yield Figure(
            name, ours, f"`cp -r`, `sync`: {seconds['cp']:.1f} s", f"{ratio:.2f}x as long", "at most 2x", ratio <= 2
        )

    before = set(os.listdir(out / "files"))
    add(store, "s0", vectors=np.full((1500, 1024), store.version, np.float16), xy=places(1500), replace=True)
    seconds = race({"update": runners["share"]}, 1)["update"]
    sent = [(out / "files" / name).stat().st_size for name in set(os.listdir(out / "files")) - before]
    result = f"{len(sent)} of {len(before):,} files, {size(sum(sent))}"
    yield Figure("an update of one slide", f"{seconds:.1f} s", "", result, "one slide's data", len(sent) <= 2)
    clear()
    runners["backup"]()
    add(store, "s0", vectors=np.full((1500, 1024), store.version, np.float16), xy=places(1500), replace=True)
    seconds = race({"update": runners["backup"]}, 1)["update"]
    yield Figure("the next backup, after one slide has changed", f"{seconds:.1f} s")
    clear()
