"""Writers that race each other, `gc` and `forget` while they are killed and paused, in a folder or on S3."""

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

import tilebank
from tests.store import s3
from tests.store.makers import add, contents, traces, vectors
from tilebank.errors import ForgottenError
from tilebank.store import ledger
from tilebank.store.records import Commit, Slide


def torture(location, scratch, writers, kills, pace):
    """What was acknowledged, by kind, and a count of each fault. `pace` is the mean seconds between kills."""
    command = [sys.executable, "-Wignore", "-m", __name__, location, scratch / "journal", writers, kills, pace]
    subprocess.run(list(map(str, command)), check=True)
    said = defaultdict(list)
    for line in (scratch / "journal").read_text().splitlines():
        said[line.split()[0]].append(line.split()[1])
    store = tilebank.open(location)
    faults = audit(store, said["added"]) | {"writers failed": len(said["error"])}
    store.gc(orphan_hours=0)  # what killed writers left
    copy = s3.download(location, scratch / "copy") if store.bank.folder.remote else location
    return said, faults | {"forgotten patients left a trace": len(traces(copy, *set(said["forgot"])))}


def audit(store, acknowledged):
    stored = {key[2]: values for key, values in contents(store.refresh()).items()}
    wrong = sum(values != vectors(f"{slide}/m").tolist() for slide, values in stored.items())
    assert store.bank.snapshot.history(Commit)["version"].to_pylist() == list(range(store.version + 1))
    return {
        "lost": len(set(acknowledged) - stored.keys()),
        "half there": wrong + store.status().cohorts[0]["slides"] - len(stored),
        "damaged files": len(store.verify().damage),
    }


def write(store, name, say):
    """Two slides of every ten are of the patient who is about to be forgotten."""
    rng = random.Random(name)
    for number in itertools.count():
        slide, patient = f"{name}-{number}", f"doomed-{int(time.time()) // 3}x" if rng.random() < 0.2 else None
        with suppress(ForgottenError):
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


def main(location, path, writers, kills, pace):
    # Forked before this process has started any thread of Lance or polars, so a new writer is at work at once.
    import tilebank.store.forget
    import tilebank.store.gc
    import tilebank.store.verify

    ledger.COMMITS_PER_GENERATION = 25
    journal, rng, names = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), random.Random(0), itertools.count()

    def say(kind, name):
        os.write(journal, f"{kind} {name}\n".encode())

    def start(slot):
        name = f"w{next(names)}"
        if pid := os.fork():
            return pid
        try:
            (tidy if slot == writers else write)(tilebank.open(location, create=True), name, say)
        except BaseException:
            traceback.print_exc()
            say("error", name)
        os._exit(1)

    def seen():
        with open(path) as lines:  # noqa: PTH123
            return {line.split()[0] for line in lines}

    pids, paused = [start(slot) for slot in range(writers + 1)], {}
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
        while not ({"added", "forgot", "verified"} <= seen() or "error" in seen()):
            assert time.monotonic() < deadline, f"only {seen()} happened"
            time.sleep(0.1)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:5]), float(sys.argv[5]))
