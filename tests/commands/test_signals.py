"""A scheduler ends a job with SIGTERM, and later with SIGKILL. Then it runs the job again."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.store.makers import fill
from tilebank.errors import InputError
from tilebank.output.files import replacing, write_file

# Each writes part of a file into the current folder, says so, and stays busy.
BUSY = """
import hashlib, os, signal, sys
from functools import partial
from pathlib import Path
from tilebank import stopping
from tilebank.parallel import pool
from tilebank.output.files import replacing

WORK = '''
import hashlib, os, time
from pathlib import Path
from tilebank.output.files import replacing
with replacing(Path("out.csv")) as part:
    part.write_text("patients")
    os.write(2, b"%d\\\\n" % os.getpid())
    {}
'''
WAIT, NATIVE = "[time.sleep(0.05) for _ in range(2000)]", "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)"
stopping.GRACE_SECONDS = 0.5 if sys.argv[1] == "native" else 60
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN if sys.argv[1] == "nohup" else signal.SIG_DFL)
with stopping.stoppable():
    if sys.argv[1] == "worker":
        pool.Pool([pool.Process({})]).submit(partial(exec, WORK.format(NATIVE), {})).result()
    exec(WORK.format(NATIVE if sys.argv[1] == "native" else WAIT))
"""
EXPORT = """
import os, sys, time
from tilebank.cli import main
from tilebank.query import export
export._write_tables = lambda *_: [os.write(2, b"%d\\n" % os.getpid()), *(time.sleep(0.05) for _ in range(2000))]
main(sys.argv[1:])
"""


@contextmanager
def busy(folder, script, *arguments):
    """Yields the process, and the id of the one that writes."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as process:
        try:
            yield process, int(process.stderr.readline())
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("work", "stops", "status"),
    [
        ("python", [signal.SIGTERM], 143),
        ("python", [signal.SIGHUP], 129),
        ("python", [signal.SIGINT], 1),
        ("nohup", [signal.SIGHUP, signal.SIGTERM], 143),
        ("native", [signal.SIGTERM], 143),
    ],
)
def test_a_signal_ends_a_command_and_its_partial_file(tmp_path, work, stops, status):
    with busy(tmp_path, BUSY, work) as (process, _):
        for stop in stops:
            process.send_signal(stop)
        assert process.wait(60) == status
        assert not os.listdir(tmp_path) and b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("to_all", [False, True])
def test_a_worker_goes_with_its_partial_file(tmp_path, to_all):
    with busy(tmp_path, BUSY, "worker") as (process, worker):
        for target in [worker, process.pid] if to_all else [process.pid]:
            os.kill(target, signal.SIGTERM)
        assert process.wait(60) == 143 and not os.listdir(tmp_path)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_the_next_writer_deletes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    with busy(tmp_path, BUSY, "python") as (process, _), replacing(tmp_path / "second.csv") as part:
        part.write_text("second")
        write_file(tmp_path / "out.csv", b"third")
        assert sorted(path.read_text() for path in tmp_path.glob(".*/partial")) == ["patients", "second"]
        process.kill(), process.wait()
        write_file(tmp_path / "out.csv", b"fourth")
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "second.csv"]


def test_where_no_lock_can_tell_only_old_leftovers_go(tmp_path):
    old, recent, elsewhere = (tmp_path / f".{digit * 32}.partial" for digit in "012")
    old.touch(), recent.touch(), elsewhere.mkdir(), (elsewhere / ".lock").write_text("another-node")
    os.utime(old, (0, 0))
    write_file(tmp_path / "out.csv", b"")
    assert set(tmp_path.iterdir()) == {recent, elsewhere, tmp_path / "out.csv"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_export_can_be_repeated(store, tmp_path, stop):
    fill(store, "ab")
    out = Path(tmp_path, "job", "out")
    with busy(out.parent, EXPORT, "export", store.bank.location, out, "--model=m", "--format=parquet") as (process, _):
        with pytest.raises(InputError, match="Another command is writing"):
            store.export(out, model="m", format="parquet")
        assert len(list(out.glob(".*/tiles/*"))) == 2
        process.send_signal(stop)
        assert (process.wait(60), out.exists()) == ((143, False) if stop == signal.SIGTERM else (-9, True))
    store.export(out, model="m", format="parquet")
    assert sorted(os.listdir(out)) == ["patients.parquet", "slides.parquet", "tiles"]
