import numpy as np
import polars as pl
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import tilebank
from tilebank.errors import ConflictError, InputError, QueryError
from tilebank.search import kmeans, samples
from tilebank.store.write.tile_columns import read_blob

TYPES = np.random.default_rng(0).normal(size=(4, 80))
XY = [[256.0 * n, 0] for n in range(60)]
SHARES = np.repeat(np.arange(4), [25, 18, 11, 6])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add(store, numbers, cohort="a", tile_um=256, spread=0.3):
    with store.batch():
        for number in numbers:
            vectors = 20 + TYPES[SHARES] + spread * np.random.default_rng(number).normal(size=(60, 80))
            ids = {"cohort": cohort, "patient_id": f"p{number}", "slide_id": f"s{number}", "model": "m"}
            store.add(**ids, vectors=vectors.astype("f2"), xy=XY, tile_um=tile_um, tile_labels={"truth": SHARES})
    return store


def kinds(store):
    return store.sql("select patient_id, truth, kind from tiles order by cohort, slide_id, x")


def test_it_finds_the_types_commonest_first_and_later_slides_join_them(store, cli):
    result = cli("cluster", add(store, range(3)).bank.location, "--model", "m", "--column", "Kind", "-k", 4)
    assert pl.read_csv(result.stdout.encode())["kind", "tiles", "patients"].rows()[0] == (0, 75, 3)
    assert "no sheet of typical tiles, as no slide's file is at hand" in result.stderr
    centres, version = read_blob(store.refresh().bank.snapshot, "a", "kind", "centres"), store.version
    assert store.cluster(model="m", column="kind")["tiles"].to_list() == [75, 54, 33, 18] and store.version == version

    add(add(store, [3]), [4], "b")
    result = cli("cluster", store.bank.location, "--model", "m", "--column", "kind", "-k", 4)
    assert "Assigned 120 tiles of 2 slides" in result.stderr
    found = kinds(store.refresh())
    assert found["kind"].dtype == pl.Int64 and found["kind"].equals(found["truth"])
    assert read_blob(store.bank.snapshot, "b", "kind", "centres") == centres

    for options, words in [
        ({"k": 3}, "made with -k 4, not 3"),
        ({"k": 3, "refit": True, "cohort": "a"}, r"Refit with --cohort a\+b"),
        ({"column": "truth", "refit": True}, "did not make"),
    ]:
        with pytest.raises(ConflictError, match=words):
            store.cluster(**{"model": "m", "column": "kind"} | options)
    store.cluster(model="m", column="kind", k=2, refit=True, where="truth > 1")
    assert kinds(store)["kind"].to_list() == [{2: 0, 3: 1}.get(truth) for truth in found["truth"]]


def test_only_the_seed_and_the_ids_decide(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_TILES", 100)
    found = []
    for number, (order, seed) in enumerate([([0, 1, 2], 5), ([2, 0, 1], 5), ([0, 1, 2], 6)]):
        store = add(tilebank.open(tmp_path / f"{number}.bank", create=True), order, spread=3)
        store.cluster(model="m", column="kind", k=7, seed=seed)
        found.append(kinds(store)["kind"].to_list())
    assert found[0] == found[1] != found[2]


def test_a_forgotten_patients_own_centre_goes_and_the_others_keep_their_numbers(store):
    own = np.full((1, 80), 99, "f2")
    add(store, range(2)).add(cohort="b", patient_id="q", slide_id="q", model="m", vectors=own, xy=XY[:1], tile_um=256)
    assert store.cluster(model="m", column="kind", k=5)["tiles"][4] == 1
    store.forget(cohort="b", patient="q")
    assert read_blob(store.bank.snapshot, "a", "kind", "centres") is None
    assert add(store, [2], "c").cluster(model="m", column="kind")["tiles"].to_list() == [75, 54, 33, 18, 0]
    assert kinds(store)["kind"].equals(kinds(store)["truth"])
    assert read_blob(store.bank.snapshot, "c", "kind", "centres")
    store.forget(cohort="a", patient="p0")  # whose tiles went into the centres that c now has
    assert read_blob(store.bank.snapshot, "c", "kind", "centres") is None


def test_a_share_has_the_numbers_if_they_are_named_and_never_the_centres(store, tmp_path):
    add(store, range(2)).cluster(model="m", column="kind", k=4)
    store.share(tmp_path / "partner.bank", labels="kind")
    shared = tilebank.open(tmp_path / "partner.bank")
    assert shared.sql("select count(kind) from tiles").item() == 120
    assert read_blob(shared.bank.snapshot, "a", "kind", "centres") is None


def test_other_scales_and_too_few_tiles_are_refused(store):
    add(store, [0], spread=0)
    for k, words in (61, "60 tiles cannot form 61"), (5, "only 4 clusters"):
        with pytest.raises(InputError, match=words):
            store.cluster(model="m", column="kind", k=k)
    store.cluster(model="m", column="kind", k=4)
    add(store, [1], "b", tile_um=128)
    with pytest.raises(QueryError, match="several tilings"):
        store.cluster(model="m", column="other")
    with pytest.raises(QueryError, match="no m vectors of the tiling"):
        store.cluster(model="m", column="kind", cohort="b")


def test_k_means_is_as_good_as_scikit_learns():
    random = np.random.default_rng(1)
    truth = random.integers(9, size=900)
    vectors = (random.normal(size=(9, 100))[truth] + 1.5 * random.normal(size=(900, 100)) + 50).astype("f4")
    centres, theirs = kmeans.fit(vectors, 9, 0), KMeans(9, n_init=5, random_state=0).fit(vectors.astype(float))
    distances = np.square(vectors[:, None].astype(float) - centres).sum(2)
    np.testing.assert_array_equal(kmeans.nearest_to(centres)(vectors), distances.argmin(1))
    assert distances.min(1).sum() <= theirs.inertia_ * 1.001
    assert adjusted_rand_score(distances.argmin(1), theirs.labels_) > 0.99
