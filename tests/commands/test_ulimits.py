"""Some schedulers limit a job's memory with `ulimit -v`."""

import subprocess
import sys

import pytest

from tests.store.makers import fill

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")


def limited(flag, kb, *arguments):
    command = ["bash", "-c", f'ulimit -c 0 {flag} {kb} && exec "$@"', "-", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_the_budget_is_what_can_still_be_mapped(flag):
    script = """
import mmap, runpy, tilebank
available_memory = runpy.run_path(f"{tilebank.__path__[0]}/parallel/memory.py")["available_memory"]
held = mmap.mmap(-1, 300 << 20, mmap.MAP_PRIVATE)
room = available_memory()
mmap.mmap(-1, room - (8 << 20), mmap.MAP_PRIVATE).close()
print("fits")
mmap.mmap(-1, room + (8 << 20), mmap.MAP_PRIVATE)
"""
    done = limited(flag, 600_000, "-c", script)
    assert done.stdout == "fits\n" and "Cannot allocate memory" in done.stderr


def test_a_query_works_under_a_modest_limit(store):
    query = ["sql", fill(store, "ab").bank.location, "select count(m) as n from tiles", "--format=csv"]
    assert limited("-v", 3_000_000, "-m", "tilebank", *query).stdout == "n\n8\n"


@pytest.mark.parametrize(
    ("kb", "fault"),
    [
        (500_000, "None"),
        (2_000_000, "bytearray(3 << 30)"),
        (2_000_000, "os.abort()"),
        (2_000_000, "exec('raise SystemError(\"error return without exception set\")')"),
    ],
)
def test_too_little_memory_is_named(kb, fault):
    script = f"import os, tilebank.cli; tilebank.open = lambda *_: {fault}; tilebank.cli.main(['status', 'any'])"
    done = limited("-v", kb, "-c", script)
    assert done.returncode == 1 and "(ulimit -v)" in done.stderr and "Traceback" not in done.stderr


def test_the_status_is_the_commands_where_the_launcher_ignores_children():
    script = "from signal import *; import tilebank.cli; signal(SIGCHLD, SIG_IGN); tilebank.cli.main(['log', '-h'])"
    done = limited("-v", 3_000_000, "-c", script)
    assert (done.returncode, done.stderr) == (0, "") and "Usage" in done.stdout
