"""Kills, damage and a full disk.

Sixteen processes add slides to one store, two of every ten for a patient who is about to be forgotten. One clock in
four is a month off. Another process runs `forget`, `gc` with no grace period and `verify` in turn, and another runs
`backup`, damages manifests and runs `repair`. At random moments one of them all is killed with SIGKILL and replaced,
or paused for up to two seconds. The ledger rolls over every 25 commits. Afterwards each slide whose commit was
acknowledged must read back exactly from the store and the backup, no other may be half there, `verify` must be clean,
and no file may hold a forgotten id. Six writers run the same race, without the damage, with an S3 server on loopback.
Then writers fill a small tmpfs, where the benchmark may mount one.

A rough round is random work on a small store, held to a plain dict, with two of these events: a restore from a copy
under an open handle, a cut copy, lost files, a flipped bit anywhere, a skewed clock, and `backup`. After damage,
bags, `backup` and `gc` must each give the right data or a named error, `repair` must give a store that verifies and
lacks only what it names, and no sound data file may be deleted. There is no baseline: no peer has commits.
"""

import logging
import shutil
import subprocess
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import tilebank
from benchmarks.harness import SCRATCH, Figure
from tests.store import s3
from tests.store.lab import play
from tests.store.makers import add
from tests.store.torture import audit, torture
from tilebank.errors import StoreError

ROUNDS = 1000


def verdict(work, faults):
    result = ", ".join(f"{number} {fault}" for fault, number in faults.items())
    return Figure(work, result, goal="none", met=not any(faults.values()))


def race(place, location, scratch, writers, kills, pace):
    scratch.mkdir()
    said, faults = torture(location, scratch, writers, kills, pace)
    return verdict(
        f"{place}: {kills:,} kills and {len(said['pause'])} pauses over {len(said['added']):,} slides, "
        f"{len(set(said['forgot']))} forgotten patients, and {len(said['gc'])} finished runs of `gc`, "
        f"{len(said['backed-up'])} of `backup` and {len(said['repaired'])} of `repair`",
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


def one_round(seed):
    logging.disable(logging.WARNING)
    try:
        return play(seed)
    except BaseException:  # pytest's failures are no Exception
        print(f"Round {seed}:", traceback.format_exc())
        return Counter(faults=1)


def rough_rounds():
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        seen = sum(pool.map(one_round, range(ROUNDS), chunksize=10), Counter())
    repairs = ", ".join(f"{seen[name]:,} {name}" for name in ("whole again", "with a named loss", "beyond repair"))
    result = f"{seen['faults']} with a wrong answer or a deleted sound file"
    work = f"{ROUNDS:,} rough rounds: {seen['named errors']:,} named errors; of the damaged stores, {repairs}"
    return Figure(work, result, goal="none", met=not seen["faults"])


def run():
    with TemporaryDirectory(dir=SCRATCH) as name:
        folder = Path(name)
        yield race("a local disk", folder / "s", folder / "local", 16, 1000, 0.1)
        with s3.bucket(folder / "served"):
            yield race(s3.NAME, "s3://bank/kills", folder / "remote", 6, 100, 0.6)
        yield fill_disk(folder / "small")
    yield rough_rounds()
