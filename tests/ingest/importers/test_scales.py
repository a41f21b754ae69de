"""A tiling holds one scale, and a slide file is used only for the tiles that it fits."""

import h5py
import numpy as np
import polars as pl
import pytest
import tifffile

import tilebank
from tests.ingest.importers.test_import import TRIDENT, stored, write_h5
from tilebank.errors import ConflictError, InputError, QueryError, SlideError
from tilebank.ingest.originals import reopened
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

GRID = np.array([(x, y) for y in range(4) for x in range(4)])


def rows(name):
    return np.random.default_rng(list(name.encode())).standard_normal((len(GRID), 8)).astype("f4")


def clam(folder, mpps, edge=256, **more):
    """A file for each slide, and the options that import them at these resolutions."""
    for name in mpps:
        write_h5(folder / f"{name}.h5", rows(name), GRID * edge, **more)
    table = pl.DataFrame({"slide_id": list(mpps), "mpp": list(mpps.values())})
    return {"paths": folder, "cohort": "c", "model": "m", "slide_table": table}


def tilings(store, model="m"):
    found = store.refresh().sql(f"select slide_id, tiling from features where model = '{model}'")
    assert found["slide_id"].is_unique().all()
    return dict(found.rows())


def as_release_020(store, mpps, cohort="c"):
    """It put every scale under CLAM's size in pixels."""
    for name, mpp in mpps.items():
        embedding = Embedding("m", rows(name), provenance={"imported_from": "clam", "encoder": None, "source": "old"})
        slide = Slide(cohort, name, name, True, mpp=mpp)
        write(store.bank, Entry(slide, TilingRule("clam-256px"), [embedding], GRID * 256 * mpp, 256 * mpp))


def test_each_scale_has_a_tiling_and_scanners_of_one_magnification_share_it(store, tmp_path):
    store.import_features(**clam(tmp_path / "1", {"a": 0.2465, "b": 0.5}))
    store.import_features(**clam(tmp_path / "2", {"c": 0.2527, "d": 0.2265, "e": 0.4564}))
    fine, coarse = "clam-256px-64um", "clam-256px-128um"
    assert tilings(store) == {"a": fine, "b": coarse, "c": fine, "d": fine, "e": coarse}
    with pytest.raises(QueryError, match="several tilings"):
        store.cohort().bags("m")


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_imports_mixes_scales(store, tmp_path, seed):
    rng = np.random.default_rng(seed)
    mpps = {f"s{n}": float(mpp) for n, mpp in enumerate(2 ** rng.uniform(-2.5, -0.5, 24))}
    stated = [{}, {"on_coords": TRIDENT | {"patch_size_level0": 256}}][seed % 2]
    for number, names in enumerate(np.array_split(list(mpps), 3)):
        store.import_features(**clam(tmp_path / str(number), {str(name): mpps[name] for name in names}, **stated))
    found = tilings(store)
    assert found.keys() == mpps.keys() and len(set(found.values())) <= 5
    assert all(mpps[a] / mpps[b] < 1.5 for a in mpps for b in mpps if found[a] == found[b])


def test_a_named_tiling_takes_one_scale_in_any_pixels(store, tmp_path):
    with pytest.raises(ConflictError, match=r"64 µm wide .* 128 µm"):
        store.import_features(**clam(tmp_path / "mixed", {"a": 0.25, "b": 0.5}), tiling="mine")
    assert not tilings(store)
    store.import_features(**clam(tmp_path / "20x", {"b": 0.5}), tiling="mine")
    store.import_features(**clam(tmp_path / "40x", {"c": 0.2527}, edge=512), tiling="mine")
    with pytest.raises(InputError, match="64 µm wide, unlike those of mine"):
        store.import_features(**clam(tmp_path / "fine", {"a": 0.25}), tiling="mine")
    write_h5(tmp_path / "um.h5", rows("um"), GRID * 256.0, "feats", {"tile_size_um": 256})
    with pytest.raises(InputError, match="256 µm wide, unlike those of mine"):
        store.import_features(tmp_path / "um.h5", cohort="other", model="other", tiling="mine")
    assert tilings(store) == {"b": "mine", "c": "mine"}


def test_a_slide_of_few_tiles_takes_the_size_of_those_scanned_like_it(store, tmp_path):
    clam(tmp_path / "in", {"a": 0.5, "b": 0.5})
    clam(tmp_path / "in", {"c": 0.25}, edge=512)
    write_h5(tmp_path / "in/d.h5", rows("d")[:1], GRID[:1])
    table = pl.DataFrame({"slide_id": list("abcd"), "mpp": [0.5, 0.5, 0.25, 0.25]})
    store.import_features(tmp_path / "in", cohort="c", model="m", slide_table=table)
    assert tilings(store)["d"] == "clam-512px-128um"


def test_a_scale_that_comes_later_parts_the_slides(store, tmp_path):
    options = clam(tmp_path / "in", {"a": 0.25, "b": 0.5})
    for model in "mn":
        store.import_features(tmp_path / "in", cohort="c", model=model)
    assert len(store.cohort().bags("n")) == 2
    store.import_features(**options)
    assert tilings(store) == {"a": "clam-256px-64um", "b": "clam-256px-128um"}
    with pytest.raises(QueryError, match=r"64 µm in 1 slide \(a\) and 128 µm in 1 slide \(b\)"):
        store.cohort().bags("n")


@pytest.mark.parametrize(("vectors", "tiling"), [(slice(None), "unplaced"), (0, "pooled")])
def test_rows_without_places_keep_their_magnifications_apart(store, tmp_path, vectors, tiling):
    for name, target in {"a": 20, "b": 10}.items():
        write_h5(
            tmp_path / f"in/{name}.h5", rows(name)[vectors], GRID, on_coords=TRIDENT | {"target_magnification": target}
        )
    store.import_features(tmp_path / "in", cohort="c", model="m")
    assert tilings(store) == {"a": tiling, "b": f"{tiling}-256um"}


def test_a_corrected_scale_moves_the_slide_only_when_asked(store, tmp_path):
    path = write_h5(tmp_path / "a.h5", rows("a"), GRID * 256)
    store.import_features(path, cohort="c", model="m", tile_um=64)
    with pytest.raises(InputError, match="already stored at another scale"):
        store.import_features(path, cohort="c", model="m", tile_um=128)
    store.import_features(path, cohort="c", model="m", tile_um=128, replace=True)
    assert tilings(store) == {"a": "clam-256px-128um"}


def test_an_old_tiling_keeps_its_slides_and_takes_only_their_scale(store, tmp_path):
    as_release_020(store, {"a": 0.5})
    result = store.import_features(**clam(tmp_path / "in", {"a": 0.5, "b": 0.46, "c": 0.25}))
    assert result["state"].to_list() == ["unchanged", "imported", "imported"]
    assert tilings(store) == {"a": "clam-256px", "b": "clam-256px", "c": "clam-256px-64um"}


def test_an_old_tiling_of_two_scales_is_used_one_scale_at_a_time(store, tmp_path):
    mpps = {"a": 0.5, "b": 0.25, "c": 0.5}
    as_release_020(store, mpps)
    options = clam(tmp_path / "in", mpps)
    assert set(store.import_features(**options)["state"]) == {"unchanged"}
    cohort, coarse = store.cohort(), "mpp > 0.375"
    for use in (cohort.bags, cohort.tiles, cohort.pooled, lambda model: store.similar(model=model, slide="a")):
        with pytest.raises(QueryError, match=coarse):
            use("m")
    with pytest.raises(QueryError, match="several scales"):
        store.similar(model="m", slide="b", where=coarse)
    assert set(store.similar(model="m", slide="a", where=coarse)["slide_id"]) == {"c"}
    assert len(cohort.where(coarse).bags("m")) == 2

    store.import_features(**options | {"model": "n"})
    assert tilings(store, "n") == {"a": "clam-256px-128um", "b": "clam-256px-64um", "c": "clam-256px-128um"}
    store.export(tmp_path / "out", model="m", format="parquet")
    other = tilebank.open(tmp_path / "other.bank", create=True)
    other.import_features(tmp_path / "out", cohort="c", model="m")
    assert tilings(other) == {"a": "clam-256px", "b": "clam-256px-64um", "c": "clam-256px"}


def test_a_run_is_not_tested_or_applied_on_another_scale_of_an_old_tiling(store, tmp_path):
    for cohort, mpp in {"c": 0.5, "d": 0.25}.items():
        names = [f"{cohort}{n}" for n in range(8)]
        as_release_020(store, dict.fromkeys(names, mpp), cohort)
        store.add_labels(pl.DataFrame({"patient_id": names, "kind": list("ab") * 4}), cohort=cohort)
    options = {"cohort": "c", "label": "kind", "model": "m", "folds": 2, "epochs": 1, "out": tmp_path / "run"}
    with pytest.raises(QueryError, match="several scales"):
        store.train(**options, test="d")
    store.train(**options)
    with pytest.raises(QueryError, match="several scales"):
        store.predict(tmp_path / "run", cohort="d")


def test_the_published_uni2_layout_imports_both_magnifications_as_one_tiling(store, tmp_path):
    options = clam(tmp_path / "in", {"a": 0.2527, "b": 0.5})
    for name, edge in {"a": 512, "b": 256}.items():
        with h5py.File(tmp_path / f"in/{name}.h5", "w") as file:
            file["features"], file["coords"] = rows(name)[None], GRID[None] * edge
            file["coords_patching"], file["annots"] = GRID * edge, np.zeros((1, len(GRID), 1), int)
    store.import_features(**options)
    assert tilings(store) == {"a": "clam-128um", "b": "clam-128um"}
    _, xy, vectors = stored(store, "m", "b")
    assert np.array_equal(xy, GRID * 128) and np.array_equal(vectors, rows("b"))


def slide_file(path, width, height, mpp):
    path.parent.mkdir(exist_ok=True)
    pixels = np.full((height, width, 3), 200, np.uint8)
    stated = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="zlib", **stated)
    return path


@pytest.mark.parametrize(
    ("stated", "size", "cause"),
    [
        ({}, (600, 600), "7 of 16 lie outside"),
        (TRIDENT | {"level0_width": 2048, "level0_height": 2048}, (1024, 1024), "its size differs"),
    ],
)
def test_import_refuses_a_slide_file_that_does_not_fit(store, tmp_path, stated, size, cause):
    path = write_h5(tmp_path / "a.h5", rows("a"), GRID * 256, on_coords=stated)
    with pytest.raises(InputError, match=cause):
        store.import_features(path, cohort="c", model="m", slides=slide_file(tmp_path / "a.tiff", *size, 0.5))
    assert not tilings(store)


@pytest.mark.parametrize("scale", [{"mpp": 0.5}, {"tile_um": 128}])
def test_pictures_come_only_from_a_file_that_fits(store, tmp_path, scale):
    store.import_features(write_h5(tmp_path / "a.h5", rows("a"), GRID * 256), cohort="c", model="m", **scale)
    snapshot = store.bank.snapshot
    [slide] = snapshot.find(Slide)
    for stated in (0.499, None):
        with reopened(snapshot, slide, slide_file(tmp_path / "a.tiff", 1000, 1000, stated)) as reader:
            assert reader.mpp == 0.5  # by which the tiles were placed
    for file, cause in {(2048, 2048, 0.25): "states 0.25 µm/px", (1000, 500, 0.5): "8 of 16 lie outside"}.items():
        with pytest.raises(SlideError, match=cause), reopened(snapshot, slide, slide_file(tmp_path / "a.tiff", *file)):
            pass
