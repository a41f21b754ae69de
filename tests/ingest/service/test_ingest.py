import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openslide
import polars as pl
import pytest

import tilebank
from tests.ingest.service.tools import contents, ingest, make_slides, states
from tests.ingest.slides import make_blank, make_slide
from tilebank.errors import ConflictError, InputError
from tilebank.ingest.service import IngestError
from tilebank.models import Encoder
from tilebank.store.records import Attachment, Grid, Slide, TilingRule, Vectors
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

TILING = "256um-224px"


def stub(name, forward):
    import torch

    def with_dropout(self, tiles):  # which does nothing, unless the network is left in training mode
        return torch.nn.functional.dropout(forward(tiles), training=self.training)

    network = type("Stub", (torch.nn.Module,), {"forward": with_dropout})
    return Encoder(name=name, build=network, mean=(0, 0, 0), std=(1, 1, 1), input_px=None)


def test_stored_vectors_are_of_the_pixels_at_the_stored_coordinates(store, data):
    path = data / "slides" / "CMU-1-Small-Region.svs"
    ingest(store, path, tile_um=128)
    snapshot, slide = store.bank.snapshot, openslide.OpenSlide(path)
    xy, vectors = (snapshot.read(snapshot.find(kind)[0]) for kind in (Grid, Vectors))
    mpp = float(slide.properties["openslide.mpp-x"])
    tiles = [slide.read_region((round(x / mpp), round(y / mpp)), 0, (round(128 / mpp),) * 2) for x, y in xy]
    assert len(xy) > 30
    assert np.allclose(vectors, [np.asarray(tile)[..., :3].mean((0, 1)) / 255 for tile in tiles], atol=0.005)


def test_every_file_ends_in_a_named_state_and_a_rerun_changes_nothing(cli, tmp_path):
    folder = make_slides(tmp_path / "病理", ["case.1.a", "case.1.b", "Müller 2 (HE)", "o'clock [3]"])
    make_blank(folder / "blank.tif")
    make_slide(folder / "unscaled.tif", seed=7, stated_mpp=None)
    make_slide(folder / "72dpi.tif", seed=8, stated_mpp=353)
    whole = make_slide(folder / "cut.tif", seed=9).read_bytes()
    (folder / "cut.tif").write_bytes(whole[: len(whole) // 2])
    (folder / "foreign.isyntax").write_bytes(b"text")
    (folder / os.fsdecode(b"caf\xe9.tif")).write_bytes(whole)
    os.mkfifo(folder / "pipe.svs")
    command = ("ingest", tmp_path / "s.bank", folder, "--cohort", "c", "--model", "mean_rgb")
    first = cli(*command, status=1)
    assert first.stdout.startswith("slide_id,patient_id,state,tiles,cause\n")
    assert "Müller 2 (HE),Müller 2 (HE),stored,6,\n" in first.stdout
    assert "was the limit" in first.stderr and "\r" not in first.stderr and "Traceback" not in first.stderr
    store = tilebank.open(tmp_path / "s.bank")
    problems = {row["slide_id"]: row for row in store.status().not_stored}
    failed = dict.fromkeys(["unscaled", "72dpi", "cut", "pipe", "caf\\xe9.tif"], "failed")
    assert states(problems) == failed | {"blank": "no tissue", "foreign": "unsupported"}
    assert "--mpp" in problems["unscaled"]["cause"] and "353" in problems["72dpi"]["cause"]
    assert store.table().count_rows() == 24
    assert cli(*command, status=1).stdout.count("already stored") == 4
    assert store.version == tilebank.open(tmp_path / "s.bank").version


def test_a_finished_cohort_is_rerun_without_opening_a_slide(store, tmp_path, monkeypatch):
    make_blank(make_slides(tmp_path / "in", "a") / "blank.tif")
    assert store.ingest(tmp_path / "in", cohort="c", models="mean_rgb")["state"].to_list() == ["stored", "no tissue"]
    monkeypatch.delattr(subprocess, "Popen")
    assert states(ingest(store, tmp_path / "in")) == {"a": "already stored", "blank": "no tissue"}


def test_a_missing_scale_is_supplied_once_and_remembered(store, tmp_path):
    folder = make_slides(tmp_path / "in", "a")
    make_slide(folder / "b.tif", mpp=2.0, stated_mpp=None)
    with pytest.raises(IngestError, match=r"1 slide of 2.*--mpp"):
        store.ingest(folder, cohort="c", models="mean_rgb")
    assert states(ingest(store, folder, mpp=2.0)) == {"a": "already stored", "b": "stored"}
    slides = store.bank.snapshot.find(Slide)
    assert {s.slide_id: (s.mpp, s.details["mpp_source"]) for s in slides} == {"a": (1, "header"), "b": (2, "user")}
    assert not store.status().not_stored
    assert states(ingest(store, folder, models="again=mean_rgb")) == {"a": "stored", "b": "stored"}
    rows = contents(store)
    assert rows["c", "b", TILING, "again"] == rows["c", "b", TILING, "mean_rgb"]
    assert "--replace" in ingest(store, folder / "a.tif", mpp=2.0)["a"]["cause"]
    assert ingest(store, folder / "a.tif", mpp=2.0, replace=True)["a"]["tiles"] == 24


def test_a_slide_from_elsewhere_gets_a_new_model_on_its_own_grid(store, tmp_path):
    folder = make_slides(tmp_path / "in", "ab", stated_mpp=None)
    xy, rule = np.array([[256.0, 0], [10.5, 200]]), TilingRule(TILING, tilebank.ingest.tiling.Tiling().rule)
    for name, width in (("a", 776), ("b", 5000)):
        slide = Slide("c", name, "P1", mpp=1.0, width=width, height=520)
        write(store.bank, Entry(slide, rule, [Embedding("theirs", np.ones((2, 4)))], xy, 256))
    rows = ingest(store, folder)
    assert (rows["a"]["tiles"], rows["a"]["patient_id"]) == (2, "P1")
    assert "width 5000" in rows["b"]["cause"]
    snapshot = store.bank.snapshot
    [grid] = snapshot.find(Grid, slide_id="a")
    assert (snapshot.read(grid) == xy).all() and snapshot.get(Slide, "c", "a").fingerprint


def test_a_changed_file_is_noticed_and_replaced_only_on_request(store, tmp_path):
    folder = make_slides(tmp_path / "in", "ab")
    ingest(store, folder, models=["mean_rgb", "old=mean_rgb"])
    before = contents(store)
    make_slide(folder / "a.tif", seed=5, tiles=(2, 2))
    make_blank(folder / "b.tif")
    assert "other content" in ingest(store, folder)["a"]["cause"]
    assert contents(store) == before
    assert states(ingest(store, folder, replace=True)) == {"a": "stored", "b": "no tissue"}
    assert [(v.slide_id, v.model, v.rows) for v in store.bank.snapshot.find(Vectors)] == [("a", "mean_rgb", 4)]


def test_names_that_clash_fail_and_copies_are_reported(store, tmp_path, caplog):
    one, two = make_slides(tmp_path / "in" / "1", ["same", "clash"]), make_slides(tmp_path / "in" / "2", ["same"])
    make_slide(two / "clash.tif", seed=9)
    shutil.copy(one / "same.tif", two / "copy.tif")
    rows = ingest(store, tmp_path / "in")
    assert states(rows) == {"same": "stored", "copy": "stored", "clash": "failed"}
    assert str(one) in rows["clash"]["cause"] and str(two) in rows["clash"]["cause"]
    assert "copy = same" in caplog.text


def test_a_moved_slide_is_found_again_without_encoding(store, tmp_path):
    ingest(store, make_slides(tmp_path / "in", "a"))
    assert states(ingest(store, (tmp_path / "in").rename(tmp_path / "archive"))) == {"a": "already stored"}
    assert store.bank.snapshot.get(Slide, "c", "a").path == str(tmp_path / "archive" / "a.tif")


def test_a_dicom_series_is_not_stored_again_when_a_slide_joins_its_folder(store, data, tmp_path):
    folder = shutil.copytree(data / "slides/cmu1_dicom", tmp_path / "inbox")
    folder.chmod(0o755)
    assert states(ingest(store, folder)) == {"inbox": "stored"}
    assert states(ingest(store, make_slides(folder, "a"))) == {"a": "stored", "inbox": "already stored"}


def test_a_table_names_guessed_patients_but_changes_others_only_on_request(store, tmp_path):
    folder, table = make_slides(tmp_path / "in", ["a", "TCGA-AA-0001-01Z-00-DX1"]), tmp_path / "slides.csv"
    assert sorted(row["patient_id"] for row in ingest(store, folder).values()) == ["TCGA-AA-0001", "a"]

    def patient_after(name, **options):
        table.write_text(f"FILENAME,PATIENT\na.tif,{name}\n")
        state = ingest(store, folder, slide_table=table, **options)["a"]["state"]
        return state, store.bank.snapshot.find(Grid, slide_id="a")[0].patient_id

    assert patient_after("007") == ("already stored", "007")
    assert patient_after("008") == ("failed", "007")
    assert patient_after("008", replace=True) == ("already stored", "008")
    assert not store.status().not_stored


def test_a_forgotten_patient_stays_out_under_any_name(store, tmp_path):
    folder = make_slides(tmp_path / "in", ["secret", "b"])
    ingest(store, folder)
    preview = store.bank.snapshot.read_attachment(store.bank.snapshot.find(Attachment, slide_id="secret")[0])
    store.forget(cohort="c", patient="secret")
    shutil.copy(folder / "secret.tif", folder / "secret-copy.tif")
    assert states(ingest(store, folder)) == {"secret": "forgotten", "secret-copy": "forgotten", "b": "already stored"}
    held = [path.read_bytes() for path in Path(store.bank.location).rglob("*") if path.is_file()]
    assert preview not in held and not any(b"secret-copy" in content for content in held)


def test_what_verify_finds_damaged_is_repaired(store, tmp_path):
    folder = make_slides(tmp_path / "in", "abcd")
    ingest(store, folder)
    before, snapshot = contents(store), store.bank.snapshot
    for kind, name in ((Vectors, "a"), (Grid, "b"), (Attachment, "c")):
        Path(snapshot.folder.file(snapshot.find(kind, slide_id=name)[0].file)).write_bytes(b"rot")
    assert not store.verify().ok
    assert states(ingest(store, folder)) == dict.fromkeys("abc", "stored") | {"d": "already stored"}
    assert store.verify().ok and contents(store) == before


def test_neither_readers_nor_batches_change_the_rows(tmp_path):
    path = make_slide(tmp_path / "a.tif", tiles=(5, 4), margin=0.1)
    model = stub("corner", lambda tiles: tiles[:, :, 3, 5])
    found = []
    for readers, batch_size in ((1, 1), (3, 64)):
        store = tilebank.open(tmp_path / f"{readers}.bank", create=True)
        options = {"tile_um": 24, "tile_px": 24, "readers": readers, "batch_size": batch_size}
        assert ingest(store, path, models=[model, "mean_rgb"], **options)["a"]["tiles"] > 1024
        found.append(contents(store))
    assert found[0] == found[1]


def test_vectors_that_are_not_finite_fail_their_slide_alone(store, tmp_path):
    folder = make_slides(tmp_path / "in", "ac", nuclei=500)
    make_slide(folder / "b.tif", nuclei=20_000)
    model = stub("fussy", lambda tiles: (tiles.mean((2, 3)) - 0.58)[:, :1].log())
    assert states(ingest(store, folder, models=model)) == {"a": "stored", "b": "failed", "c": "stored"}
    with pytest.raises(ConflictError, match="another recipe"):
        store.ingest(folder, cohort="c", models="fussy=mean_rgb")


def test_slide_encoders_follow_the_tiles_and_need_no_path(store, tmp_path):
    folder = make_slides(tmp_path / "in", "a")
    assert states(ingest(store, folder, models=["mean_rgb", "pooled=mean_pool:mean_rgb"])) == {"a": "stored"}
    shutil.rmtree(folder)
    assert states(ingest(store, [], models="later=mean_pool:mean_rgb")) == {"a": "stored"}
    rows = contents(store)
    assert np.allclose(rows["c", "a", TILING, "later"], np.mean(rows["c", "a", TILING, "mean_rgb"], 0), atol=1e-3)


def test_status_shows_a_slide_encoders_failure_until_it_succeeds(store, tmp_path):
    folder = make_slides(tmp_path / "in", "ab")
    ingest(store, folder / "a.tif", models=["mean_rgb", "other=mean_rgb"])
    ingest(store, folder)
    models = ["pooled=mean_pool:other", "fine=mean_pool:mean_rgb"]
    assert states(ingest(store, [], models=models)) == {"a": "stored", "b": "failed"}
    version = store.version
    ingest(store, folder)
    ingest(store, [], models=models)
    [row] = store.status().not_stored
    assert (row["slide_id"], row["tiling"], store.version) == ("b", TILING, version) and "needs its other" in row[
        "cause"
    ]
    page = store.preview(cohort="c", out=tmp_path / "page.html").read_text()
    assert "2 slides stored" in page and "0 not stored" in page and "needs its other" in page
    ingest(store, [], models=["coarse=mean_pool:mean_rgb"], tile_um=300)  # a tiling that no slide has
    assert states(ingest(store, folder, models=["other=mean_rgb", *models]))["b"] == "stored"
    assert not store.status().not_stored


def test_a_model_cannot_take_a_labels_name(store, tmp_path):
    ingest(store, folder := make_slides(tmp_path / "in", "a", tiles=(1, 1)))
    store.add_labels(pl.DataFrame({"patient_id": ["a"], "age": [60]}), cohort="c")
    with pytest.raises(ConflictError, match="NAME=ENCODER"):
        store.ingest(folder, cohort="c", models="age=mean_rgb", dry_run=True)


def test_what_a_library_prints_stays_out_of_the_result(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tilebank.ingest.service.ingest.publish", lambda bank: print("a node died"))
    result = cli("ingest", tmp_path / "s.bank", make_slides(tmp_path, "a"), "--cohort", "c", "--model", "mean_rgb")
    assert result.stdout.splitlines()[1:] == ["a,a,stored,6,"] and "a node died" in result.stderr


def test_a_dry_run_reports_and_writes_nothing(cli, tmp_path):
    folder = make_slides(tmp_path / "in", "ab")
    make_slide(folder / "c.tif", seed=5, stated_mpp=0.025)
    result = cli("ingest", tmp_path / "s.bank", folder, "--cohort", "c", "--model", "mean_rgb", "--dry-run", status=1)
    assert "a,a,to do,6," in result.stdout and "0.025" in result.stdout
    assert "12 tiles" in result.stderr and "disk" in result.stderr
    assert not (tmp_path / "s.bank").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in --model resnet19", 1, "resnet18"),
        ("nowhere", 1, "does not exist"),
        ("empty", 1, "no slides"),
        ("in --tile-um 0", 2, "--tile-um"),
        ("in --mpp nan", 2, "--mpp"),
        ("in --cohort a+b", 1, "cannot name a cohort"),
        ("in --slide-table other.csv", 1, "names none of the slides"),
        ("in --device tpu", 1, "no device"),
        ("in --shard 3/3", 2, "I/N"),
        ("in --patches --watch", 2, "--watch does not go with --patches"),
        ("in --pattern x", 2, "needs --patches"),
        ("", 2, "PATH"),
    ],
)
def test_wrong_arguments_leave_no_store(cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    make_slides(Path("in"), "a", tiles=(1, 1))
    Path("empty").mkdir()
    Path("other.csv").write_text("FILENAME,PATIENT\nz,1\n")
    usual = [word for pair in (("--cohort", "c"), ("--model", "mean_rgb")) if pair[0] not in arguments for word in pair]
    result = cli("ingest", "s.bank", *usual, *arguments.split(), status=status)
    assert message in result.stderr and not Path("s.bank").exists()


def test_a_cluster_that_does_not_answer_leaves_no_store(cli, tmp_path, monkeypatch):
    def refuse(address):
        raise InputError("No Ray cluster answers.")

    pytest.importorskip("ray")
    monkeypatch.setattr("tilebank.parallel.ray_actors.connect", refuse)
    folder, store = make_slides(tmp_path / "in", "a", tiles=(1, 1)), tmp_path / "s.bank"
    result = cli("ingest", store, folder, "--cohort", "c", "--model", "mean_rgb", "--ray", "unused", status=1)
    assert "No Ray cluster" in result.stderr and not store.exists()


def test_a_plain_script_ingests_many_slides_with_few_open_files_and_no_torch(tmp_path):
    make_slides(tmp_path / "in", map(str, range(100)), tiles=(1, 1), mpp=2.0)
    (tmp_path / "script.py").write_text(
        "import resource, sys, tilebank\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))\n"
        "slides = tilebank.open('s.bank', create=True).ingest('in', cohort='c', models='mean_rgb', readers=2)\n"
        "print(slides['tiles'].sum(), 'torch' in sys.modules)\n"
    )
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("100 False\n", "")
