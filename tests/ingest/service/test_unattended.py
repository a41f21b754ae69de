import errno
import os
import shutil
import signal

import pytest

import tilebank
from tests.ingest.service.tools import (
    TRAPS,
    alive,
    contents,
    ingest,
    linux_only,
    make_slides,
    started,
    states,
    stored,
    until,
)
from tests.ingest.slides import make_slide
from tilebank.errors import StoreError
from tilebank.ingest.readers import find_slides
from tilebank.ingest.service.inbox import Inbox
from tilebank.ingest.tables.slide_table import SlideTable
from tilebank.store.io import files
from tilebank.store.records import Slide


def test_a_hang_and_a_crash_fail_by_name_and_the_rest_go_on(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", TRAPS)
    rows = ingest(store, make_slides(tmp_path / "in", ["a", "crash", "d", "hang", "z"]), timeout=5)
    assert states(rows) == dict.fromkeys("adz", "stored") | {"crash": "failed", "hang": "failed"}
    assert "SIGSEGV" in rows["crash"]["cause"] and "--timeout" in rows["hang"]["cause"]
    assert not alive(int((tmp_path / "in" / "hang.pid").read_text()))


def test_a_dicom_file_that_hangs_the_search_fails_its_series_by_name_until_it_reads(store, data, tmp_path, monkeypatch):
    folder = shutil.copytree(data / "slides/cmu1_dicom", make_slides(tmp_path / "in", ["a"]) / "case")
    folder.chmod(0o755)
    max(folder.glob("*.dcm"), key=lambda path: path.stat().st_size).rename(folder / "stuck.dcm")
    os.mkfifo(folder.parent / "pipe.dcm")
    os.mkfifo(folder.parent / "pipe")
    with monkeypatch.context() as trapped:
        trapped.setenv("PYTHONPATH", TRAPS)
        rows = ingest(store, folder.parent, timeout=4)
    assert states(rows) == {"a": "stored", "case": "failed", "pipe": "failed"}
    assert "stuck.dcm" in rows["case"]["cause"] and "--timeout" in rows["case"]["cause"]
    assert "regular file" in rows["pipe"]["cause"]
    assert states(ingest(store, folder)) == {"case": "stored"}


@linux_only
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_reader_and_the_rerun_finishes_it(store, tmp_path, stop):
    folder = make_slides(tmp_path / "in", ["a", "b", "hang", "z"])
    with started(store.bank.location, folder) as process:
        until(lambda: (folder / "hang.pid").exists() and stored(store) == {"a", "b"})
        process.send_signal(stop)
        messages = process.communicate(timeout=60)[1]
    until(lambda: not alive(int((folder / "hang.pid").read_text())), 20)
    if stop != signal.SIGKILL:
        assert process.returncode == 1 and "Stopped" in messages and "Traceback" not in messages
    assert list(states(ingest(store, folder)).values()) == ["already stored"] * 2 + ["stored"] * 2
    assert store.verify().ok and store.table().count_rows() == 24


def test_a_full_disk_stops_the_run_and_the_rerun_needs_no_cleanup(store, tmp_path, monkeypatch):
    def full(uri):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = make_slides(tmp_path / "in", "ab")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="free space"):
        patch.setattr(files, "create_output", full)
        ingest(store, folder)
    assert not stored(store)
    assert states(ingest(store, folder)) == {"a": "stored", "b": "stored"} and store.verify().ok


def test_watch_follows_an_inbox_and_its_table_across_a_restart(store, tmp_path):
    folder, table = make_slides(tmp_path / "in", "a"), tmp_path / "slides.csv"
    table.write_text("FILENAME,PATIENT\na,P1\n")
    whole = make_slide(tmp_path / "b.tif", seed=3).read_bytes()
    with started(store.bank.location, folder, "--watch", "--settle", 0.3, "--slide-table", table) as process:
        until(lambda: stored(store) == {"a"})
        (folder / "b.tif").write_bytes(whole[: len(whole) // 2])  # a copy that stalls
        until(lambda: store.refresh().status().not_stored)
        (folder / "b.tif").write_bytes(whole)
        until(lambda: stored(store) == {"a", "b"})
        table.write_text("FILENAME,PATIENT\na,P2\nb,P3\n")
        until(lambda: {slide.patient_id for slide in store.bank.refresh().find(Slide)} == {"P2", "P3"})
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 0
    assert not store.refresh().status().not_stored
    before = contents(store)
    make_slide(folder / "c.tif", seed=4)
    with started(store.bank.location, folder, "--watch", "--settle", 0.3, "--slide-table", table) as process:
        until(lambda: stored(store) == {"a", "b", "c"})
        process.terminate()
        assert process.wait(60) == 0
    assert contents(store).items() >= before.items()
    assert tilebank.store.published.table.open_published(store.bank.folder).count_rows() == 18


def test_a_file_is_taken_once_and_only_after_it_has_been_still(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("tilebank.ingest.service.inbox.monotonic", lambda: clock[0])
    inbox, path = Inbox(lambda: find_slides([tmp_path]), None, SlideTable(), settle=5), tmp_path / "a.svs"

    def look(seconds):
        clock[0] += seconds
        return [file.slide_id for file in inbox.look()]

    for size in (1, 2, 3):
        path.write_bytes(b"x" * size)
        os.utime(path, (0, 0))  # as a copy that keeps dates does
        assert look(10) == []
    assert [look(4), look(2), look(10)] == [[], ["a"], []]
