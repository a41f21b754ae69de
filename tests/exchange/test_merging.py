"""Pulling from a copy of one's own store, or from another store whole."""

import shutil

import polars as pl
import pytest

import tilebank
from tests.store.makers import add, contents, expected, fill, traces
from tilebank.errors import ForgottenError, StoreError
from tilebank.store.records import Forgotten, Lifted, Outcome, Slide
from tilebank.store.snapshot import marks

A, B, C, D = "slide-aa11", "slide-bb22", "slide-cc33", "slide-dd44"


def agree(plan):
    return True


def label(store, cohort="c", **values):
    frame = pl.DataFrame({"patient_id": [f"p-slide-{key}" for key in values], "msi": list(values.values())})
    store.add_labels(frame, cohort=cohort, ahead=True)


def column(store, name="msi"):
    return dict(store.sql(f"select substr(patient_id, 9), {name} from patients").rows())


def slides(store):
    return {key[2] for key in contents(store.refresh())}


@pytest.fixture
def home(store):
    label(fill(store, [A, B, C]), aa11="old", bb22="old", cc33="old")
    return store


@pytest.fixture
def laptop(home, tmp_path):
    return tilebank.open(shutil.copytree(home.bank.location, tmp_path / "laptop"))


@pytest.fixture
def other(tmp_path):
    return tilebank.open(tmp_path / "other", create=True)


def test_two_copies_merge_their_labels_and_name_what_both_changed(home, laptop):
    add(laptop, D)
    label(laptop, aa11="theirs", cc33="theirs", dd44="new", ee55="waiting"), label(home, bb22="ours", cc33="ours")
    label(laptop, "ahead", ff66="early")
    laptop.derive("changed", "msi != 'old'", cohort="c")
    said = str(home.pull(laptop.bank.location))
    assert "msi of c/p-slide-cc33 ('ours' here, 'theirs' there)" in said
    add(home, "slide-ee55"), add(home, "slide-ff66", cohort="ahead")
    merged = {"aa11": "theirs", "bb22": "ours", "cc33": "ours", "dd44": "new", "ee55": "waiting", "ff66": "early"}
    assert column(home) == merged and column(home, "changed")["dd44"] == 1
    version = home.version
    assert "cc33" in str(home.pull(laptop.bank.location)) and home.version == version
    label(laptop, aa11="corrected")
    home.pull(laptop.bank.location, on_clash="replace"), laptop.pull(home.bank.location)
    assert column(home) == column(laptop) == merged | {"aa11": "corrected", "cc33": "theirs"}


def test_a_copy_brings_corrected_patients_and_names_the_rest(home, laptop):
    add(home, A, tile_labels={"kind": list("aaaa")}), add(laptop, A, tile_labels={"kind": list("bbbb")})
    laptop.reassign(cohort="c", patients={A: "right", B: "theirs"}), home.reassign(cohort="c", patients={B: "ours"})
    laptop.remove(cohort="c", slides=[C]), laptop.tag("on-the-train")
    laptop.bank.commit(lambda _: [Outcome("c", "bad", "t", "p", "failed", "cut short")], "ingest")
    said = str(home.pull(laptop.bank.location))
    assert {key[1:3] for key in contents(home)} == {("right", A), ("ours", B), (f"p-{C}", C)}
    for left in (f"patient of c/{B}", f"kind of c/{A}", f"stay here: c/{C}", "on-the-train", "1 failed or blank slide"):
        assert left in said


def test_a_copys_forget_arrives_when_confirmed_and_a_lift_outlasts_it(home, laptop):
    add(laptop, D), add(home, "slide-later", patient=f"p-{A}")
    laptop.forget(cohort="c", patient=[f"p-{A}", f"p-{D}"])
    with pytest.raises(StoreError, match="has withdrawn"):
        home.pull(laptop.bank.location)
    home.pull(laptop.bank.location, confirm=agree)
    assert slides(home) == {B, C} and traces(home.bank.location, A, "slide-later") == set()
    with pytest.raises(ForgottenError):
        add(home, D)
    home.forget(cohort="c", patient=f"p-{A}", lift=True)
    add(home, A)
    assert home.pull(laptop.bank.location, confirm=agree).withdrawn == [] and slides(home) == {A, B, C}


def test_a_store_that_was_pulled_whole_stands_in_for_its_source(home, other, tmp_path):
    partner = tilebank.open(tmp_path / "partner", create=True)
    add(home, D, cohort="emptied")
    home.share(tmp_path / "first", cohort="c"), partner.pull(tmp_path / "first")
    home.forget(cohort="c", patient=f"p-{A}"), home.forget(cohort="emptied", patient=f"p-{D}")
    other.pull(home.bank.location)
    for slide, cohort in ((A, "c"), (D, "emptied")):
        with pytest.raises(ForgottenError):
            add(other, slide, cohort=cohort)
    assert other.pull(tmp_path / "first").forgotten == 1
    other.forget(cohort="c", patient=f"p-{B}")
    other.share(tmp_path / "second"), partner.pull(tmp_path / "second", confirm=agree)
    assert contents(partner) == expected(C)
    assert traces(tmp_path / "second", home.bank.snapshot.secret, other.bank.snapshot.secret) == set()
    home.forget(cohort="c", patient=f"p-{A}", lift=True)
    add(home, A), other.pull(home.bank.location)
    assert slides(other) == {A, C}


def test_the_source_cannot_test_a_guess_at_the_pullers_own_patients(home, other, tmp_path):
    other.pull(home.bank.location)
    fill(other, [D, "slide-kept"], model="own")
    other.forget(cohort="c", patient=f"p-{D}")
    other.share(tmp_path / "out", pseudonym_key=tmp_path / "key")
    secret, origin = home.bank.snapshot.secret, home.bank.snapshot.origins["c"]
    guesses = [marks([secret], origin, patient_id=f"p-{slide}", slide_id=slide) for slide in (A, D, "slide-kept")]
    assert [bool(traces(tmp_path / "out", *guess)) for guess in guesses] == [True, False, False]


def test_whoever_received_a_share_withdraws_for_nobody_else(home, other, tmp_path):
    third = tilebank.open(tmp_path / "third", create=True)
    home.share(tmp_path / "out"), other.pull(tmp_path / "out"), third.pull(tmp_path / "out")
    other.forget(cohort="c", patient=f"p-{A}")
    other.share(tmp_path / "onward")
    assert third.pull(tmp_path / "onward", confirm=agree).withdrawn == []
    for store in (third, home):
        assert f"has forgotten c/p-{A}" in str(store.pull(other.bank.location, confirm=agree))
        add(store, A, model="second")
        assert slides(store) == {A, B, C}


def test_tokens_that_come_back_neither_bar_a_patient_nor_lift_an_erasure(home, other, tmp_path):
    home.share(tmp_path / "out"), other.pull(tmp_path / "out")
    tokens = {s.slide_id: [token.partition(":")[2] for token in s.tokens] for s in other.bank.snapshot.find(Slide)}
    returned = [*(Forgotten(name, name) for name in tokens[A]), *(Lifted(name, 9) for name in tokens[B])]
    other.remove(cohort="c", slides=[A])
    other.bank.commit(lambda _: returned, "forget")
    home.forget(cohort="c", patient=f"p-{B}")
    home.pull(other.bank.location, confirm=agree)
    assert set(home.share(tmp_path / "out").ids["slide_id"]) == slides(home) == {A, C}


def test_derived_labels_arrive_and_whatever_stays_is_named(home, other, tmp_path):
    home.derive("old", "msi = 'old'", cohort="c"), home.derive("twice", "old * 2", cohort="c")
    label(home, zz99="waiting")
    assert "c/p-slide-zz99" in str(other.pull(home.bank.location)) and column(other, "twice")["aa11"] == 2
    renamed = tilebank.open(tmp_path / "renamed", create=True)
    assert "c/old, c/twice" in str(renamed.pull(home.bank.location, rename={"msi": "status"}))
    assert renamed.sql("select * from patients").columns[2:] == ["status"]
    label(other, aa11="second opinion")
    assert "stay in the source: c/msi" in str(home.pull(other.bank.location)) and column(home)["aa11"] == "old"


def test_a_removed_slide_that_a_copy_brings_back_is_named(store, tmp_path):
    add(store, "blurred"), add(store, "sharp")
    copy = shutil.copytree(store.bank.location, tmp_path / "copy")
    store.remove(cohort="c", slides=["blurred"])
    assert store.pull(copy).notes == ["These were removed here, and have come back from the copy: c/blurred."]
    assert store.pull(copy).notes == []
