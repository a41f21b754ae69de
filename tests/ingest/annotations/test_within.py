"""`ingest --within`: only the tiles within outlines are encoded."""

from functools import partial

import numpy as np
import pytest
from shapely import box

from tests.ingest.annotations.drawn import lattice, shares, write_geojson
from tests.ingest.service.tools import ingest, states
from tests.ingest.slides import save
from tilebank.errors import InputError
from tilebank.ingest.annotations.within import Within
from tilebank.ingest.readers import find_slides
from tilebank.ingest.service.inbox import Inbox
from tilebank.ingest.tables.slide_table import SlideTable

TILES = {"tile_um": 100, "tile_px": 50, "background": "none"}
ALL = "100um-50px-all"


def places(store, tiling):
    return store.sql("select x, y from tiles where tiling = $1 and slide_id = 'a' order by y, x", [tiling]).to_numpy()


def test_new_slides_are_cut_by_files_and_stored_ones_by_their_kept_outlines(store, tmp_path):
    slides, drawn = tmp_path / "slides", tmp_path / "drawn"
    for seed, name in enumerate("abc"):
        save(slides / f"{name}.tif", np.random.default_rng(seed).integers(0, 255, (200, 300, 3), np.uint8), 2.0)
    tumor, fat = box(0, 0, 120, 100), box(120, 0, 140, 100)
    write_geojson(drawn / "a.geojson", Tumor=tumor, fat=fat)
    write_geojson(drawn / "c.geojson", Tumor=box(0, 0, 3000, 3000))
    with pytest.raises(InputError, match=r"no class tumour\. They have: fat, tumor"):
        store.ingest(slides, cohort="c", models="mean_rgb", within=drawn, within_classes="tumour")
    rows = ingest(store, slides, within=drawn, **TILES)
    assert states(rows) == {"a": "stored", "b": "no tile chosen", "c": "failed"} and "outside" in rows["c"]["cause"]
    assert places(store, f"{ALL}-in-region").tolist() == lattice()[shares(tumor | fat, mpp=2) >= 0.5].tolist()
    assert store.sql("select region from tiles order by y, x")["region"].to_list() == ["Tumor", "Tumor", None] * 2

    slide = slides / "a.tif"
    ingest(store, slide, within="region", within_classes="TUMOR", **TILES)
    assert places(store, f"{ALL}-in-region-tumor").tolist() == [[0, 0], [100, 0], [0, 100], [100, 100]]
    version = store.version
    assert (
        states(ingest(store, slide, within="region", **TILES)) == {"a": "already stored"} and store.version == version
    )

    write_geojson(drawn / "a.geojson", Tumor=box(250, 150, 300, 200))
    assert "other outlines" in ingest(store, slide, within=drawn, **TILES)["a"]["cause"]
    ingest(store, slide, within=drawn, replace=True, **TILES)
    assert places(store, f"{ALL}-in-region").tolist() == [[500, 300]]
    assert "have changed" in ingest(store, slide, within="region", within_classes="tumor", **TILES)["a"]["cause"]
    ingest(store, slide, **TILES)
    query = "select count(distinct mean_rgb), count(*) from tiles where region = 'Tumor'"
    assert store.sql(query).row(0) == (1, 2)


def test_a_watcher_takes_a_slide_up_again_when_its_outlines_arrive(store, tmp_path):
    slides, drawn = tmp_path / "slides", tmp_path / "drawn"
    save(slides / "a.tif", np.zeros((200, 300, 3), np.uint8), 2.0)
    write_geojson(drawn / "other.geojson", tumor=box(0, 0, 120, 100))
    outlines = partial(Within("region", (), drawn).stamps, store.bank, "c")
    inbox = Inbox(lambda: find_slides([slides]), None, SlideTable(), 0, outlines)
    assert [len(inbox.look()) for _ in range(3)] == [0, 1, 0]
    write_geojson(drawn / "a.geojson", tumor=box(0, 0, 120, 100))
    assert [len(inbox.look()) for _ in range(3)] == [0, 1, 0]
