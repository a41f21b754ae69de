"""Writers that race each other, `gc`, `forget`, `backup` and `repair` while all are killed and paused."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import tilebank
from tests.store import rough, s3
from tests.store.makers import add, contents, traces, vectors
from tilebank.errors import ForgottenError, LedgerError, StoreError
from tilebank.store.ledger import table
from tilebank.store.records import Commit, Slide


def torture(location, scratch, writers, kills, pace):
    """What was acknowledged, by kind, and a count of each fault. `pace` is the mean seconds between kills."""
    command = [sys.executable, "-Wignore", "-m", __name__, location, scratch / "journal", writers, kills, pace]
    subprocess.run(list(map(str, command)), check=True)
    said = defaultdict(list)
    for line in (scratch / "journal").read_text().splitlines():
        said[line.split()[0]].append(line.split()[1])
    tilebank.repair(location)  # in case the last one was killed
    store = tilebank.open(location)
    faults = audit(store, said["added"]) | {"writers failed": len(said["error"])}
    store.gc(orphan_hours=0)  # what killed writers left
    store.backup(scratch / "backup")
    faults["faults in the backup"] = sum(audit(tilebank.open(scratch / "backup"), said["added"]).values())
    copy = s3.download(location, scratch / "copy") if store.bank.folder.remote else location
    left = traces(copy, *set(said["forgot"])) | traces(scratch / "backup", *set(said["forgot"]))
    return said, faults | {"forgotten patients left a trace": len(left)}


def audit(store, acknowledged):
    stored = {key[2]: values for key, values in contents(store.refresh()).items()}
    wrong = sum(values != vectors(f"{slide}/m").tolist() for slide, values in stored.items())
    assert store.bank.snapshot.history(Commit)["version"].to_pylist() == list(range(store.version + 1))
    return {
        "lost": len(set(acknowledged) - stored.keys()),
        "half there": wrong + sum(cohort["slides"] for cohort in store.status().cohorts) - len(stored),
        "damaged files": len(store.verify().damage),
    }


def write(store, name, say):
    """Two slides of every ten are of the patient who is about to be forgotten. One clock in four is a month off."""
    rng = random.Random(name)
    skew = rng.choice([0, 0, 0, 0, 0, 0, -30, 30])
    for number in itertools.count():
        slide, patient = f"{name}-{number}", f"doomed-{int(time.time()) // 3}x" if rng.random() < 0.2 else None
        with suppress(ForgottenError), rough.clock(skew):
            add(store, slide, patient)
            say("doomed" if patient else "added", slide)


def tidy(store, name, say):
    while True:
        slides = store.refresh().bank.snapshot.find(Slide)
        if patient := max((slide.patient_id for slide in slides if "doomed" in slide.patient_id), default=None):
            store.forget(cohort="c", patient=patient)
            say("forgot", patient)
        store.gc(keep_days=0, orphan_hours=0)
        say("gc", name)
        assert store.verify().damage.is_empty()
        say("verified", name)
        time.sleep(0.5)


def keep(store, name, say, journal):
    """Back up, and look there for every slide that was acknowledged before. Then damage the ledger, and repair it."""
    rng, backup = random.Random(name), journal.with_name("backup")
    while True:
        added = {line.split()[1] for line in journal.read_text().splitlines() if line.startswith("added")}
        store.backup(backup)
        assert not any(audit(tilebank.open(backup), added).values())
        say("backed-up", name)
        if not store.bank.folder.remote:
            with suppress(FileNotFoundError, IndexError):  # its generation has ended
                manifest = rng.choice(rough.manifests(store.bank.location))
                rough.flip(manifest, rng.randrange(8 * manifest.stat().st_size))
                os.truncate(rough.manifests(store.bank.location)[0], 0)
        mend(store.bank.location, say)
        time.sleep(2)


def mend(location, say):
    try:
        repaired = tilebank.repair(location)
    except StoreError as error:
        assert "repair` again" in str(error)
    else:
        assert not repaired.lost and not repaired.lost_versions, repaired
        say("repaired" if repaired.ledger_damaged else "sound", "ledger")


def main(location, path, writers, kills, pace):
    # Forked before this process has started any thread of Lance or polars, so a new writer is at work at once.
    import tilebank.store.maintain.forget
    import tilebank.store.recovery.backup
    import tilebank.store.recovery.repair

    table.COMMITS_PER_GENERATION = 25
    journal, rng, names = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), random.Random(0), itertools.count()

    def say(kind, name):
        os.write(journal, f"{kind} {name}\n".encode())

    def start(slot):
        name = f"w{next(names)}"
        if pid := os.fork():
            return pid
        job = {writers: tidy, writers + 1: partial(keep, journal=Path(path))}.get(slot, write)
        try:
            for attempt in itertools.count():
                try:
                    job(tilebank.open(location, create=True), f"{name}r{attempt}", say)
                except LedgerError as error:
                    assert "ledger is damaged" in str(error) or "store format" in str(error)
                    say("refused", name)
                    if slot == writers + 1:
                        mend(location, say)
        except BaseException:
            traceback.print_exc()
            say("error", name)
        os._exit(1)

    def seen():
        with open(path) as lines:  # noqa: PTH123
            return {line.split()[0] for line in lines}

    pids, paused = [start(slot) for slot in range(writers + 2)], {}
    try:
        for _ in range(kills):
            time.sleep(rng.uniform(0, 2 * pace))
            slot, other = rng.sample(range(len(pids)), 2)
            os.kill(pids[slot], signal.SIGKILL)
            os.waitpid(pids[slot], 0)
            pids[slot] = start(slot)
            if rng.random() < 0.3:
                os.kill(pids[other], signal.SIGSTOP)
                paused[other] = time.time() + rng.uniform(0, 2)
                say("pause", other)
            for slot in [slot for slot, until in paused.items() if until < time.time()]:
                os.kill(pids[slot], signal.SIGCONT)
                del paused[slot]
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        # However slow the machine, a run proves something.
        deadline = time.monotonic() + 240
        while not ({"added", "forgot", "verified", "backed-up"} <= seen() or "error" in seen()):
            assert time.monotonic() < deadline, f"only {seen()} happened"
            time.sleep(0.1)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:5]), float(sys.argv[5]))
