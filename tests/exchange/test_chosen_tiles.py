"""Under a condition on tiles, a share or an export holds the chosen tiles and no byte of the others."""

import shutil

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.query.regions import store_again, with_regions
from tilebank.errors import ConflictError, QueryError
from tilebank.store import tilings
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

TUMOR = "region = 'tumor'"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("regions") / "s.bank"
    return path, with_regions(path, {"home": 4})[1]


@pytest.fixture
def home(made, tmp_path):
    return tilebank.open(shutil.copytree(made[0], tmp_path / "home.bank"))


def require_only(folder, truth, chosen):
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert [vector.tobytes() in content for vector in truth["m"].to_numpy()] == chosen.fill_null(False).to_list()
    assert b"region =" not in content


def require_same_tiles(store, rows, labels=(), **options):
    tiles = store.cohort().having("m", **options).tiles("m", labels, **options)
    assert np.array_equal(tiles.vectors, rows["m"].to_numpy())
    assert tiles.frame["slide_id", "x", "y", *labels].equals(rows["slide_id", "x", "y", *labels])


@pytest.mark.parametrize("as_cohort", [False, True])
def test_a_share_and_its_updates_hold_only_the_chosen_tiles(made, home, tmp_path, as_cohort):
    truth, target = made[1], tmp_path / "share"
    selection = {"cohort": home.cohort().where(TUMOR)} if as_cohort else {"where": TUMOR}
    shared = home.share(target, labels=["ink"], **selection)
    assert shared.contents["tiles"].to_list() == [16]
    require_only(target, truth, truth["region"] == "tumor")
    require_same_tiles(tilebank.open(target), truth.filter(region="tumor"), ["ink"])
    assert home.share(target).moved.slides == 0

    truth = truth.with_columns(region=pl.when(slide_id="00a", x=0).then(pl.lit("tumor")).otherwise("region"))
    truth = truth.with_columns(region=pl.when(slide_id="00a", y=512).then(pl.lit("fat")).otherwise("region"))
    store_again(home, truth.filter(slide_id="00a"))
    assert home.share(target).moved.slides == 1
    require_only(target, truth, truth["region"] == "tumor")
    require_same_tiles(tilebank.open(target), truth.filter(region="tumor"), ["ink"])


def test_more_tiles_need_confirming_and_fewer_do_not(made, home, tmp_path):
    truth, target = made[1], tmp_path / "share"
    home.share(target, where="x < 600")
    home.share(target, where="x < 300")
    for where, more in ("true", 36), ("x > 0", 36), ("x < 600", 18):
        with pytest.raises(ConflictError, match=f"{more} more tiles"):
            home.share(target, where=where)
    require_only(target, truth, truth["x"] < 300)
    home.share(target, where="true", confirm=lambda added: True)
    require_same_tiles(tilebank.open(target), truth)
    assert home.share(target).moved.slides == 0


def test_an_update_that_cannot_tell_the_tiles_sends_none(made, home, tmp_path):
    truth, target = made[1], tmp_path / "share"
    restored = tilebank.open(shutil.copytree(made[0], tmp_path / "restored.bank"))
    home.share(target, where=TUMOR)
    home.remove(label="region")
    for store in home, restored:
        with pytest.raises(QueryError, match="holds chosen tiles"):
            store.share(target, confirm=lambda added: True)
    assert restored.share(target, where=TUMOR).moved.slides == 0
    require_only(target, truth, truth["region"] == "tumor")


def test_a_pulled_part_stays_apart_from_the_whole_grid(made, home, store, tmp_path):
    tilings = [
        home.share(tmp_path / name, where=where).contents["tiling"][0] for name, where in [("a", None), ("b", TUMOR)]
    ]
    for name in "ab":
        store.pull(tmp_path / name)
    require_same_tiles(store, made[1], tiling=tilings[0])
    require_same_tiles(store, made[1].filter(region="tumor"), tiling=tilings[1])


def test_twins_still_concatenate_and_a_slides_own_vector_stays_home(store, tmp_path):
    slide, xy = Slide("c", "s", "p"), np.array([[0, 0], [9, 0]])
    for model, pixels in ("a", 224), ("b", 448):
        tiling = TilingRule(f"{pixels}px", {"tile_px": pixels, "background": 0.5})
        write(store.bank, Entry(slide, tiling, [Embedding(model, np.eye(2) * pixels)], xy))
    write(store.bank, Entry(slide, tiling, [Embedding("whole", np.ones((1, 2)))], layout="slide"))
    store.add(cohort="c", patient_id="p", slide_id="s", model="unplaced", vectors=np.eye(2))
    shared = store.share(tmp_path / "share", where="coalesce(x, 1) > 0")
    assert sorted(shared.contents["model"]) == ["a", "b", "unplaced"]
    assert tilebank.open(tmp_path / "share").cohort().tiles("a+b").vectors.tolist() == [[0, 224, 0, 448]]
    assert store.share(tmp_path / "share").moved.slides == 0


@pytest.mark.parametrize(("models", "where"), [("few", None), ("few+m", "x > 0")])
def test_chosen_tiles_keep_their_parents_columns_and_still_pair_with_it(made, home, tmp_path, models, where):
    rows = made[1].filter(slide_id="00a", region="tumor")
    chosen = tilings.chosen_from(home.bank.snapshot.find(TilingRule)[0], "few", where=TUMOR)
    few = Embedding("few", rows["m"].to_numpy())
    write(home.bank, Entry(Slide("home", "00a", "00"), chosen, [few], rows["x", "y"].to_numpy(), 256))
    home.derive("place", "row_number() over (partition by slide_id order by y, x)", cohort="home")
    home.share(tmp_path / "share", model=models.split("+"), labels=["ink", "place"], where=where)
    tiles = tilebank.open(tmp_path / "share").cohort().having(models).tiles(models, ["ink", "place"])
    rows = rows.filter(pl.sql_expr(where or "true"))
    assert np.array_equal(tiles.vectors, np.tile(rows["m"].to_numpy(), len(models.split("+"))))
    assert tiles.frame["ink", "place"].rows() == rows.select("ink", pl.col("y") / 64 + pl.col("x") / 256 + 1).rows()
    assert home.share(tmp_path / "share").moved.slides == 0
    home.remove(model="m")  # and the parent's grid with it
    assert home.sql("select ink from tiles")["ink"].equals(made[1].filter(slide_id="00a", region="tumor")["ink"])


@pytest.mark.parametrize("format", ["stamp", "parquet"])
def test_an_export_holds_only_the_chosen_tiles_and_comes_back_as_a_part(made, home, store, tmp_path, format):
    truth = made[1]
    home.export(tmp_path / "out", model="m", format=format, where=f"{TUMOR} and age < 55")
    chosen = (truth["region"] == "tumor") & (truth["age"] < 55)
    require_only(tmp_path / "out", truth, chosen)
    store.import_features(tmp_path / "out", cohort="home", model="m")
    assert "-part-" in store.cohort().bags("m").tiling
    require_same_tiles(store, truth.filter(chosen))
