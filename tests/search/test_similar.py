import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_distances

import tilebank
from tests.ingest.slides import make_slide
from tests.query.makers import files_of, flip
from tilebank.errors import MissingDataError, QueryError
from tilebank.ingest.readers import open_slide
from tilebank.models import Encoder
from tilebank.models.tile.runner import Runner
from tilebank.store.published import neighbours, table
from tilebank.store.records import Grid, Vectors

XY = np.array([(x, y) for y in range(15) for x in range(20)]) * 100.0
SLIDES = {"s0": ("a", "1"), "s1": ("a", "1"), "s2": ("a", "2"), "s3": ("b", "1"), "s4": ("b", "3")}


def vectors(slide, seed=0):
    return np.random.default_rng([seed, int(slide[1:])]).standard_normal((len(XY), 128)).astype("f2")


def add(store, slide, values, cohort="a", patient=None, **options):
    ids = {"cohort": cohort, "patient_id": patient or slide, "slide_id": slide}
    store.add(**ids, **{"model": "m", "vectors": values, "xy": XY, "tile_um": 100} | options)


def fill(store):
    with store.batch():
        for slide, (cohort, patient) in SLIDES.items():
            add(store, slide, vectors(slide), cohort, patient)
    return store


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return fill(tilebank.open(tmp_path_factory.mktemp("small") / "bank", create=True))


@pytest.fixture(autouse=True)
def index_at_once(monkeypatch):
    monkeypatch.setattr(neighbours, "SEARCHES_BEFORE_INDEX", 0)


@pytest.fixture
def indexed(store, monkeypatch):
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    monkeypatch.setattr(neighbours, "TILES_PER_PARTITION", 300)
    monkeypatch.setattr(neighbours, "CANDIDATES", 1000)  # all of them, so that a miss is a fault
    fill(store).similar(model="m", slide="s0")
    assert neighbours.searcher(store.bank.snapshot, "m").unindexed_share == 0
    return store


@pytest.mark.parametrize("asked, unindexed", [(False, [1, 1, 0]), (True, [0, 0, 0])])
def test_an_index_is_built_when_asked_for_or_after_many_searches(store, monkeypatch, caplog, asked, unindexed):
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    monkeypatch.setattr(neighbours, "SEARCHES_BEFORE_INDEX", 2)
    fill(store)
    for share in unindexed:
        assert len(store.similar(model="m", slide="s0", index=asked)) == 10
        assert neighbours.searcher(store.bank.snapshot, "m").unindexed_share == share
    assert caplog.text.count("--index builds it") == (not asked)


@pytest.mark.parametrize("exact", [True, False])
def test_a_condition_on_tiles_searches_only_those_and_still_finds_k(indexed, exact):
    query = vectors("s0")[0]
    found = indexed.similar(model="m", vector=query, where="x >= 1500 and slide_id != 's4'", k=40, exact=exact)
    # The others point away from the query.
    check(found, query, {slide: np.where(XY[:, :1] >= 1500, vectors(slide), -query) for slide in list(SLIDES)[:4]})
    assert len(found) == 40
    assert len(indexed.similar(model="m", slide="s0", where="x = 0 and y = 0")) == 3


def check(found, query, slides):
    """`slides` maps those that may be found to their vectors."""
    distances = cosine_distances(np.float64(query)[None], np.concatenate(list(slides.values()), dtype="f8"))[0]
    best = np.argsort(distances)[: len(found)]
    assert found.select("slide_id", "x", "y").rows() == [
        (list(slides)[at // len(XY)], *XY[at % len(XY)]) for at in best
    ]
    np.testing.assert_allclose(found["distance"], distances[best], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "searched"),
    [
        ({}, ["s2", "s3", "s4"]),
        ({"same_patient": True}, list(SLIDES)),
        ({"cohort": "b"}, ["s3", "s4"]),
        ({"where": "patient_id != '3'"}, ["s2", "s3"]),
    ],
)
def test_the_nearest_tiles_are_scikit_learns(small, options, searched):
    found = small.similar(model="m", slide="s0", at=(399, 110), k=25, **options)
    assert len(found) == 25
    check(found, vectors("s0")[23], {slide: vectors(slide) for slide in searched})


def test_a_slide_stands_for_its_mean(small, cli):
    found = pl.read_csv(cli("similar", small.bank.location, "--model", "m", "--slide", "s4", "-k", 3).stdout_bytes)
    check(found, vectors("s4").astype("f8").mean(axis=0), {slide: vectors(slide) for slide in ["s0", "s1", "s2", "s3"]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"slide": "nope"}, "No slide 'nope'"),
        ({"slide": "s0", "at": (5000, 0)}, "The nearest is at 1900,0"),
        ({"slide": "s0", "where": "patient_id = '1'", "cohort": "a"}, "--same-patient"),
        ({"vector": np.zeros(128)}, "not all zero"),
        ({"image": np.zeros((8, 8, 3), "u1")}, "has no recipe"),
    ],
)
def test_a_query_that_cannot_be_answered_says_why(small, options, cause):
    with pytest.raises(QueryError, match=cause):
        small.similar(model="m", **options)


def test_a_search_keeps_to_one_tiling_and_passes_over_zero_vectors(store):
    with store.batch():
        add(store, "s0", vectors("s0"))
        add(store, "s1", vectors("s1") * (np.arange(len(XY)) < 3)[:, None])
        add(store, "s2", vectors("s0"), tile_um=50)
    found = store.similar(model="m", slide="s0", at=(0, 0))
    assert found["slide_id"].to_list() == ["s1"] * 3
    with pytest.raises(QueryError, match="--tiling"):
        store.similar(model="m", vector=np.ones(128))


def test_the_index_stays_right_through_later_changes(indexed, monkeypatch):
    query, now = vectors("s0")[0], {slide: vectors(slide) for slide in ["s2", "s3", "s4"]}
    check(indexed.similar(model="m", slide="s0", at=(0, 0)), query, now)
    indexed.tag("before")
    before = dict(now)
    now |= {"s2": vectors("s2", seed=1), "s5": vectors("s5")}
    now["s5"][7] = query
    add(indexed, "s5", now["s5"])
    add(indexed, "s2", now["s2"], patient="2", replace=True)
    indexed.remove(cohort="b", slides=["s3"])
    del now["s3"]
    monkeypatch.setattr(neighbours, "UNINDEXED_SHARE", 1)
    check(indexed.similar(model="m", slide="s0", at=(0, 0)), query, now)
    indexed.publish()
    check(indexed.similar(model="m", slide="s0", at=(0, 0)), query, now)
    assert neighbours.searcher(indexed.bank.snapshot, "m").unindexed_share == pytest.approx(2 / 5)
    monkeypatch.setattr(neighbours, "UNINDEXED_SHARE", 0.1)
    check(indexed.similar(model="m", slide="s0", at=(0, 0)), query, now)
    assert neighbours.searcher(indexed.bank.snapshot, "m").unindexed_share == 0
    check(tilebank.open(f"{indexed.bank.location}@before").similar(model="m", slide="s0", at=(0, 0)), query, before)


def test_an_index_that_the_store_outgrew_is_fitted_again(indexed):
    with indexed.batch():
        add(indexed, "s11", vectors("s11"), model="other")
        for number in range(5, 11):
            add(indexed, f"s{number}", vectors(f"s{number}"))
    assert indexed.similar(model="m", vector=vectors("s9")[0], k=1).select("slide_id", "x").row(0) == ("s9", 0)
    assert [index.name for index in table.open_published(indexed.bank.folder).describe_indices()] == ["m_3300"]


def test_a_users_own_index_is_neither_used_nor_replaced(store, monkeypatch, caplog):
    fill(store).publish().create_index("m", "IVF_FLAT", name="mine", metric="l2", num_partitions=2)
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    found = store.similar(model="m", slide="s0", at=(0, 0))
    check(found, vectors("s0")[0], {slide: vectors(slide) for slide in ["s2", "s3", "s4"]})
    assert [index.name for index in table.open_published(store.bank.folder).describe_indices()] == ["mine"]
    assert neighbours.searcher(store.bank.snapshot, "m").unindexed_share == 1 and "your own, mine" in caplog.text


def test_a_small_selection_is_exact_though_there_is_an_index(indexed, monkeypatch):
    monkeypatch.setattr(neighbours, "INDEX_FROM", 1000)
    monkeypatch.setattr(neighbours.Searcher, "_candidates", lambda *_: pytest.fail("the index was used"))
    check(
        indexed.similar(model="m", slide="s0", at=(0, 0), cohort="b"),
        vectors("s0")[0],
        {s: vectors(s) for s in ["s3", "s4"]},
    )


def test_a_large_store_that_is_read_only_or_a_tag_is_searched_without_a_write(store, monkeypatch):
    fill(store).tag("paper")
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write anywhere
    for location in (store.bank.location, f"{store.bank.location}@paper"):
        found = tilebank.open(location).similar(model="m", slide="s0", at=(0, 0))
        check(found, vectors("s0")[0], {slide: vectors(slide) for slide in ["s2", "s3", "s4"]})
    assert table.open_published(store.bank.folder) is None


def test_search_outlives_forget_a_move_and_a_lost_index(indexed, tmp_path):
    query = vectors("s0")[0]
    indexed.forget(cohort="b", patient="3")
    left = {slide: vectors(slide) for slide in ["s2", "s3"]}
    check(indexed.similar(model="m", slide="s0", at=(0, 0)), query, left)
    moved = shutil.move(indexed.bank.location, tmp_path / "moved")
    check(tilebank.open(moved).similar(model="m", slide="s0", at=(0, 0)), query, left)
    shutil.rmtree(moved / "tiles.lance/_indices")
    check(tilebank.open(moved).similar(model="m", slide="s0", at=(0, 0)), query, left)


@pytest.mark.parametrize(("exact", "kind"), [(True, Vectors), (False, Vectors), (False, Grid)])
def test_a_search_names_a_damaged_slide(indexed, exact, kind):
    flip(*files_of(indexed, lambda record: record.slide_id == "s3", [kind]))
    with pytest.raises(MissingDataError, match="b/s3 is damaged"):
        indexed.similar(model="m", vector=vectors("s3")[0], exact=exact)


def test_a_damaged_index_or_table_changes_no_result(indexed):
    query, slides = vectors("s0")[0], {slide: vectors(slide) for slide in SLIDES}
    published = Path(indexed.bank.location, "tiles.lance")
    [index] = published.glob("_indices/*/auxiliary.idx")
    content = index.read_bytes()
    index.write_bytes(bytes(len(content) // 2) + content[len(content) // 2 :])
    for _ in range(2):  # exactly, and then through a new index
        check(indexed.similar(model="m", vector=query), query, slides)
    assert neighbours.searcher(indexed.bank.snapshot, "m").unindexed_share == 0
    flip(min(published.glob("_versions/*.manifest")), -13)  # where the manifest starts, over which Lance panics
    check(tilebank.open(indexed.bank.location).similar(model="m", vector=query), query, slides)


def test_the_index_finds_the_neighbours_of_real_tiles(store, data, monkeypatch):
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    monkeypatch.setattr(neighbours, "TILES_PER_PARTITION", 128)
    slide = store.import_features(data / "features/stamp1", cohort="c", model="m", tile_um=448)["slide_id"][0]
    first, second = (bag for bag in store.cohort().bags("m"))
    # Many of these tiles are identical, so a hit is any tile as near as the true tenth.
    tenth = np.sort(cosine_distances(np.float64(first.vectors[::70]), np.float64(second.vectors)))[:, 9:10]
    found = [store.similar(model="m", slide=slide, at=at)["distance"] for at in first.xy[::70]]
    assert neighbours.searcher(store.bank.snapshot, "m").unindexed_share == 0
    assert (np.array(found) <= tenth + 1e-6).mean() >= 0.95


def test_an_image_finds_its_own_tile_and_the_sheet_shows_it(store, tmp_path, cli, caplog):
    paths = [
        make_slide(tmp_path / f"s{seed}.tif", seed=seed, nuclei=500 + 4000 * seed) or tmp_path / f"s{seed}.tif"
        for seed in range(2)
    ]
    store.ingest(paths, cohort="c", models=["mean_rgb"])
    x, y = store.sql("select x, y from tiles where slide_id = 's1' order by y, x").row(4)
    with open_slide(paths[1]) as slide:
        Image.fromarray(tile := slide.tile(x, y)).save(tmp_path / "query.png")
    paths[0].unlink()
    found = store.similar(model="mean_rgb", image=tmp_path / "query.png", k=8, sheet=tmp_path / "sheet.png")
    assert found.row(0)[2:5] == ("s1", x, y) and found["distance"][0] < 1e-6
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert np.array_equal(sheet[8:232, 8:232], tile) and np.array_equal(sheet[8:232, 240:464], tile)
    assert "cannot be reached: s0" in caplog.text


def test_an_image_is_encoded_for_a_mean_token_model(store):
    import torch

    class Rows(torch.nn.Module):
        def forward(self, tiles):
            return tiles.mean(3).mT

    encoder = Encoder(name="rows", build=Rows, prefix_tokens=1, mean=(0, 0, 0), std=(1, 1, 1), input_px=None)
    runner, tile = Runner([encoder], mean_token=True), np.random.default_rng(0).integers(0, 99, (224, 224, 3), "u1")
    tile[0] = (255, 0, 0)  # the class token
    mean = runner.encode([tile[None]])["rows_mean"].vectors
    recipe = runner.outputs["rows_mean"].recipe
    store.add(cohort="c", patient_id="p", slide_id="s", model="rows_mean", vectors=mean, recipe=recipe)
    assert store.similar(model="rows_mean", image=tile, encoder=encoder)["distance"][0] < 1e-6


def test_rows_without_a_place_give_the_nearest_slides(store):
    bags = np.random.default_rng(0).normal(size=(6, 20, 4)).astype(np.float32)
    with store.batch():
        for n, bag in enumerate(bags):
            store.add(cohort="c", patient_id=f"p{n}", slide_id=f"s{n}", model="m", vectors=bag)
    distances = cosine_distances(bags.mean(axis=1))[0]
    order = np.argsort(distances)[1:5]
    found = store.similar(model="m", slide="s0", k=4)
    assert found["slide_id"].to_list() == [f"s{n}" for n in order]
    assert found["distance"].to_list() == pytest.approx(distances[order], abs=1e-5)
