"""`heatmap` of tile columns, and the sheet of `cluster`, on a slide whose halves have two colours."""

import json

import numpy as np
import polars as pl
import pytest
import tifffile
from PIL import Image

import tilebank
from tilebank.errors import QueryError
from tilebank.search import sheet

RED, BLUE = (200, 60, 90), (70, 60, 190)


@pytest.fixture(scope="module")
def clustered(tmp_path_factory):
    """Slide a is red in its left three columns of tiles and blue in the fourth. Slide b is all blue."""
    folder = tmp_path_factory.mktemp("columns")
    for name, red_px in ("a", 192), ("b", 0):
        pixels = np.where(np.arange(256)[:, None] < red_px, RED, BLUE) + np.zeros((128, 1, 1), int)
        pixels += np.random.default_rng(0).integers(-40, 40, (128, 256, 1))
        tifffile.imwrite(folder / f"{name}.tif", pixels.astype(np.uint8), tile=(64, 64))
    store = tilebank.open(folder / "study.bank", create=True)
    options = {"mpp": 2, "tile_um": 128, "tile_px": 64, "background": "none", "readers": 1}
    store.ingest([folder / "a.tif", folder / "b.tif"], cohort="c", models="mean_rgb", **options)
    store.cluster(model="mean_rgb", column="kind", k=2, sheet=folder / "kind.png")
    return store, folder / "kind.png"


def features(path):
    return json.loads(path.read_text())["features"]


def test_the_sheet_has_a_row_of_each_clusters_own_tiles(clustered):
    picture = np.array(Image.open(clustered[1]))
    for row, colour in enumerate([BLUE, RED]):
        for place in range(sheet.COLUMNS):
            top, left = 8 + row * (sheet.EDGE_PX + sheet.CAPTION_PX), 8 + place * (sheet.EDGE_PX + sheet.GAP_PX)
            np.testing.assert_allclose(picture[top : top + 200, left : left + 200].mean((0, 1)), colour, atol=5)


def test_a_category_has_its_place_and_one_colour_on_every_slide(clustered, cli, tmp_path):
    for slide in "ab":
        cli("heatmap", clustered[0].bank.location, "--slide", slide, "--column", "Kind", "--out", tmp_path)
    a, b = (features(tmp_path / f"{slide}.kind.geojson") for slide in "ab")
    classes = {tuple(each["geometry"]["coordinates"][0][0]): each["properties"]["classification"] for each in a}
    expected = {(x, y): f"kind {int(x < 192)}" for x in range(0, 256, 64) for y in (0, 64)}
    assert {corner: each["name"] for corner, each in classes.items()} == expected
    assert b[0]["properties"]["classification"] == classes[192, 0] != classes[0, 0]
    assert pl.read_csv(tmp_path / "a.kind.csv").rows()[3] == (384, 0, 0)
    assert Image.open(tmp_path / "a.png").width > 1000


def test_numbers_are_measurements_and_tiles_without_a_value_are_left_out(store, tmp_path):
    place = {"cohort": "c", "patient_id": "p", "model": "m", "vectors": np.ones((3, 2)), "tile_um": 10}
    labels = {"score": [2.5, None, np.nan], "region": [None, "a:b", "<c>"]}
    store.add(**place, slide_id="s", xy=[[0, 0], [10, 0], [20, 0]], tile_labels=labels)
    store.add(**place, slide_id="bare", xy=[[0, 0], [10, 0], [20, 0]])
    assert len(store.heatmap(slide="s", column=["score", "region"], out=tmp_path)) == 5
    assert [each["properties"]["measurements"] for each in features(tmp_path / "s.score.geojson")] == [{"score": 2.5}]
    regions = features(tmp_path / "s.region.geojson")
    assert [each["properties"]["classification"]["name"] for each in regions] == ["a:b", "<c>"]
    with pytest.raises(QueryError, match="no value on slide bare"):
        store.heatmap(slide="bare", column="score", out=tmp_path)
