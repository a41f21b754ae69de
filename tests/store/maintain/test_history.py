import json
import subprocess
import sys
import tempfile

import polars as pl
import pytest

import tilebank
from tests.store.makers import add, contents, data_files, expected, fill, vectors
from tilebank.errors import ConflictError, InputError, StoreError


def label(store, **values):
    store.add_labels(pl.DataFrame({"patient_id": [f"p-{s}" for s in values], "MSI": list(values.values())}), cohort="c")


def test_a_tag_opens_the_past_read_only(store, cli):
    location = fill(store, "a").bank.location
    cli("tag", location, "paper")
    add(store, "b")
    past = tilebank.open(f"{location}@paper")
    assert contents(past) == expected("a")
    assert json.loads(cli("status", f"{location}@paper", "--json").stdout)["cohorts"][0]["slides"] == 1
    with pytest.raises(StoreError, match="read-only"):
        add(past, "z")
    with pytest.raises(ConflictError, match="names version 1"):
        store.tag("paper")
    with pytest.raises(InputError, match="digits alone"):
        store.tag("12")
    assert "its tags are: paper" in cli("status", f"{location}@typo", status=1).stderr


def test_the_log_has_a_line_per_command(store, cli):
    with store.bank.run("ingest m into c"):
        add(store, "a"), add(store, "b")
    store.tag("paper")
    rows = pl.read_csv(cli("log", store.bank.location).stdout.encode()).drop("time").rows()
    assert rows == [
        (3, "tag paper", 0, 0, 0, None),
        (2, "ingest m into c", 2, 2, 0, "paper (version 2)"),
        (0, "create", 0, 0, 0, None),
    ]


def test_diff_names_what_changed_and_restore_undoes_it(store, cli):
    location = fill(store, "abc").bank.location
    label(store, a="high", b="low")
    store.tag("paper")
    before = data_files(store)
    label(store, a="low")
    add(store, "d"), add(store, "a", vectors=vectors("again"), replace=True)
    cli("remove", location, "--cohort", "c", "--slide", "c")
    cli("reassign", location, "--cohort", "c", "--slide", "b", "--patient", "p-a")
    changes = store.refresh().diff("paper")
    assert set(changes.select("change", "kind", "id").rows()) == {
        ("changed", "patient label", "p-a"),
        ("changed", "features", "a"),
        ("changed", "slide", "b"),
        *(
            (change, kind, slide)
            for change, slide in (("added", "d"), ("removed", "c"))
            for kind in ("slide", "features")
        ),
    }
    assert changes.filter(name="msi").select("before", "after").rows() == [("high", "low")]
    assert ("c", "p-a", "b", "m") in contents(store)
    files = data_files(store)
    cli("restore", location, "paper")
    assert contents(store.refresh()) == expected(*"abc") and before.items() < files.items() == data_files(store).items()
    assert cli("diff", location, "paper").stdout == "change,kind,cohort,id,name,before,after\n"


def test_removing_a_model_frees_its_name_and_removing_a_label_keeps_the_others(store):
    add(store, "a", tile_labels={"kind": list("wxyz"), "grade": list("1234")}), add(store, "a", model="old")
    label(store, a="high")
    store.remove(model="old"), store.remove(label="kind"), store.remove(label="MSI")
    add(store, "a", model="old", vectors=vectors("wider", dim=9))
    assert store.table().head(1).schema.names[6:] == ["grade", "m", "old"]
    assert store.sql("select * from patients").columns == ["cohort", "patient_id"]
    for wrong in ({"label": "msi"}, {"cohort": "c", "slides": ["typo"]}, {"cohort": "c"}):
        with pytest.raises(InputError):
            store.remove(**wrong)


READER = """
import os, sys, tilebank
def read(store):
    return [store.status().version, len(store.log()), len(store.diff(0, 1)), store.verify().ok,
            store.sql("select count(m) from tiles").item(), len(store.cohort().bags("m")[0].vectors)]
read(tilebank.open(sys.argv[1]))  # imports what the other user may not be allowed to read
if os.geteuid() == 0:
    os.setuid(65534)
store = tilebank.open(sys.argv[1])
print(read(store))
store.tag("t")
"""


def test_a_read_only_folder_serves_reading_commands():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot enter pytest's own
        location = fill(tilebank.open(f"{folder}/s", create=True), "ab").bank.location
        subprocess.run(["chmod", "-R", "a+rX,a-w", folder], check=True)
        result = subprocess.run([sys.executable, "-c", READER, location], capture_output=True, text=True)
    assert result.stdout.strip() == "[1, 2, 5, True, 8, 4]", result.stderr
    assert "is read-only" in result.stderr
