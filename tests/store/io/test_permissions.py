"""Whoever writes, and with whatever umask, a store keeps its permissions."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import tilebank
from tests.store.makers import add, contents, expected

# Everything is imported first, since the two users may not be able to read this Python.
TWO_USERS = """
import os, sys, tilebank
from tests.store.makers import add, fill
def work(path, name):
    store = fill(tilebank.open(path, create=True), [name, name + "-gone"])
    store.publish()
    store.forget(cohort="c", patient=f"p-{name}-gone")
    store.gc(keep_days=0)
    assert store.verify().ok
work(sys.argv[1] + "-warm", "x")
os.setgroups([60000])
for user, mask in (60001, 0o022), (60002, 0o077), (60001, 0o027), (60002, 0o022):
    os.seteuid(0), os.setegid(user), os.seteuid(user), os.umask(mask)
    work(sys.argv[1], f"{user}-{mask}")
"""


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.mark.parametrize(("first", "later", "modes"), [(0o002, 0o077, {0o664, 0o775}), (0o077, 0o002, {0o600, 0o700})])
def test_new_files_follow_the_store_and_not_the_umask(tmp_path, monkeypatch, first, later, modes):
    monkeypatch.setattr("tilebank.store.ledger.table.COMMITS_PER_GENERATION", 3)
    with umask(first):
        store = tilebank.open(tmp_path / "s", create=True)
    with umask(later):
        for slide in "abcd":
            add(store, slide, tile_labels={"kind": list("wxyz")})
        store.publish()
        store.forget(cohort="c", patient="p-a")
        store.tag("paper")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == modes


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_two_members_of_a_group_take_turns_in_its_folder():
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "s")
        path.mkdir()
        os.chown(path, 0, 60000), path.chmod(0o770), path.parent.chmod(0o755)
        subprocess.run([sys.executable, "-c", TWO_USERS, path], check=True, cwd=Path(__file__).parents[3])
        assert contents(tilebank.open(path)) == expected("60001-18", "60002-63", "60001-23", "60002-18")
