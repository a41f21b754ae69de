"""An update sends what the share was made with, and more only when that is confirmed."""

import os
import shutil
from pathlib import Path

import polars as pl
import pytest

import tilebank
from tests.store.makers import RELEASED_STORE, add, contents, fill, traces
from tilebank.errors import ConflictError, InputError, StoreError

A, B, C, D = "slide-aa11", "slide-bb22", "slide-cc33", "slide-dd44"
CONSENTING = {"cohort": "c", "model": "m", "where": "consent = 'yes'", "labels": "msi"}


def arrive(store, slide, consent):
    add(store, slide)
    store.add_labels(pl.DataFrame({"patient_id": [f"p-{slide}"], "consent": [consent], "msi": ["high"]}), cohort="c")


def held(folder):
    """A share's slides, models and labels."""
    share = tilebank.open(folder)
    keys = contents(share)
    return {key[2] for key in keys}, {key[3] for key in keys}, set(share.sql("select * from patients").columns[2:])


@pytest.fixture
def home(store):
    arrive(store, A, "yes"), arrive(store, B, "no")
    add(store, A, model="unreleased"), add(store, "slide-other", cohort="embargoed")
    return store


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_options_that_are_left_out_keep_their_values(home, out, cli):
    home.share(out, **CONSENTING)
    arrive(home, C, "yes"), arrive(home, D, "no")
    for typed in ([], ["--yes"], ["--cohort", "c"], ["--model", "m"], ["--label", "msi"]):
        cli("share", home.bank.location, out, *typed)
        assert held(out) == ({A, C}, {"m"}, {"msi"})
    assert traces(out, "consent", "embargoed") == set()
    cli("share", home.bank.location, out, "--no-labels")
    home.share(out)
    assert held(out) == ({A, C}, {"m"}, set())


def test_a_wider_selection_is_shown_and_asked_about_and_holds_no_withdrawal_up(home, out, cli):
    arrive(home, C, "yes")
    home.share(out, **CONSENTING)
    home.forget(cohort="c", patient=f"p-{C}")
    wider = {
        "where": ("true", B),
        "model": ("m+unreleased", "model unreleased"),
        "labels": ("consent", "label consent"),
    }
    for option, (value, shown) in wider.items():
        assert shown in str(home.share(out, **{option: value}, dry_run=True))
        with pytest.raises(ConflictError, match=shown):
            home.share(out, **{option: value})
    assert held(out) == ({A}, {"m"}, {"msi"}) and traces(out, C) == set()
    command = ("share", home.bank.location, out, "--where", "true")
    assert B in cli(*command, status=1).stderr and held(out)[0] == {A}
    cli(*command, input="y\n")
    arrive(home, D, "no")
    home.share(out)
    assert held(out)[0] == {A, B, D}


def test_a_cohort_or_model_that_the_store_gains_does_not_join(store, out):
    fill(store, [A]).share(out)
    add(store, B), add(store, A, model="unreleased"), add(store, C, cohort="embargoed")
    store.share(out)
    assert held(out) == ({A, B}, {"m"}, set())


def test_a_moved_share_is_known_and_its_copy_parts_from_it(home, out, tmp_path):
    home.share(tmp_path / "first", **CONSENTING)
    copy = shutil.copytree(shutil.move(tmp_path / "first", out), tmp_path / "copy")
    home.share(copy, where="true", confirm=lambda added: True)
    arrive(home, C, "yes")
    home.share(out), home.share(copy)
    assert (held(out)[0], held(copy)[0]) == ({A, C}, {A, B, C})


def test_a_read_only_store_repeats_its_command_and_never_widens(home, out, monkeypatch):
    def share(**options):
        with monkeypatch.context() as patch:  # permissions do not bind root
            patch.setattr(os, "access", lambda path, mode: not str(path).startswith(home.bank.location))
            version = home.version
            home.share(out, **options)
            assert home.refresh().version == version
        return held(out)

    share(**CONSENTING)
    arrive(home, C, "yes")
    assert share() == share(cohort="c", confirm=lambda added: True) == ({A}, {"m"}, {"msi"})
    assert share(**CONSENTING) == ({A, C}, {"m"}, {"msi"})


def test_a_share_of_a_tag_takes_nothing_later_unasked(home, out):
    home.tag("paper")
    arrive(home, C, "yes")
    tilebank.open(f"{home.bank.location}@paper").share(out, **CONSENTING)
    tilebank.open(f"{home.bank.location}@paper").share(out)
    home.share(out)
    assert held(out) == ({A}, {"m"}, {"msi"})
    with pytest.raises(ConflictError, match=C):
        home.share(out, **CONSENTING)
    home.share(out, **CONSENTING, confirm=lambda added: True)
    arrive(home, D, "yes")
    home.share(out)
    assert held(out)[0] == {A, C, D}


def test_a_restored_store_undoes_neither_a_narrowing_nor_a_withdrawal_but_a_lift_does(home, out, tmp_path):
    arrive(home, C, "yes")
    home.share(out, cohort="c")
    restored = tilebank.open(shutil.copytree(home.bank.location, tmp_path / "restored"))
    home.forget(cohort="c", patient=f"p-{C}")
    home.share(out, **CONSENTING, confirm=lambda added: True)
    for options in ({}, CONSENTING):
        restored.share(out, **options)
        assert held(out) == ({A}, {"m"}, {"msi"})
    home.forget(cohort="c", patient=f"p-{C}", lift=True)
    arrive(home, C, "yes")
    home.gc(keep_days=0)
    home.share(out)
    assert held(out)[0] == {A, C}


def test_a_share_of_the_first_release_grows_only_when_asked(tmp_path):
    shutil.unpack_archive(RELEASED_STORE, tmp_path)
    home, out = tilebank.open(tmp_path / "study.bank"), tmp_path / "share.bank"
    before = held(out)
    add(home, A, recipe={"weights": "run-17"})
    home.share(out, confirm=lambda added: True)
    assert held(out) == before
    home.share(out, cohort="c", labels=[], confirm=lambda added: True)
    assert held(out) == (*before[:2], set())
    with pytest.raises(ConflictError, match=A):
        home.share(out, cohort="c")
    home.share(out, cohort="c", confirm=lambda added: True)
    add(home, B, recipe={"weights": "run-17"})
    home.share(out)
    assert held(out) == ({"a", A, B}, before[1], set())


def test_pseudonyms_hold_without_the_option_and_withdrawals_without_the_key(home, out, tmp_path):
    ids = home.share(out, cohort="c", pseudonym_key=tmp_path / "key").ids
    arrive(home, C, "yes")
    home.share(out)
    assert len(held(out)[0]) == 3 and traces(out, A, B, C, str(tmp_path)) == set()
    (tmp_path / "key").unlink()
    home.forget(cohort="c", patient=f"p-{A}")
    with pytest.raises(InputError, match="--pseudonym-key"):
        home.share(out)
    assert traces(out, *ids.filter(slide_id=A).row(0)[3:]) == set() and not (tmp_path / "key").exists()


def test_a_mistyped_key_is_refused_and_not_made(home, out, tmp_path):
    with pytest.raises(InputError, match="no folder"):
        home.share(out, pseudonym_key=tmp_path / "typo/key")
    home.share(out, pseudonym_key=tmp_path / "key")
    with pytest.raises(InputError, match="no key at"):
        home.share(out, pseudonym_key=tmp_path / "typo", dry_run=True)
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(
    ("where", "grows"), [(f"patient_id not in ('p-{B}', 'p-{D}')", True), (f"slide_id not like '{B}%'", False)]
)
def test_forget_reaches_a_condition_without_widening_the_share(home, out, tmp_path, where, grows):
    home.share(out, cohort="c", where=where)
    tilebank.open(tmp_path / "partner", create=True).pull(home.bank.location)
    assert traces(tmp_path / "partner", where) == traces(out, where) == set() and traces(home.bank.location, B)
    home.forget(cohort="c", patient=f"p-{B}")
    arrive(home, C, "yes")
    home.share(out)
    assert held(out)[0] == ({A, C} if grows else {A})
    home.share(out, cohort="c", where=where)
    assert held(out)[0] == {A, C} and traces(home.bank.location, B) == set()
    home.forget(cohort="c", patient=f"p-{B}", lift=True)
    arrive(home, B, "no")
    home.share(out)
    assert held(out)[0] == {A, C}


def test_a_condition_that_no_longer_runs_keeps_the_share_as_it_is(home, out):
    home.share(out, **CONSENTING)
    home.remove(label="consent"), home.remove(label="msi")
    home.share(out)
    assert held(out) == ({A}, {"m"}, set())
    with pytest.raises(StoreError, match="plain ids"):
        home.share(out, pseudonym_key=Path(__file__))
