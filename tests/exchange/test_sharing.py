import os
import shutil
from pathlib import Path

import polars as pl
import pytest

import tilebank
from tests.store.makers import add, contents, data_files, expected, fill, places, rows_of, traces, vectors
from tilebank.errors import ConflictError, InputError, MissingDataError, QueryError, StoreError
from tilebank.exchange import transfer
from tilebank.store.io import files
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.write.batch import write
from tilebank.store.write.draft import without_paths
from tilebank.store.write.entries import Embedding, Entry

A, B, C = "slide-aa11", "slide-bb22", "slide-cc33"


def label(store, **values):
    frame = pl.DataFrame({"patient_id": [f"p-{s}" for s in (A, B, C)], **values})
    store.add_labels(frame, cohort="c", clear=True)


@pytest.fixture
def home(store):
    with store.batch():
        for slide in (A, B, C):
            add(store, slide, tile_labels={"kind": list("wxyz"), "remark": ["private-remark"] * 4})
            add(store, slide, model="unreleased")
        add(store, "slide-other", cohort="embargoed")
    slide = Slide("c", A, f"p-{A}", path="/home/ann/scan.svs", mpp=0.5, details={"scanner": "serial-991"})
    item = Embedding("k", vectors(f"{A}/k"), {"weights": "/home/ann/run17.pt"}, licence="CC-BY-NC-ND-4.0")
    entry = Entry(
        slide, TilingRule("256um", {"tile_um": 256}), [item], places(), 256, attachments={"p": b"preview-bytes"}
    )
    write(store.bank, entry)
    label(store, msi=["MSI-H", "MSS", "withheld-value"], surname=["Nakagawa", "Oyelaran", "Petrescu"])
    return store


@pytest.fixture
def partner(tmp_path):
    return tilebank.open(tmp_path / "partner", create=True)


def test_nothing_leaves_that_was_not_chosen(home, tmp_path, cli):
    home.derive_label("high", "msi = 'MSI-H' and surname != 'x'", cohort="c")
    home.tag("secret-tag")
    home.publish()
    out = tmp_path / "out"
    secrets = (C, "embargoed", "slide-other", "unreleased", "Nakagawa", "surname", "withheld-value", "private-remark",
               "/home/ann", "serial-991", "preview-bytes", "secret-tag", str(tmp_path),
               home.bank.snapshot.settings["secret"], vectors(f"{C}/m")[0], vectors(f"{A}/unreleased")[0])  # fmt: skip
    assert traces(home.bank.location, *secrets) == set(range(len(secrets)))
    options = ["--cohort", "c", "--model", "m+k", "--where", "msi like 'MS%'", "--label", "high", "--label", "Kind"]
    assert "CC-BY-NC-ND" in cli("share", home.bank.location, out, *options, "--dry-run").stdout and not out.exists()
    assert "CC-BY-NC-ND" in cli("share", home.bank.location, out, *options).stderr
    assert traces(out, *secrets) == set() and sorted(os.listdir(out)) == ["README.md", "files", "ledger"]
    assert "CC-BY-NC-ND" in (out / "README.md").read_text()

    shutil.rmtree(home.bank.location)
    shared = tilebank.open(shutil.move(out, tmp_path / "arrived"))
    assert contents(shared) == expected(A, B) | expected(A, model="k")
    assert shared.sql("select patient_id, high from patients order by 1").rows() == [(f"p-{A}", 1), (f"p-{B}", 0)]
    assert shared.sql("select count(*) from tiles where kind = 'w'").item() == 2
    assert shared.verify().ok and len(shared.log()) == 1


def test_an_update_sends_what_changed_and_purges_what_left(home, tmp_path):
    out = tmp_path / "out"
    home.share(out, cohort="c", labels=["msi", "surname", "kind", "remark"])
    version = tilebank.open(out).version
    assert home.share(out, cohort="c", labels=["msi", "surname", "kind", "remark"]).moved.slides == 0
    assert tilebank.open(out).version == version
    tilebank.open(out).publish()
    add(home, "slide-new")
    selection = {"cohort": "c", "model": "m", "where": f"slide_id != '{C}'", "labels": ["msi", "kind"]}
    home.share(out, **selection)
    left = (C, "unreleased", "Nakagawa", "surname", "remark", "withheld-value", vectors(f"{C}/m")[0], str(tmp_path))
    assert traces(out, *left) == set()
    before = data_files(tilebank.open(out))
    add(home, B, vectors=vectors("redone"), replace=True)
    assert home.share(out, **selection).moved.slides == 1
    shared = tilebank.open(out)
    assert len(before.keys() ^ data_files(shared).keys()) == 2 and len(shared.log()) == 1
    assert contents(shared) == expected(A, "slide-new") | {("c", f"p-{B}", B, "m"): vectors("redone").tolist()}


def test_sharing_never_overwrites_another_store(home, partner, tmp_path):
    fill(partner, "z").share(tmp_path / "theirs")
    for destination in (partner.bank.location, tmp_path / "theirs", home.bank.location, f"{home.bank.location}/sub"):
        with pytest.raises(StoreError):
            home.share(destination)
    with pytest.raises(QueryError, match="no vectors"):
        home.share(tmp_path / "new", where="false")
    assert contents(partner.refresh()) == contents(tilebank.open(tmp_path / "theirs")) == expected("z")


def test_pseudonyms_are_stable_and_hide_the_ids(home, tmp_path):
    out, key = tmp_path / "out", tmp_path / "partner.key"
    first = home.share(out, cohort="c", model="m", labels="msi", pseudonym_key=key)
    assert traces(out, A, B, C, key.read_text().strip()) == set() and key.stat().st_mode & 0o077 == 0
    names = first.ids.filter(slide_id=A).row(0)[3:]
    assert contents(tilebank.open(out))["c", *names, "m"] == vectors(f"{A}/m").tolist()
    assert tilebank.open(out).sql(f"select msi from patients where patient_id = '{names[0]}'").item() == "MSI-H"
    assert home.share(out, cohort="c", model="m", labels="msi", pseudonym_key=key).moved.slides == 0
    other = home.share(tmp_path / "o2", cohort="c", pseudonym_key=tmp_path / "other.key", dry_run=True)
    assert set(other.ids["shared_patient_id"]).isdisjoint(first.ids["shared_patient_id"])
    label(home, note=[f"see {A}", "", ""])
    for wrong in ({"labels": "note", "pseudonym_key": key}, {"pseudonym_key": out / "k"}, {"pseudonym_key": f"{key}2"}):
        with pytest.raises(InputError):
            home.share(out, cohort="c", **wrong)
    with pytest.raises(StoreError, match="pseudonyms"):
        home.share(out, pseudonym_key=tmp_path / "other.key")


def test_pull_is_selective_idempotent_and_follows_corrections(home, partner, tmp_path, cli):
    out = tmp_path / "out"
    home.share(out, labels=["msi", "kind"])
    cli("pull", partner.bank.location, out, "--cohort", "c", "--model", "m")
    assert rows_of(partner.refresh().publish()) == expected(A, B, C)
    version = partner.version
    assert (partner.pull(out, cohort="c", model="m").moved.bytes, partner.version) == (0, version)
    add(partner, A, model="theirs")
    label(home, msi=["MSS", "MSS", ""]), home.reassign(cohort="c", patients={B: f"p-{A}"})
    home.share(out, labels=["msi", "kind"])
    before = data_files(partner)
    partner.pull(out)
    assert (
        contents(partner) == contents(home) | expected(A, model="theirs")
        and before.items() < data_files(partner).items()
    )
    assert partner.sql("select msi from patients where cohort = 'c' order by patient_id")["msi"].to_list() == [
        "MSS",
        None,
    ]
    assert partner.cohort("c").where(f"slide_id = '{A}'").bags("m+theirs")[0].vectors.shape == (4, 12)
    home.pull(partner.bank.location)  # the recipe whose path was masked is still the same recipe
    assert contents(home) == contents(partner)


def test_two_hospitals_never_merge(store, partner, cli):
    (
        add(store, "s", patient="001", recipe={"w": 1}),
        add(partner, "s", patient="001", vectors=vectors("o"), recipe={"w": 2}),
    )
    pull = ("pull", store.bank.location, partner.bank.location)
    assert "--rename c=NEW" in cli(*pull, status=1).stderr
    assert "w: stored 1, given 2" in cli(*pull, "--rename", "c=berlin", status=1).stderr
    assert (store.refresh().version, len(data_files(store))) == (1, 2)
    cli(*pull, "--rename", "c=berlin", "--rename", "m=m2")
    assert set(contents(store.refresh())) == {("c", "001", "s", "m"), ("berlin", "001", "s", "m2")}
    partner.forget(cohort="c", patient="001")
    cli(*pull, "--yes")
    assert set(contents(store.refresh())) == {("c", "001", "s", "m")}


def test_models_without_a_recipe_and_changed_vectors_clash(store, partner):
    add(store, "a", cohort="ours"), add(partner, "b")
    with pytest.raises(ConflictError, match="no recipe is known"):
        store.pull(partner.bank.location)
    store.pull(partner.bank.location, rename={"m": "their_m"})
    add(partner, "b", vectors=vectors("redone"), replace=True)
    with pytest.raises(ConflictError, match=r"c/b \(their_m: other values\)"):
        store.pull(partner.bank.location)
    assert store.pull(partner.bank.location, on_clash="keep").moved.slides == 0
    store.pull(partner.bank.location, on_clash="replace")
    assert contents(store)["c", "p-b", "b", "their_m"] == vectors("redone").tolist()


@pytest.mark.parametrize("pseudonyms", [False, True])
def test_a_withdrawal_travels_even_in_a_fresh_share(home, partner, tmp_path, cli, pseudonyms):
    options = {"cohort": "c", "labels": "msi", "pseudonym_key": tmp_path / "key" if pseudonyms else None}
    ids = home.share(tmp_path / "old", **options).ids.filter(slide_id=C).row(0)[3:]
    partner.pull(tmp_path / "old")
    secrets = (*ids, "withheld-value", vectors(f"{C}/m")[0])
    assert traces(partner.bank.location, *secrets) == {0, 1, 2, 3}
    home.forget(cohort="c", patient=f"p-{C}")
    home.share(tmp_path / "new", **options)
    assert "--yes" in cli("pull", partner.bank.location, tmp_path / "new", status=1).stderr
    cli("pull", partner.bank.location, tmp_path / "new", input="y\n")
    assert partner.pull(tmp_path / "old").forgotten == 1
    home.share(tmp_path / "old", **options)
    assert [traces(tmp_path / name, *secrets) for name in ("partner", "old", "new")] == [set()] * 3
    assert len({key[2] for key in contents(partner)}) == 2


def test_a_partners_forget_does_not_reach_home(home, partner):
    partner.pull(home.bank.location)
    home.pull(partner.bank.location)
    partner.forget(cohort="c", patient=f"p-{A}")
    before = contents(home)
    assert home.pull(partner.bank.location, confirm=lambda plan: True).withdrawn == [] and contents(home) == before


@pytest.mark.parametrize("harm", ["cut", "flip", "delete", "link"])
def test_a_bad_file_is_named_and_the_pull_resumes(store, partner, tmp_path, monkeypatch, harm):
    monkeypatch.setattr(transfer, "SLIDES_PER_COMMIT", 1)
    path = Path(fill(store, "ab").bank.folder.file(store.bank.snapshot.find(Vectors, slide_id="b")[0].file))
    good = path.read_bytes()
    path.unlink()
    if harm == "link":
        (tmp_path / "outside").write_bytes(good)
        path.symlink_to(tmp_path / "outside")
    elif harm != "delete":
        path.write_bytes(good[:-1] if harm == "cut" else bytes([good[0] ^ 1]) + good[1:])
    with pytest.raises(StoreError if harm == "link" else MissingDataError, match=path.name):
        partner.pull(store.bank.location)
    assert contents(partner) == expected("a")
    path.unlink(missing_ok=True)
    path.write_bytes(good)
    assert partner.pull(store.bank.location).moved.slides == 1 and contents(partner) == expected("a", "b")


def test_a_ledger_cannot_name_a_file_outside_the_store(store, partner):
    [record] = fill(store, "a").bank.snapshot.find(Vectors)
    shutil.copy(store.bank.folder.file(record.file), Path(store.bank.location).parent / "outside")
    store.bank.commit(lambda _: [Vectors(**vars(record) | {"file": "../../outside"})], "add")
    for read in (lambda: partner.pull(store.bank.location), lambda: contents(store), store.verify, store.publish):
        with pytest.raises(StoreError, match="no data file"):
            read()


def test_unplaced_rows_still_pair_after_a_pull(store, partner):
    items = [Embedding(name, vectors(name)) for name in "mn"]
    write(store.bank, Entry(Slide("c", "s", "p"), TilingRule("patches"), items))
    partner.pull(store.bank.location, model="m"), partner.pull(store.bank.location)
    assert partner.cohort().bags("m+n")[0].vectors[:, 6:].tolist() == vectors("n").tolist()


def test_a_withdrawal_finds_a_slide_that_was_shared_under_the_wrong_patient(store, partner, tmp_path):
    add(store, A, patient="stays"), add(store, B, patient="stays")
    store.share(tmp_path / "out"), partner.pull(tmp_path / "out")
    store.reassign(cohort="c", patients={B: "withdraws"})
    store.forget(cohort="c", patient="withdraws")
    store.share(tmp_path / "out"), partner.pull(tmp_path / "out", confirm=lambda plan: True)
    assert list(contents(partner)) == [("c", "stays", A, "m")] and traces(partner.bank.location, B) == set()


def test_withdrawals_may_empty_a_share_but_a_wrong_condition_may_not(store, partner, tmp_path):
    out = tmp_path / "out"
    fill(store, [A, B]).share(out), partner.pull(out, cohort="c", rename={"c": "x"})
    store.forget(cohort="c", patient=f"p-{A}")
    with pytest.raises(QueryError, match="no vectors"):
        store.share(out, where="false")
    store.forget(cohort="c", patient=f"p-{B}")
    store.share(out), partner.pull(out, cohort="c", rename={"c": "x"}, confirm=lambda plan: True)
    assert traces(tmp_path, A, B) == set()


def test_an_update_that_fails_or_is_killed_leaves_nothing_behind(store, tmp_path):
    out = tmp_path / "out"
    fill(store, [A, B]).share(out)
    files.write_vectors(tilebank.open(out).bank.folder, vectors("too wide a selection"))
    store.share(out)
    store.forget(cohort="c", patient=f"p-{A}")
    add(store, C)
    store.bank.folder.delete("files", store.bank.snapshot.find(Vectors, slide_id=C)[0].file)
    with pytest.raises(MissingDataError):
        store.share(out)
    assert traces(out, A, vectors(f"{A}/m")[0], vectors("too wide a selection")[0]) == set()


def test_pulling_a_share_back_revives_nobody_and_reverts_no_label(store, tmp_path):
    add(store, A), add(store, B, tile_labels={"kind": list("aaaa")})
    store.share(tmp_path / "plain", labels="kind"), store.share(tmp_path / "masked", pseudonym_key=tmp_path / "key")
    store.forget(cohort="c", patient=f"p-{A}")
    add(store, B, tile_labels={"kind": list("bbbb")})
    assert (
        store.pull(tmp_path / "plain").forgotten == store.pull(tmp_path / "masked", rename={"c": "back"}).forgotten == 1
    )
    assert set(store.sql("select kind from tiles where cohort = 'c'")["kind"]) == {"b"}


def test_copies_of_a_store_make_cohorts_of_their_own(store, tmp_path):
    copy = tilebank.open(shutil.copytree(store.bank.location, tmp_path / "copy"))
    add(store, "a", patient="001"), add(copy, "b", patient="001")
    with pytest.raises(ConflictError, match="cohort 'c' is bound to another origin"):
        store.pull(copy.bank.location)
    with pytest.raises(ConflictError, match="no recipe is known"):
        store.pull(copy.bank.location, rename={"c": "theirs"})


@pytest.mark.parametrize(
    "text", ["/ann/w.pt", "~/ann", "../ann", "home/ann/w.pt", "run --out=/ann", r"C:\ann", "s3://ann"]
)
def test_a_recipe_is_shared_without_its_paths(text):
    masked = without_paths({"weights": [text], "hub": "timm/resnet18.a1_in1k", "scale": "1/255"})
    assert "ann" not in str(masked) and without_paths(masked) == masked
    assert (masked["hub"], masked["scale"]) == ("timm/resnet18.a1_in1k", "1/255")


def test_a_file_whose_footer_lies_is_written_anew(store, partner):
    [record] = fill(store, "a").bank.snapshot.find(Vectors)
    reshaped = files.write_vectors(store.bank.folder, vectors("a/m").reshape(2, 12))
    store.bank.commit(lambda _: [Vectors(**vars(record) | reshaped)], "add")
    partner.pull(store.bank.location)
    assert contents(partner) == expected("a") and partner.verify().ok
