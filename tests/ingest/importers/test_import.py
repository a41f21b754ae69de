import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest

from tilebank.errors import ConflictError, InputError
from tilebank.store.records import Grid, Slide, Vectors

CORNERS = np.array([(x, y) for y in range(3) for x in range(4)]) * 512
TRIDENT = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40, "target_magnification": 20}


def noise(seed=0, dim=8):
    return np.random.default_rng(seed).standard_normal((len(CORNERS), dim)).astype("f4")


def write_h5(path, vectors, coords=CORNERS, key="features", root=None, on_coords=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file[key], file["coords"] = vectors, coords
        file.attrs.update(root or {})
        file["coords"].attrs.update(on_coords or {})
    return path


def stored(store, model, slide=None):
    """The grid, coordinates and vectors of a model's only slide, or of the named one."""
    snapshot = store.bank.refresh()
    [vectors] = snapshot.find(Vectors, model=model, **({"slide_id": slide} if slide else {}))
    grid = snapshot.get(Grid, *vectors.key[:3], vectors.grid)
    return grid, snapshot.read(grid), snapshot.read(vectors)


def same_rows(a, b):
    return a.dtype == b.dtype and sorted(map(bytes, a)) == sorted(map(bytes, np.atleast_2d(b)))


def test_every_real_file_imports_bit_for_bit(store, data):
    import torch

    files = [
        p for p in sorted((data / "features").rglob("*")) if p.suffix in (".h5", ".pt") and "patches" not in p.parts
    ]
    assert len(files) == 14
    for number, path in enumerate(files):
        store.import_features(path, cohort=f"c{number}", model=f"m{number}")
        if path.suffix == ".pt":
            original = torch.load(path, weights_only=True).numpy()
        else:
            with h5py.File(path) as file:
                original = file["feats" if "feats" in file else "features"][()]
        assert same_rows(stored(store, f"m{number}")[2], original), path


@pytest.fixture(scope="module")
def resnet():
    import timm

    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except OSError:
        pytest.skip("the weights of resnet18 are not at hand")


@pytest.mark.parametrize(
    ("folder", "tiling", "tiles", "cosine"),
    [
        ("stamp2", "stamp-256um-224px", 18, 0.985),
        ("stamp1_fresh", "stamp1-256um-224px", 15, 0.96),
        ("stamp1_cached", "stamp1-256um-224px", 17, 0.90),
        ("trident", "trident-20x-256px", 58, 0.999),
        ("clam_current", "clam-256px-128um", 50, 0.999),
        ("slide2vec", "slide2vec-0.5mpp-224px", 73, 0.999),
        ("lazyslide", "lazyslide-0.5mpp-256px", 31, 0.999),
    ],
)
def test_the_slide_at_the_imported_places_gives_the_vectors_back(store, data, resnet, folder, tiling, tiles, cosine):
    import openslide
    import torch
    from PIL import Image

    path = data / "slides/CMU-1-Small-Region.svs"
    store.import_features(data / "features" / folder, cohort="c", model="m", slides=path)
    grid, xy, vectors = stored(store, "m")
    assert (grid.tiling, grid.rows) == (tiling, tiles)
    every, resize = tiles // 15, Image.BICUBIC if folder == "stamp2" else Image.BILINEAR  # as each tool resizes
    with openslide.OpenSlide(path) as slide:
        regions = [
            slide.read_region(at, 0, (round(grid.tile_um / 0.499),) * 2)
            for at in (xy / 0.499).round().astype(int)[::every].tolist()
        ]
    pixels = np.stack([region.convert("RGB").resize((224, 224), resize) for region in regions]) / 255
    with torch.no_grad():
        again = resnet(
            torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(0, 3, 1, 2)
        )
    found = torch.cosine_similarity(again, torch.tensor(vectors[::every]).float()).mean()
    assert found > cosine


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"chunks": (1, 8)},
        {"chunks": (5, 8)},
        {"chunks": (5, 3)},
        {"compression": "gzip"},
        {"chunks": (1, 8), "dtype": ">f4"},
    ],
)
def test_any_hdf5_layout_gives_the_same_values(store, tmp_path, monkeypatch, layout):
    monkeypatch.setattr("tilebank.ingest.importers.formats.hdf5.MAPPED_FROM", 0)
    with h5py.File(tmp_path / "s.h5", "w") as file:
        array = file.create_dataset("features", **{"shape": noise().shape, "dtype": "f4"} | layout)
        for row in reversed(range(len(array))):
            array[row] = noise()[row]
    store.import_features(tmp_path / "s.h5", cohort="c", model="m")
    assert np.array_equal(stored(store, "m")[2], noise())


def test_a_lazyslide_folder_reads_like_its_zip(store, data, tmp_path):
    with zipfile.ZipFile(data / "features/lazyslide/CMU-1-Small-Region.zarr.zip") as archive:
        archive.extractall(tmp_path / "zarr")
    store.import_features(tmp_path / "zarr", cohort="c", model="a")
    store.import_features(data / "features/lazyslide", cohort="c", model="b")
    assert all(np.array_equal(a, b) for a, b in zip(stored(store, "a"), stored(store, "b"), strict=True))


def test_slide2vec_npz_rows_follow_their_tile_index(store, data, tmp_path):
    copy = shutil.copytree(data / "features/slide2vec/tiles", tmp_path / "run/tiles", copy_function=shutil.copyfile)
    copy.chmod(0o755)
    file = tmp_path / "run/tile_embeddings/CMU-1-Small-Region.npz"
    file.parent.mkdir()
    file.with_suffix(".meta.json").write_text(json.dumps({"artifact_type": "tile_embeddings"}))
    with np.load(next(copy.glob("*.npz"))) as grid:
        np.savez(file, features=np.c_[grid["x"], grid["y"]][::-1].astype("f4"), tile_index=grid["tile_index"][::-1])
    store.import_features(tmp_path / "run", cohort="c", model="m")
    _, xy, vectors = stored(store, "m")
    np.testing.assert_allclose(vectors * 0.499, xy, rtol=1e-6)


def test_rows_without_a_scale_are_unplaced_until_it_is_given(store, data, caplog):
    folder = data / "features/stamp1"
    assert set(store.import_features(folder, cohort="c", model="m")["tiling"]) == {"unplaced"}
    assert "--tile-um" in caplog.text
    result = store.import_features(folder, cohort="c", model="m", tile_um=448)
    assert result.select("patient_id", "tiling", "tiles").rows() == [
        ("TCGA-DC-5869", "stamp1-448um-224px", 2131),
        ("TCGA-QG-A5YV", "stamp1-448um-224px", 1896),
    ]
    assert stored(store, "m", result["slide_id"][0])[1].max(axis=0).tolist() == [14784 * 2, 10304 * 2]
    version = store.version
    for state, options in {"already placed": {}, "unchanged": {"tile_um": 448}}.items():
        assert set(store.import_features(folder, cohort="c", model="m", **options)["state"]) == {state}
    assert store.version == version


def test_stamp1_asks_for_its_axes_where_the_rows_cannot_tell(store, tmp_path):
    path = write_h5(tmp_path / "s.h5", noise()[:2], [[0, 0], [224, 0]], "feats")
    with pytest.raises(InputError, match="--axes"):
        store.import_features(path, cohort="c", model="m", tile_um=256)
    store.import_features(path, cohort="c", model="m", tile_um=256, axes="yx")
    assert stored(store, "m")[1].tolist() == [[0, 0], [0, 256]]


def test_microns_and_pixels_land_on_the_same_places(store, tmp_path):
    write_h5(tmp_path / "um/s.h5", noise(), CORNERS * 0.25, "feats", {"tile_size_um": 128})
    write_h5(tmp_path / "px/s.h5", noise(), on_coords=TRIDENT)
    write_h5(tmp_path / "bare/s.h5", noise())
    for name, options in {"px": {"tile_um": 128}, "um": {}, "bare": {"mpp": 0.25}}.items():
        store.import_features(tmp_path / name, cohort="c", model=name, **options)
        grid, xy, vectors = stored(store, name)
        assert grid.tile_um == 128 and np.array_equal(xy, CORNERS * 0.25) and np.array_equal(vectors, noise())


@pytest.mark.parametrize("mpp", [0.25, None])
def test_two_models_of_the_same_tiles_concatenate_whatever_their_row_order(store, tmp_path, mpp):
    order = np.random.default_rng(0).permutation(len(CORNERS))
    store.import_features(write_h5(tmp_path / "a/s.h5", noise(1)), cohort="c", model="a", mpp=mpp)
    store.import_features(
        write_h5(tmp_path / "b/s.h5", noise(2)[order], CORNERS[order]), cohort="c", model="b", mpp=mpp
    )
    assert np.array_equal(store.cohort().bags(["a", "b"], size=None)[0].vectors, np.c_[noise(1), noise(2)])


def test_bad_files_are_named_and_the_others_stored(store, tmp_path, cli):
    import torch

    folder = tmp_path / "in"
    for name in ("good", "fine"):
        write_h5(folder / f"{name}.h5", noise(len(name) + ord(name[0])), on_coords=TRIDENT)
    write_h5(folder / "empty.h5", np.empty((0, 8)), np.empty((0, 2)), on_coords=TRIDENT)
    write_h5(folder / "a_wide.h5", noise(dim=9), on_coords=TRIDENT)
    write_h5(folder / "few.h5", noise(), CORNERS[1:], on_coords=TRIDENT)
    write_h5(folder / "nan.h5", noise() * np.nan, on_coords=TRIDENT)
    write_h5(folder / "20x.h5", noise(), on_coords=TRIDENT | {"level0_magnification": 20})
    (folder / "cut.h5").write_bytes((folder / "good.h5").read_bytes()[:900])
    torch.save(noise(), folder / "pickled.pt")
    with h5py.File(folder / "link.h5", "w") as file:
        file["features"] = h5py.ExternalLink(str(folder / "good.h5"), "features")
    said = cli("import", store.bank.location, folder, "--cohort", "c", "--model", "m", "--mpp", 0.25, status=1).stderr
    causes = {
        "a_wide.h5": "9 values, not 8",
        "few.h5": "12 vectors, but coordinates",
        "nan.h5": "NaN",
        "20x.h5": "scanned at 20x",
        "cut.h5": "damaged",
        "pickled.pt": "could run code",
        "link.h5": "not an array held in the file",
    }
    for name, cause in causes.items():
        assert cause in next(line for line in said.splitlines() if f"{name}:" in line)
    assert "1 no tissue" in said
    assert sorted(store.refresh().sql("select slide_id from slides")["slide_id"]) == ["fine", "good"]


def test_changed_vectors_are_refused_alone_unless_replaced(store, tmp_path):
    write_h5(tmp_path / "in/a.h5", noise(1))
    store.import_features(tmp_path / "in", cohort="c", model="m", mpp=0.25)
    write_h5(tmp_path / "in/a.h5", noise(2))
    write_h5(tmp_path / "in/b.h5", noise(3))
    with pytest.raises(InputError, match=r"a.h5: .*already has other m vectors"):
        store.import_features(tmp_path / "in", cohort="c", model="m", mpp=0.25)
    assert np.array_equal(stored(store, "m", "a")[2], noise(1)) and np.array_equal(stored(store, "m", "b")[2], noise(3))
    store.import_features(tmp_path / "in", cohort="c", model="m", mpp=0.25, replace=True)
    assert np.array_equal(stored(store, "m", "a")[2], noise(2))


@pytest.mark.parametrize("kind", [Grid, Vectors])
def test_importing_again_repairs_what_verify_found_damaged(store, tmp_path, cli, kind):
    path = write_h5(tmp_path / "s.h5", noise())
    store.import_features(path, cohort="c", model="m", mpp=0.25)
    Path(store.bank.folder.file(store.bank.snapshot.find(kind)[0].file)).write_bytes(b"damaged")
    cli("verify", store.bank.location, status=1)
    store.import_features(path, cohort="c", model="m", mpp=0.25)
    _, xy, vectors = stored(store, "m")
    assert np.array_equal(xy, CORNERS * 0.25) and np.array_equal(vectors, noise())


def test_encoders_never_mix_under_one_name(store, tmp_path):
    for seed, name in enumerate(["uni", "conch"]):
        write_h5(
            tmp_path / f"in/{name}/{seed}.h5", noise(seed), key="feats", root={"tile_size_um": 256, "extractor": name}
        )
    with pytest.raises(InputError, match="several encoders: conch, uni"):
        store.import_features(tmp_path / "in", cohort="c", model="m")
    assert store.import_features(tmp_path / "in", cohort="c", model="uni")["slide_id"].to_list() == ["0"]
    with pytest.raises(ConflictError, match="has the encoder uni"):
        store.import_features(tmp_path / "in/conch", cohort="c", model="uni")


def test_a_slide_table_gives_patients_and_scales_and_copies_are_reported(store, tmp_path, caplog):
    for name in ("a", "b"):
        write_h5(tmp_path / f"in/{name}.h5", noise(), root={"extractor": "/home/someone/weights"}, on_coords=TRIDENT)
    table = pl.DataFrame({"FILENAME": ["a.svs", "b.svs"], "PATIENT": ["01", "1"], "mpp": [0.25, 0.23]})
    assert store.import_features(tmp_path / "in", cohort="c", model="m", slide_table=table)["patient_id"].to_list() == [
        "01",
        "1",
    ]
    assert [stored(store, "m", name)[0].tile_um for name in "ab"] == [128, 512 * 0.23]
    assert "copies of one: c/a, c/b" in caplog.text
    records = repr([store.bank.snapshot.find(kind) for kind in (Vectors, Slide)])
    assert "someone" not in records and str(tmp_path) not in records


def test_a_forgotten_patient_is_not_imported_again(store, tmp_path, caplog):
    for seed, name in enumerate("ab"):
        write_h5(tmp_path / f"in/{name}.h5", noise(seed))
    store.import_features(tmp_path / "in", cohort="c", model="m")
    store.forget(cohort="c", patient="a")
    assert store.import_features(tmp_path / "in", cohort="c", model="m")["slide_id"].to_list() == ["b"]
    assert "1 forgotten" in caplog.text
