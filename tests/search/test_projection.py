import numpy as np
import polars as pl
import pytest
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier

from tests.query.makers import add, lattice
from tilebank.errors import QueryError
from tilebank.search import layout
from tilebank.search.options import ProjectOptions
from tilebank.search.projection import Points

CENTRES = np.random.default_rng(0).normal(size=(12, 70))
TRUTH = np.arange(30) % 12  # more kinds than two principal components can tell apart


@pytest.fixture
def store(store):
    with store.batch():
        for number in range(10):
            vectors = CENTRES[TRUTH] + 0.6 * np.random.default_rng(number).normal(size=(30, 70)) + number % 2 * 0.4
            options = {"cohort": "ab"[number % 2], "tile_labels": {"truth": TRUTH}}
            add(store, f"p{number}", None, "m", lattice(30), vectors=vectors.astype("f2"), **options)
            add(store, f"p{number}", None, "flat", lattice(30), vectors=np.ones((30, 1), "f4"), **options)
    return store


def agreement(frame, label):
    """How often a point's nearest other point has its label."""
    places, values = frame["map_x", "map_y"].to_numpy(), frame[label].to_numpy()
    return (values[KNeighborsClassifier(1).fit(places, values).kneighbors()[1][:, 0]] == values).mean()


@pytest.mark.parametrize("change", [("FEW", layout.FEW), ("FEW", 10), ("find_spec", lambda name: None)])
def test_alike_tiles_lie_together_on_every_path(store, monkeypatch, change):
    monkeypatch.setattr(layout, *change)
    monkeypatch.setattr(layout, "SCHEDULE", ((30, 12), (30, 1)))
    frame = store.project(model="m", labels="truth")
    assert agreement(frame, "truth") > 0.97
    assert trustworthiness(store.cohort().tiles("m").vectors, frame["map_x", "map_y"].to_numpy()) > 0.95


def test_the_sample_follows_from_the_seed_and_not_from_the_model(store):
    options = {"size": 50, "where": "truth < 6", "labels": ["truth"]}
    frame = store.project(model="m", **options)
    assert frame.equals(store.project(model="m", **options))
    tiles = frame.drop("map_x", "map_y")
    assert (
        len(tiles.join(store.sql("select * from tiles where truth < 6"), on=tiles.columns).unique(tiles.columns)) == 50
    )
    assert tiles.equals(store.project(model="flat", **options).select(tiles.columns))
    assert not tiles.equals(store.project(model="flat", seed=1, **options).select(tiles.columns))


def test_slides_show_a_shift_between_cohorts(store):
    assert agreement(store.project(model="m", per="slide"), "cohort") == 1
    with pytest.raises(QueryError, match="column of tiles"):
        store.project(model="m", per="slide", labels="truth")


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("model", ["m", "flat"])
def test_a_few_or_equal_points_have_finite_places(store, size, model):
    places = store.project(model=model, size=size)["map_x", "map_y"].to_numpy()
    assert places.shape == (size, 2) and np.abs(places).max() <= 1


def test_the_fingerprint_outlasts_new_labels_but_not_a_forgotten_patient(store):
    def fingerprint():
        return Points.of(store.bank.snapshot, ProjectOptions(model="m")).fingerprint

    first = fingerprint()
    store.add_labels(pl.DataFrame({"patient_id": ["p0"], "age": [60]}), cohort="a")
    assert fingerprint() == first
    store.forget(cohort="a", patient="p0")
    assert fingerprint() != first


def test_a_few_slides_keep_their_distances(store):
    corners = np.array([[0, 0], [3, 0], [0, 4], [3, 4]], np.float32) @ np.eye(2, 8, dtype=np.float32) + 1
    for number, vector in enumerate(corners):
        store.add(cohort="c", patient_id=f"p{number}", slide_id=f"s{number}", model="few", vectors=vector[None])
    found = store.project(model="few", per="slide", cohort="c").sort("slide_id")
    distances = np.linalg.norm((places := found["map_x", "map_y"].to_numpy()) - places[0], axis=1)
    np.testing.assert_allclose(distances / distances[3], [0, 0.6, 0.8, 1], atol=1e-4)
