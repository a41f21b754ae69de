"""A store and a share that format 1's first release wrote. They must open whole in every later one."""

import shutil
from pathlib import Path

import pytest

import tilebank
from tests.store.makers import add, contents, expected, vectors
from tilebank.errors import ForgottenError
from tilebank.store.records import Attachment


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.gz"), tmp_path)
    return tmp_path


def test_a_store_of_format_1_opens_whole(folder):
    store, paper = tilebank.open(folder / "study.bank"), tilebank.open(folder / "study.bank@paper")
    latents = {("c", "p-a", "a", "latents"): vectors("l", 3, 2).tolist()}
    assert store.verify().ok and contents(store) == expected("a") | latents
    assert contents(paper) == expected("a", "b") | latents
    query = "select slide_id, msi, high, stain, mpp from slides join patients using (cohort, patient_id) order by 1"
    assert paper.sql(query).rows() == [("a", "MSI-H", 1, "he", 0.5), ("b", "MSS", 0, "ihc", None)]
    assert paper.cohort().bags("m", where="kind = 'y'")[1].vectors.tolist() == [vectors("b/m")[2].tolist()]
    assert store.bank.snapshot.read_attachment(*store.bank.snapshot.find(Attachment)) == b"bytes"
    assert (store.status().not_stored[0]["state"], store.status().tags[0]["lost"]) == ("no tissue", 1)
    add(store, "new", recipe={"weights": "run-17"})
    with pytest.raises(ForgottenError):
        add(store, "gone", recipe={"weights": "run-17"})


def test_a_share_of_format_1_is_pulled_and_its_patient_withdrawn(folder):
    store = tilebank.open(folder / "receiver", create=True)
    store.pull(folder / "share.bank")
    assert contents(store) == expected("a")
    home = tilebank.open(folder / "study.bank")
    home.forget(cohort="c", patient="p-a")
    assert str(home.share(folder / "share.bank")).endswith("Removed 1. It carries the withdrawal of 2 patients.")
    store.pull(folder / "share.bank", confirm=lambda plan: True)
    assert contents(store) == {}
