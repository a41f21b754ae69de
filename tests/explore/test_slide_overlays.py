"""What lies over a slide, against the tiles' and outlines' own geometry, and look-alikes against NumPy."""

import json
import shlex

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests.explore.marked import TILE_UM, add_slide, grid
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.evaluate.heatmaps.scales import Categories, number_scale
from tilebank.explore.slide import same_as
from tilebank.explore.slide.look_alikes import SHOWN, look_alikes, query_of, tiles_by_model
from tilebank.explore.slide.overlays import Choice, Overlays, choices
from tilebank.explore.slide.painting import paint_tiles
from tilebank.explore.slide.pyramid import EDGE_PX
from tilebank.store.published import neighbours


@given(
    st.integers(0, 10**6), st.sampled_from([3, 40, 900]), st.sampled_from([8, 50, 300]), st.booleans(), st.booleans()
)
def test_a_pixel_has_the_mean_or_the_last_category_of_the_tiles_over_its_centre(seed, tiles, edge, on_grid, numbers):
    random = np.random.default_rng(seed)
    xy = random.uniform(-400, 1300, (tiles, 2))
    xy = xy // (edge / 2) * (edge / 2) + 0.3 if on_grid else xy
    values = np.where(random.random(tiles) < 0.1, np.nan, random.integers(0, 5, tiles))
    scale = number_scale(0, 4.01, "") if numbers else Categories(list("abcde"), "")
    painted = paint_tiles(Panel("", xy, edge, values, scale), (-100, 200, -100 + 2 * EDGE_PX, 200 + 2 * EDGE_PX))
    for column, row in [
        (0, 0),
        (511, 511),
        *random.integers(0, EDGE_PX, (100, 2)),
        *((0, n) for n in range(0, 512, 9)),
    ]:
        centre = -100 + 2 * column + 1, 200 + 2 * row + 1
        over = values[((xy <= centre) & (centre < xy + edge)).all(1) & ~np.isnan(values)]
        expected = [*scale.rgb(np.array([over.mean() if numbers else over[-1]]))[0], 255] if len(over) else [0] * 4
        assert painted[row, column].tolist() == expected


def test_columns_and_outlines_give_their_values_and_lie_where_they_were_drawn(store, tmp_path):
    xy = grid(TILE_UM)
    columns = {"serial": np.arange(len(xy)) + 10**6, "side": np.where(xy[:, 0] < 1000, "<left>", "right")}
    slide = add_slide(store, "s", None, xy, tile_labels=columns, mpp=0.5)
    area, point = shapely.Polygon([(200, 300), (900, 250), (3000, 2900), (400, 800)]), shapely.Point(160, 960)
    features = [
        {"type": "Feature", "properties": {"classification": {"name": name}}, "geometry": shape.__geo_interface__}
        for name, shape in (("tumour", area), ("mitosis", point))
    ]
    (tmp_path / "s.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    store.annotate([tmp_path / "s.geojson"], cohort="a")
    snapshot = store.bank.snapshot
    layers = {each.key: Overlays(snapshot).layers(slide, each)[0] for each in choices(snapshot, slide, [])}
    assert [layers["column:serial"].value_at(*at) for at in ((250, 199), (-1, 0))] == ["1000022", None]
    assert layers["column:side"].value_at(999, 0) == "<left>"
    outlines = layers["outlines:region"]
    assert [outlines.value_at(*at) for at in ((300, 250), (50, 50))] == ["tumour", None]
    for left, top, mpp in ((0, 0, 1), (60, 100, 0.25), (0, 0, 40)):
        painted = outlines.paint((left, top, left + EDGE_PX * mpp, top + EDGE_PX * mpp))
        centres = shapely.points((np.argwhere(np.ones((EDGE_PX, EDGE_PX)))[::7, ::-1] + 0.5) * mpp + (left, top))
        away = shapely.distance(shapely.union(area.boundary, point), shapely.transform(centres, lambda xy: 2 * xy))
        away, drawn = away / (2 * mpp), painted[..., 3].ravel()[::7] > 0
        assert drawn[away < 0.6].all() and drawn.any() and not drawn[away > 6.5].any()


@pytest.fixture
def searched(store):
    vectors = np.random.default_rng(0).normal(size=(3, 300, 128))
    patients = {"it's": "p", "twin": "p", "other": "q"}
    for own, (slide_id, patient) in zip(vectors, patients.items(), strict=True):
        slide = add_slide(store, slide_id, None, grid(TILE_UM), own, patient_id=patient)
    slide = store.bank.snapshot.get(type(slide), "a", "it's")
    [tiles] = tiles_by_model(store.bank.snapshot, slide)
    nearest = np.argsort(-vectors[2] @ vectors[0, 22] / np.linalg.norm(vectors[2], axis=1))[:SHOWN]
    return slide, query_of(slide, tiles, tiles.at(250, 199)), grid(TILE_UM)[nearest]


def test_a_read_only_search_writes_nothing_and_says_how_to_get_an_index(store, searched, tmp_path, monkeypatch):
    _, query, nearest = searched
    monkeypatch.setattr(neighbours, "INDEX_FROM", 100)
    before, snapshot = sorted(tmp_path.rglob("*")), store.bank.snapshot
    found, [said] = look_alikes(store.bank, snapshot, query, edit=False)
    np.testing.assert_array_equal(found["x", "y"], nearest)
    assert set(found["slide_id"]) == {"other"} and "lack an index" in said and sorted(tmp_path.rglob("*")) == before
    type(store)(store.bank.location).similar(model="m", slide="other", same_patient=True, index=True)
    assert look_alikes(store.bank, snapshot, query, edit=False)[1] == []
    past = type(store)(f"{store.bank.location}@{store.version}").bank
    assert "past version uses no index" in look_alikes(past, past.snapshot, query, edit=False)[1][0]


def test_the_code_that_the_page_shows_gives_the_same(store, searched, cli, tmp_path, monkeypatch):
    slide, query, nearest = searched
    monkeypatch.chdir(tmp_path)
    store.add_tile_labels(store.sql("select slide_id, x, y, x as far from tiles"), cohort="a")
    words, python = same_as.search(store.bank.location, query)
    np.testing.assert_array_equal(eval(python)["x", "y"], nearest)
    assert cli(*shlex.split(shlex.join(words))).stdout == eval(python).write_csv()
    words, python = same_as.labels(store.bank.location, slide)
    assert eval(python)["slide_id"].to_list() == ["it's"] and "it's" in cli(*words).stdout
    words, python = same_as.heatmap(store.bank.location, slide, Choice("column", "far"))
    assert all(name in cli(*words).stdout for name in eval(python)["file"][:1])
