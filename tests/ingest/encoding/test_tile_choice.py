"""Which tile each encoder gets, and models of twin tilings side by side."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image

import tilebank
from tests.ingest.patches.sets import write_patches
from tests.ingest.service.tools import contents, ingest, make_slides, states
from tests.ingest.slides import make_slide, reference_tile
from tests.models.makers import stub
from tilebank.errors import ConflictError, QueryError, UsageError
from tilebank.ingest.encoding.tile_choice import TileChoice
from tilebank.ingest.readers import open_slide
from tilebank.ingest.readers.sampler import Sampler
from tilebank.ingest.service import extraction
from tilebank.ingest.tiles.cutting import cut_tiles, cut_together, plan_tiles
from tilebank.ingest.tiling import Tiling
from tilebank.models.catalogue import builtin, resolve_all
from tilebank.store.records import Grid, TileColumns, Vectors


def detail(images):
    """Each channel's mean, and its mean step between neighbouring pixels, which enlarging flattens."""
    return torch.cat([images.mean((2, 3)), images.diff(dim=3).abs().mean((2, 3)) * 10], 1)


SMALL = stub(detail, "small", input_px=224, tile_um=112, tile_px=224)
LARGE = stub(detail, "large", input_px=448, tile_um=128, tile_px=512)


def chosen(*models, **options):
    tilings = TileChoice.of(**options).choose(*resolve_all(models))
    return {name: " ".join(tiling.name for tiling in own) for name, own in tilings.items()}


def tilings(store):
    return sorted({(vectors.model, vectors.tiling) for vectors in store.refresh().bank.snapshot.find(Vectors)})


def test_no_default_enlarges_the_tile_of_any_encoder_in_the_catalogue():
    encoders, slide_encoders = resolve_all(list(builtin()))
    for options in ({}, {"tile_um": 100}, {"tile_um": "native"}):
        for readers in ([], slide_encoders):
            given = TileChoice.of(**options).choose(encoders, readers)
            assert all(t.tile_px >= (e.resize_px or e.input_px or 0) for e in encoders for t in given[e.name])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"uni": "256um-224px", "musk": "256um-384px", "conch_v1_5": "256um-512px", "gigapath": "256um-256px"}),
        ({"tile_px": 224}, {"uni": "256um-224px", "musk": "256um-224px"}),
        ({"tile_um": 128}, {"uni": "128um-224px", "musk": "128um-384px"}),
        ({"tile_um": "native"}, {"uni": "128um-256px", "virchow2": "112um-224px", "resnet18": "256um-224px"}),
        ({}, {"virchow": "112um-224px", "prism": "112um-224px", "uni": "256um-224px"}),
        ({"tile_um": 256}, {"virchow": "256um-224px", "prism": "256um-224px"}),
        ({}, {"conch_v1_5": "256um-512px", "titan": "256um-512px"}),
        ({}, {"ctranspath": "448um-224px", "virchow2": "448um-224px", "eagle": "448um-224px"}),
        ({}, {"virchow2": "256um-224px", "titan": ""}),
    ],
)
def test_each_encoder_gets_its_tile(options, expected):
    assert chosen(*expected, **options) == expected


def test_a_slide_encoder_without_a_tile_of_its_own_follows_its_inputs():
    assert set(chosen("conch_v1_5", "m=mean_pool:conch_v1_5").values()) == {"256um-512px"}
    assert set(chosen("virchow", "m=mean_pool:virchow", "prism").values()) == {"112um-224px"}
    assert set(chosen("uni", "musk", "m=mean_pool:uni+musk").values()) == {"256um-384px"}


def test_a_size_that_is_neither_a_number_nor_native_is_refused(store, cli, tmp_path):
    with pytest.raises(UsageError, match="a number from 1 to 100,000, or native"):
        store.ingest(tmp_path, cohort="c", models="mean_rgb", tile_um="makers")
    cli("ingest", tmp_path / "s", tmp_path, "--cohort", "c", "--model", "mean_rgb", "--tile-um", "makers", status=2)


def test_a_large_input_is_cut_sharp_and_concatenates_with_a_small_one(store, tmp_path):
    path = make_slide(tmp_path / "a.tif", mpp=0.5, tiles=(4, 3), margin=0.2)
    assert states(ingest(store, path, models=[SMALL, LARGE])) == {"a": "stored"}
    assert tilings(store) == [("large", "256um-448px"), ("small", "256um-224px")]
    bags = store.cohort("c").bags("small+large")
    assert bags.tiling == "large@256um-448px+small@256um-224px"
    bag = bags[0]
    assert 2 < len(bag.xy) <= 12
    for px, columns in ((224, slice(0, 6)), (448, slice(6, 12))):
        tiles = np.stack([reference_tile(path, x, y, 0.5, tile_px=px) for x, y in bag.xy])
        truth = detail(torch.tensor(tiles).permute(0, 3, 1, 2) / 255).numpy()
        np.testing.assert_allclose(bag.vectors[:, columns], truth, rtol=0.08)
    enlarged = tilebank.open(tmp_path / "enlarged", create=True)
    ingest(enlarged, path, models=[LARGE], tile_px=224)
    assert enlarged.cohort("c").bags("large")[0].vectors[:, 3:].mean() < 0.9 * bag.vectors[:, 9:].mean()


def test_a_large_input_takes_the_stored_tiles_of_its_twin_and_their_labels(store, tmp_path):
    path = make_slide(tmp_path / "a.tif", mpp=0.5)
    ingest(store, path, models=[SMALL])
    bag = store.cohort("c").bags("small")[0]
    ingest(store, path, models=[SMALL, LARGE])
    store.add(
        cohort="c", patient_id="a", slide_id="a", model="m", vectors=bag.vectors, xy=bag.xy, tile_labels={"n": range(6)}
    )
    assert ("m", "256um-224px") in tilings(store)
    assert store.cohort("c").tiles("large", ["n"]).frame["n"].to_list() == list(range(6))
    assert len({grid.grid for grid in store.bank.snapshot.find(Grid)}) == 1
    assert len(store.bank.snapshot.find(TileColumns, name="quality")) == 2
    assert "256um-224px" in store.preview(cohort="c", out=tmp_path / "p.html").read_text()


def test_a_run_on_twin_tilings_is_pinned_to_each_models_own(store, tmp_path):
    folder = make_slides(tmp_path / "in", "abcdefgh", tiles=(2, 1))
    ingest(store, folder, models=[SMALL, LARGE])
    store.add_labels(pl.DataFrame({"patient_id": list("abcdefgh"), "grade": list("01010101")}), cohort="c")
    options = {"cohort": "c", "label": "grade", "folds": 2}
    run = store.train(model="small+large", out=tmp_path / "run", epochs=1, **options)
    assert len(store.probe(models=["small", "large", "small+large"], out=tmp_path / "probe", **options)) >= 3
    assert len(store.heatmap(run.path, slide="a", out=tmp_path / "maps")) == 3
    assert len(store.export(tmp_path / "out", cohort="c", model="small+large", format="stamp")) == 8

    renamed, enlarged = (tilebank.open(tmp_path / name, create=True) for name in ("renamed", "enlarged"))
    other = make_slide(tmp_path / "z.tif", seed=20)
    ingest(renamed, other, models=[replace(SMALL, name="z"), replace(LARGE, name="w")])
    assert len(renamed.predict(run.path, cohort="c", model="z+w")) == 1
    ingest(enlarged, other, models=[SMALL, LARGE], tile_px=224)
    with pytest.raises(QueryError, match="256um-448px"):
        enlarged.predict(run.path, cohort="c")


def test_tiles_of_other_sizes_never_concatenate(store, tmp_path):
    ingest(store, make_slide(tmp_path / "a.tif", mpp=0.5), models=[SMALL, LARGE], tile_um="native")
    for tiling in (None, "large@128um-512px+small@112um-224px"):
        with pytest.raises(QueryError, match=r"different tilings|never mixed"):
            store.cohort("c").bags("small+large", tiling=tiling)


def test_a_store_with_enlarged_tiles_asks_which_way_to_go_on(store, tmp_path):
    folder = make_slides(tmp_path / "in", "ab")
    ingest(store, folder / "a.tif", models=[LARGE], tile_px=224)
    with pytest.raises(ConflictError, match=r"as it is stored, add --tile-px 224\. .* add --tile-px 448"):
        ingest(store, folder, models=[LARGE], cohort="another")
    assert states(ingest(store, folder, models=[LARGE], tile_px=224)) == {"a": "already stored", "b": "stored"}
    ingest(store, folder / "a.tif", models=[LARGE], tile_px=448)
    assert states(ingest(store, folder, models=[LARGE])) == {"a": "already stored", "b": "stored"}


@pytest.mark.parametrize("readers", [1, 2])
def test_native_stores_what_separate_runs_do(store, tmp_path, monkeypatch, readers):
    monkeypatch.setattr(extraction, "MAX_WAITING_BYTES", 2 << 20)
    monkeypatch.setattr("tilebank.ingest.tiles.prefetch.BAND", 16)
    folder = make_slides(tmp_path / "in", "ab", mpp=0.5, margin=0.15)
    rows = ingest(store, folder, models=[SMALL, LARGE, "mean_rgb"], tile_um="native", readers=readers)
    apart = tilebank.open(tmp_path / "apart", create=True)
    most = ingest(apart, folder, models=[SMALL], tile_um=112)
    ingest(apart, folder, models=[LARGE], tile_um=128, tile_px=512)
    ingest(apart, folder)
    assert contents(store) == contents(apart)
    assert rows == most
    again = ingest(store, folder, models=[SMALL, LARGE, "mean_rgb"], tile_um="native")
    assert set(states(again).values()) == {"already stored"}


def test_a_slide_that_suits_one_tiling_keeps_it_and_fails_for_the_other(store, tmp_path):
    rows = ingest(store, make_slide(tmp_path / "a.tif", mpp=1.0), models=[SMALL, LARGE], tile_um="native")
    assert (rows["a"]["state"], "too coarse" in rows["a"]["cause"]) == ("failed", True)
    assert tilings(store) == [("small", "112um-224px")]


@pytest.mark.parametrize("seed", range(3))
def test_tilings_cut_together_decode_each_block_once_and_equal_those_cut_alone(tmp_path, monkeypatch, seed):
    rng, decoded, decode = random.Random(seed), Counter(), Sampler._decode
    sizes = [(112, 224), (128, 256), (256, 512), (192, 384), (256, 224)]
    cuts = [Tiling(*size, overlap=rng.choice((0, 0.25))) for size in rng.sample(sizes, 3)]
    with open_slide(make_slide(tmp_path / "a.tif", seed=seed, mpp=0.5, tiles=(3, 4), margin=0.1)) as slide:
        plans = [(tiling, plan_tiles(slide, tiling)) for tiling in cuts]
        alone = [np.concatenate([batch.tiles for batch in cut_tiles(slide, *plan)]) for plan in plans]

        def counted(self, *block):
            decoded[self.level.size, self.reduction, block] += 1
            return decode(self, *block)

        monkeypatch.setattr(Sampler, "_decode", counted)
        batches = list(cut_together(slide, plans, 1 << 20))
    assert decoded.total() <= 1.05 * len(decoded)
    for number, tiles in enumerate(alone):
        np.testing.assert_array_equal(np.concatenate([b.tiles for n, b in batches if n == number]), tiles)


def test_the_dry_run_shows_each_tile_beside_its_makers(store, tmp_path, caplog):
    caplog.set_level("INFO")
    ingest(store, make_slide(tmp_path / "a.tif"), models=[LARGE, "mean_rgb"], tile_px=224, dry_run=True)
    lines = [" ".join(line.split()) for line in caplog.text.splitlines()]
    assert "large 256 µm in 224 px (1.14 mpp) 128 µm in 512 px (0.25 mpp) enlarged to 448 px" in lines
    assert "mean_rgb 256 µm in 224 px (1.14 mpp) none stated" in lines


def test_large_patches_reach_a_large_input_whole(store, tmp_path):
    write_patches(tmp_path / "set", ["a/1.png", "b/2.png"])
    stripes = np.zeros((448, 448, 3), np.uint8)
    stripes[:, ::2] = 255
    Image.fromarray(stripes).save(tmp_path / "set/a/1.png")
    store.ingest_patches(tmp_path / "set", cohort="c", models=[SMALL])
    store.ingest_patches(tmp_path / "set", cohort="c", models=[SMALL, LARGE])
    assert tilings(store) == [("large", "patches-448px"), ("small", "patches-224px")]
    vectors = store.cohort("c").tiles("small+large").vectors
    assert vectors.shape == (2, 12)
    assert (vectors[0, 3] < 0.1, vectors[0, 9]) == (True, 10)
