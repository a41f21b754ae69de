import io
import shutil
import tarfile

import h5py
import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.ingest.patches.sets import stored, write_patches
from tilebank.errors import ConflictError, InputError
from tilebank.ingest.patches.sources import Patch

NAMES = [f"{split}/{label}/p{n}_é.png" for split in ("train", "test") for label in ("007", "tumour") for n in (1, 2)]
BY_PATIENT = r"/(?P<patient>p\d)_"


def ingest(store, path, **options):
    return store.ingest_patches(path, **{"cohort": "set", "models": "mean_rgb"} | options).row(0, named=True)


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "gztar"])
def test_folders_and_archives_give_the_same_names_labels_and_pixels(store, tmp_path, form):
    colours = write_patches(tmp_path / "set", NAMES)
    write_patches(tmp_path / "set", ["__MACOSX/train/a.png", "train/007/._p1.png"])
    source = tmp_path / "set" if form == "folder" else shutil.make_archive(tmp_path / "a", form, tmp_path / "set")
    assert ingest(store, source, pattern=BY_PATIENT) == {"cohort": "set", "patches": 8, "patients": 2, "encoded": 8}
    assert stored(store).select("patch", "split", "label", "patient_id", "colour").rows() == [
        (name, *name.split("/")[:2], name.split("/")[2][:2], list(colour)) for name, colour in colours.items()
    ]


@pytest.mark.parametrize("size", [(50, 50), (50, 11), (96, 97), (700, 523), (224, 301)])
def test_odd_sizes_are_resized_as_torchvision_does_for_eva(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = v2.CenterCrop(224)(v2.Resize(224)(torch.tensor(pixels).permute(2, 0, 1))).permute(1, 2, 0)
    difference = Patch("a", 0, lambda _: pixels, None).pixels(224) - expected.numpy().astype(int)
    assert np.abs(difference).max() <= 2 and np.abs(difference).mean() < 0.3


def test_a_table_gives_labels_patients_and_splits_and_a_corrected_one_encodes_nothing(store, tmp_path):
    write_patches(tmp_path / "set", ["images/a.png", "images/b.png", "images/unlisted.png"])
    table = tmp_path / "tiles.csv"
    table.write_text("path,patient_id,Partition,Grade,x\nimages\\b.png,007,test,high,5\na.png,7,train,NA,6\n")
    ingest(store, tmp_path / "set", tile_table=table)
    columns = "patch", "patient_id", "split", "grade", "patch_x"
    expected = [("images/a.png", "7", "train", None, "6"), ("images/b.png", "007", "test", "high", "5")]
    assert stored(store).select(columns).rows() == expected and "label" not in stored(store)
    table.write_text(table.read_text().replace("NA", "low"))
    assert ingest(store, tmp_path / "set", tile_table=table)["encoded"] == 0
    assert stored(store)["grade"].to_list() == ["low", "high"]


def test_running_again_does_only_what_is_new(store, tmp_path):
    write_patches(tmp_path / "set", NAMES)
    ingest(store, tmp_path / "set", pattern=BY_PATIENT)
    version = store.version
    assert ingest(store, tmp_path / "set", pattern=BY_PATIENT)["encoded"] == 0 and store.version == version
    write_patches(tmp_path / "set", ["test/tumour/p1_more.png"])
    assert ingest(store, tmp_path / "set", pattern=BY_PATIENT)["encoded"] == 1
    assert ingest(store, tmp_path / "set", pattern=BY_PATIENT, models=["mean_rgb", "again=mean_rgb"])["encoded"] == 9
    assert stored(store)["patient_id"].value_counts(sort=True).rows() == [("p1", 5), ("p2", 4)]


def test_other_pixels_or_patients_under_stored_names_are_refused(store, tmp_path):
    write_patches(tmp_path / "set", NAMES)
    ingest(store, tmp_path / "set")
    with pytest.raises(ConflictError, match="under no patient, not p1"):
        ingest(store, tmp_path / "set", pattern=BY_PATIENT)
    Image.new("RGB", (12, 12)).save(tmp_path / "set" / NAMES[3])
    with pytest.raises(ConflictError, match="now different"):
        ingest(store, tmp_path / "set")


def test_unreadable_patches_are_named_and_the_rest_keep_their_own_vectors(store, tmp_path):
    colours = write_patches(tmp_path / "set", NAMES)
    (tmp_path / "set" / NAMES[0]).write_bytes((tmp_path / "set" / NAMES[0]).read_bytes()[:50])
    Image.new("I;16", (12, 12), 4000).save(tmp_path / "set" / NAMES[5])
    with pytest.raises(InputError, match=r"All but 2 .*8 bits.*train/007/p1"):
        ingest(store, tmp_path / "set", pattern=BY_PATIENT)
    assert all(list(colours[name]) == colour for name, colour in stored(store)["patch", "colour"].rows())
    write_patches(tmp_path / "set", NAMES)
    assert ingest(store, tmp_path / "set", pattern=BY_PATIENT)["encoded"] == 2


def test_a_forgotten_patient_stays_out(store, tmp_path):
    write_patches(tmp_path / "set", NAMES)
    ingest(store, tmp_path / "set", pattern=BY_PATIENT)
    store.forget(cohort="set", patient="p1")
    assert ingest(store, tmp_path / "set", pattern=BY_PATIENT)["encoded"] == 0
    assert set(stored(store)["patient_id"]) == {"p2"}


@pytest.mark.parametrize(("folders", "patients"), [(("P1", "P2"), 2), (("train", "test"), 0), (("P1",), 0)])
def test_folders_that_name_their_files_and_share_classes_are_patients(store, tmp_path, folders, patients):
    write_patches(tmp_path / "set", [f"{folder}/{label}/{folder}_1.png" for folder in folders for label in "01"])
    assert ingest(store, tmp_path / "set")["patients"] == patients


def test_pcam_arrays_bring_their_labels_and_splits(store, tmp_path):
    (tmp_path / "pcam").mkdir()
    for split, grey in ("train", 40), ("valid", 80):
        with h5py.File(tmp_path / "pcam" / f"camelyonpatch_level_2_split_{split}_x.h5", "w") as file:
            file["x"] = np.ones((2, 96, 96, 3), np.uint8) * np.uint8([grey, grey + 1])[:, None, None, None]
        with h5py.File(tmp_path / "pcam" / f"camelyonpatch_level_2_split_{split}_y.h5", "w") as file:
            file["y"] = np.uint8([1, 0]).reshape(2, 1, 1, 1)
    ingest(store, tmp_path / "pcam")
    assert stored(store).select("split", "label", pl.col("colour").list.first()).rows() == [
        *(("train", "1", 40), ("train", "0", 41), ("valid", "1", 80), ("valid", "0", 81))
    ]


def test_several_archives_are_told_apart_and_a_barcode_gives_the_patient(store, tmp_path):
    write_patches(tmp_path / "set", ["MSS/blk-A-TCGA-AA-3664-01Z-00-DX1.png"])
    archives = [shutil.make_archive(tmp_path / name, "zip", tmp_path / "set") for name in ("A_TRAIN", "A_TEST")]
    ingest(store, archives, pattern="_(?P<split>TRAIN|TEST)")
    assert stored(store)["split", "label", "patient_id"].rows() == [
        (s, "MSS", "TCGA-AA-3664") for s in ("TEST", "TRAIN")
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": r"(p\d)"}, "Name the groups"),
        ({"pattern": "(?P<patient>zzz)"}, "fits none"),
        ({"tile_table": pl.DataFrame({"path": ["other.png"]})}, "fits none"),
        ({"tile_table": pl.DataFrame({"path": ["p1_é.png"]})}, "Give its folders"),
        ({"tile_table": pl.DataFrame({"path": [NAMES[0]] * 2, "label": ["a", "b"]})}, "disagree"),
    ],
)
def test_bad_patterns_and_tables_are_refused(store, tmp_path, options, message):
    write_patches(tmp_path / "set", NAMES)
    with pytest.raises(InputError, match=message):
        ingest(store, tmp_path / "set", **options)


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_cut_short_is_refused(store, tmp_path, form):
    write_patches(tmp_path / "set", NAMES)
    archive = tmp_path / shutil.make_archive(tmp_path / "a", form, tmp_path / "set")
    archive.write_bytes(archive.read_bytes()[:300])
    with pytest.raises(InputError, match="cannot be read"):
        ingest(store, archive)


def test_the_real_idc_archive(store, data):
    archive = data / "patches/idc/idc_70_patients.tar.gz"
    assert ingest(store, archive, tile_px=50)["patients"] == 70
    frame = stored(store)
    assert frame["label"].value_counts(sort=True).rows() == [("0", 1027), ("1", 370)]
    with tarfile.open(archive) as tar:
        images = {member.name: np.asarray(Image.open(io.BytesIO(tar.extractfile(member).read()))) for member in tar}
    for name, colour in frame["patch", "colour"].rows():
        assert images[name].shape[:2] != (50, 50) or np.abs(images[name].mean((0, 1)) - colour).max() < 0.6


@pytest.mark.parametrize("column", ["slide_id", "WSI"])
def test_a_slide_stands_for_an_unknown_patient(store, tmp_path, column):
    names = list(write_patches(tmp_path / "set", ["a.png", "b.png", "c.png"]))
    table = pl.DataFrame({"path": names, column: ["007", "007", "8"], "patient_id": [None, None, "P"]})
    store.ingest_patches(tmp_path / "set", cohort="c", models="mean_rgb", tile_table=table)
    assert stored(store)["patient_id"].to_list() == ["007", "007", "P"]


def test_patient_ids_are_not_read_as_numbers(store, tmp_path):
    names = list(write_patches(tmp_path / "set", ["a.png", "b.png"]))
    table = pl.DataFrame({"path": names, "patient_id": ["123 456", "7,1"]})
    store.ingest_patches(tmp_path / "set", cohort="c", models="mean_rgb", tile_table=table)
    assert stored(store)["patient_id"].to_list() == ["123 456", "7,1"]
