import time

import numpy as np
import pytest

import tilebank
from tests.query.makers import files_of, flip
from tilebank.errors import ConflictError, InputError
from tilebank.ingest.writer import Stored, Writer
from tilebank.store.records import Grid, Slide, TilingRule
from tilebank.store.write.entries import Embedding, Entry


def entry(name, value=1.0, model="m"):
    return Entry(Slide("c", name, f"p-{name}"), TilingRule("t"), [Embedding(model, np.full((1, 2), value))], [[0, 0]])


def hand_in(writer, *entries):
    writer.add(entries[0].slide, entries, entries[0].slide.slide_id)


def slides(store):
    return set(store.refresh().sql("select slide_id from features")["slide_id"])


def test_a_refused_slide_takes_no_other_with_it_and_leaves_no_file(store):
    with Writer(store.bank, "first") as writer:
        hand_in(writer, entry("old")), hand_in(writer, entry("gone"))
    store.forget(cohort="c", patient="p-gone")
    with Writer(store.bank, "second") as writer:
        for name in "a", "b", "c":
            hand_in(writer, entry(name))
        hand_in(writer, entry("old", 2.0)), hand_in(writer, entry("gone"))
        hand_in(writer, entry("half"), entry("half", np.nan, "n"))
        hand_in(writer, entry("d"))
        written = {each.tag: each for each in writer.wait()}
    assert isinstance(written["old"].error, ConflictError) and isinstance(written["half"].error, InputError)
    assert written["gone"].is_forgotten and [name for name in written if written[name].vectors] == [*"abcd"]
    assert slides(store) == {"old", *"abcd"} and store.table().count_rows() == 5
    assert len(store.bank.folder.data_files()) == 10 and store.log()["command"].to_list().count("second") == 1


def test_a_slide_is_committed_while_its_source_is_busy_and_when_it_is_stopped(store):
    with pytest.raises(KeyboardInterrupt), Writer(store.bank, "ingest") as writer:
        hand_in(writer, entry("early"))
        deadline = time.monotonic() + 60
        while not writer.committed() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert slides(tilebank.open(store.bank.location)) == {"early"}
        hand_in(writer, entry("late"))
        raise KeyboardInterrupt
    assert slides(store) == {"early", "late"}


def test_vectors_whose_positions_are_damaged_do_not_count_as_stored(store):
    with Writer(store.bank, "ingest") as writer:
        hand_in(writer, entry("a")), hand_in(writer, entry("b"))
    flip(*files_of(store, lambda record: record.slide_id == "a", [Grid]))
    store.verify()
    assert list(Stored(store.bank.refresh(), "c").vectors(model="m")) == [("b", "t")]
