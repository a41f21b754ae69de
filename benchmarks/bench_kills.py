"""Kills, pauses and a full disk.

Sixteen processes add slides to one store, two of every ten for a patient who is about to be forgotten. A seventeenth
runs `forget`, `gc` with no grace period and `verify` in turn. At random moments one of them is killed with SIGKILL and
replaced, or paused for up to two seconds. The ledger rolls over every 25 commits. Afterwards each slide whose commit
was acknowledged must read back exactly, no other may be half there, `verify` must be clean, and no file may hold a
forgotten id. Six writers run the same race with an S3 server on loopback. Then writers fill a small tmpfs, where the
benchmark may mount one. There is no baseline: no peer has commits.
"""

import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import tilebank
from benchmarks.harness import SCRATCH, Figure
from tests.store import s3
from tests.store.makers import add
from tests.store.torture import audit, torture
from tilebank.errors import StoreError


def verdict(work, faults):
    result = ", ".join(f"{number} {fault}" for fault, number in faults.items())
    return Figure(work, result, goal="none", met=not any(faults.values()))


def race(place, location, scratch, writers, kills, pace):
    scratch.mkdir()
    said, faults = torture(location, scratch, writers, kills, pace)
    return verdict(
        f"{place}: {kills:,} kills and {len(said['pause'])} pauses over {len(said['added']):,} slides, "
        f"{len(set(said['forgot']))} forgotten patients and {len(said['gc'])} finished runs of `gc`",
        faults,
    )


def fill_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder], capture_output=True).returncode:
        return Figure("a full disk", "not measured: cannot mount a tmpfs")
    try:
        store, done, refusals = tilebank.open(folder / "s", create=True), [], 0
        for round_ in range(6):  # the disk runs out at a different step each time
            (folder / "ballast").write_bytes(bytes(max(shutil.disk_usage(folder).free - 200_000 - 4096 * round_, 0)))
            try:
                while True:
                    add(store, f"s{len(done)}")
                    done.append(f"s{len(done)}")
            except StoreError:
                refusals += 1
            (folder / "ballast").unlink()
        return verdict(f"a disk that fills {refusals} times over {len(done)} commits", audit(store, done))
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def run():
    with TemporaryDirectory(dir=SCRATCH) as name:
        folder = Path(name)
        yield race("a local disk", folder / "s", folder / "local", 16, 1000, 0.1)
        with s3.bucket(folder / "served"):
            yield race(s3.NAME, "s3://bank/kills", folder / "remote", 6, 100, 0.6)
        yield fill_disk(folder / "small")
