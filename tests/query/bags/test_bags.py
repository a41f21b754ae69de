import gc
import os
import pickle
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilebank
from tests.query.makers import MODELS, add, copy_of, files_of, lattice
from tilebank.errors import MissingDataError, QueryError
from tilebank.parallel.memory import available_memory
from tilebank.query.bags import bags as bags_module
from tilebank.query.bags import gather, matrices
from tilebank.query.bags import maps as maps_module
from tilebank.store.published.fragments import in_memory
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry


@pytest.fixture(scope="module")
def lance_rows(study):
    """Cohort east as plain Lance reads it."""
    table = pl.DataFrame(in_memory(study.bank.snapshot).to_table(filter="cohort = 'east'"))
    return table.sort("patient_id", "slide_id", "y", "x")


def matrix(rows, models):
    return np.concatenate([rows[model].to_numpy() for model in models], axis=1)


@given(
    models=st.lists(st.sampled_from(list(MODELS)), min_size=1, max_size=3),
    size=st.none() | st.integers(1, 500),
    per=st.sampled_from(["patient", "slide"]),
    inked=st.booleans(),
    seed=st.integers(-5, 2**70),
)
def test_bags_equal_plain_lance_reads(study, lance_rows, models, size, per, inked, seed):
    bags = study.cohort("east").bags(models, size, seed=seed, per=per, where="ink = 0" if inked else None)
    groups = (lance_rows.filter(ink=0) if inked else lance_rows).partition_by(f"{per}_id")
    for bag, rows in zip(bags, groups, strict=True):
        drawn = pl.DataFrame({"slide_id": list(bag.slide_ids), "x": bag.xy[:, 0], "y": bag.xy[:, 1]})
        expected = rows.join(drawn, on=drawn.columns, how="semi", maintain_order="left")
        assert len(expected) == min(size or len(rows), len(rows))
        np.testing.assert_array_equal(bag.vectors, matrix(expected, models), strict=True)
        assert bag.patient_id == rows["patient_id"][0]
        assert bag.vectors.flags.owndata and bag.vectors.flags.writeable


def test_long_runs_are_shared_between_threads(study, lance_rows, monkeypatch):
    monkeypatch.setattr(gather, "JOB_BYTES", 1000)
    monkeypatch.setenv("TILEBANK_CPUS", "3")
    for models in ("a", "ac"):
        read = np.concatenate([bag.vectors for bag in study.cohort("east").bags(list(models))])
        np.testing.assert_array_equal(read, matrix(lance_rows, models))


@pytest.mark.parametrize("size", [5, None])
def test_files_that_are_not_in_memory_give_the_same_bags(study, size, monkeypatch):
    monkeypatch.setattr(maps_module, "SMALL_FILE", 0)
    warm = [bag.vectors for bag in study.cohort("east").bags("a", size)]
    gc.collect()
    for path in files_of(study):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for bag, expected in zip(study.cohort("east").bags("a", size), warm, strict=True):
        np.testing.assert_array_equal(bag.vectors, expected)


def test_a_sample_depends_on_seed_and_epoch_but_not_on_the_model_or_the_others(study):
    east = study.cohort("east")
    bags = east.bags("a", 20, seed=1)
    first = bags[3].xy
    assert (east.keep(["003"]).bags("b+c", 20, seed=1)[0].xy == first).all()
    assert (east.bags("a", 20, seed=2)[3].xy != first).any()
    bags.set_epoch(1)
    assert (bags[3].xy != first).any()
    bags.set_epoch(0)
    assert (bags[-5].xy == first).all()


def test_a_condition_on_slides_keeps_only_those_slides(study):
    bags = study.cohort("east").where("stain = 'ihc'").bags("a", label="MSIStatus")
    assert [(bag.patient_id, set(bag.slide_ids), bag.label) for bag in bags[:2]] == [
        ("001", {"s1-1"}, "MSI-H"),
        ("003", {"s3-1"}, "MSI-L"),
    ]
    assert bags.classes == ["MSI-H", "MSI-L", "MSS"]  # as for any other part of the cohort


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "a+b"}, r"b is missing for 2 slides \(west/it's, west/s7-0\)"),
        ({"models": "z"}, "no model 'z'"),
        ({"label": "stain"}, "stain differs between the slides of patient 001"),
        ({"label": "ink"}, "label of tiles"),
        ({"label": "nope"}, "no label 'nope'"),
        ({"where": "ink = 1"}, r"No tile is left for 2 patients \(000, 002\)"),
        ({"where": "kind = 1"}, "kind is text"),
        ({"size": 0}, "size must be"),
        ({"tiling": "other"}, "a has 256um"),
    ],
)
def test_what_cannot_be_bagged_is_named(study, options, message):
    with pytest.raises(QueryError, match=message):
        study.cohort().bags(**{"models": "a"} | options)


def test_the_error_for_a_missing_model_offers_a_condition_that_selects_the_others(store):
    for slide, model in ("p", "a"), ("p", "b"), ("q", "a"):
        add(store, slide, model=model)
    with pytest.raises(QueryError, match="--where") as error:
        store.cohort().bags("a+b")
    assert [bag.patient_id for bag in store.cohort().where(str(error.value).split('"')[1]).bags("a+b")] == ["p"]


def test_having_leaves_out_the_slides_that_lack_a_model(study):
    assert set(study.cohort().having("a+b").bags("a+b").ids["cohort"]) == {"east"}


def test_models_pair_by_position_when_noise_reorders_the_rows(store):
    xy = lattice(90)
    add(store, "p", model="a", xy=xy)
    add(store, "p", model="b", xy=xy + np.random.default_rng(0).uniform(-2.5, 2.5, xy.shape))
    for size in (None, 40):
        ab, ba = (store.cohort().bags(models, size)[0] for models in ("a+b", "b+a"))
        assert len(ab.vectors) == (size or 90)
        assert np.abs(ab.vectors[:, :2] - ab.vectors[:, 3:5]).max() <= 2.5
        assert (np.roll(ab.vectors, 3, axis=1) == ba.vectors).all()


def test_grids_that_differ_go_on_only_when_asked(store):
    with store.batch():
        add(store, "p", model="a", xy=lattice(10)[:8])
        add(store, "p", model="b", xy=lattice(10)[3:])
        add(store, "p", model="shifted", xy=lattice(8) + 3)
    with pytest.raises(QueryError, match="a has 8 tiles, b has 7, and they share 5"):
        store.cohort().bags("a+b")
    with pytest.raises(QueryError, match=r"share 0. The nearest two are 3 µm apart"):
        store.cohort().bags("a+shifted")
    vectors = store.cohort().bags("a+b", shared_tiles=True)[0].vectors
    assert (vectors[:, :2] == lattice(10)[3:8]).all() and (vectors[:, 3:5] == vectors[:, :2]).all()


def test_unplaced_rows_never_pair_by_row_number(store):
    for model in "ab":
        store.add(cohort="x", patient_id="p", slide_id="s", model=model, vectors=np.eye(4))
    assert np.isnan(store.cohort().bags("a")[0].xy).all()
    with pytest.raises(QueryError, match="no positions"):
        store.cohort().bags("a+b")


def test_tilings_are_never_mixed(store):
    with store.batch():
        add(store, "p"), add(store, "p", tile_um=128), add(store, "q", tile_um=128)
        add(store, "r"), add(store, "q", model="b")
    with pytest.raises(QueryError, match=r"several tilings.*128um \(2 slides\), 256um \(2 slides\)"):
        store.cohort().bags("a")
    with pytest.raises(QueryError, match="x/r"):
        store.cohort().bags("a", tiling="128um")
    with pytest.raises(QueryError, match="different tilings"):
        store.cohort().keep(["q"]).bags("a+b")
    assert store.cohort().keep(["p", "q"]).bags("a").tiling == "128um"


def test_a_patients_own_vector_stands_for_their_slides(store):
    add(store, "p", "s1"), add(store, "p", "s2")
    own = Embedding("whole", np.ones((1, 4)))
    write(store.bank, Entry(Slide("x", "p", "p"), TilingRule("unplaced"), [own], layout="patient"))
    assert store.cohort().pooled("whole").vectors.tolist() == [[1, 1, 1, 1]]
    assert set(store.cohort().bags("a")[0].slide_ids) == {"s1", "s2"}


@pytest.mark.parametrize("size", [None, 50])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 4096)])
def test_an_erased_or_short_file_is_a_named_error_even_after_it_was_mapped(study, tmp_path, harm, size):
    store = copy_of(study, tmp_path)
    bags = store.cohort("east").bags("a", size)
    before = bags[4]
    expected = before.vectors.copy()
    [path] = files_of(store, lambda record: (record.slide_id, record.model) == ("s4-0", "a"), [Vectors])
    harm(path)
    with pytest.raises(MissingDataError, match=path.name):
        bags[4]
    assert (before.vectors == expected).all() and len(bags[5].vectors)


def test_bags_stay_pinned_until_their_patient_is_forgotten(store):
    add(store, "p")
    cohort = store.cohort()
    add(store, "q")
    assert len(cohort.bags("a")) == 1
    store.forget(cohort="x", patient="p")
    with pytest.raises(MissingDataError, match="erased"):
        cohort.bags("a")[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_maps_hold_no_files_and_a_large_cohort_keeps_none(study, tmp_path, monkeypatch):
    cohort = copy_of(study, tmp_path).cohort("east")

    def held():
        return Path("/proc/self/maps").read_text().count(str(tmp_path)), len(list(Path("/proc/self/fd").iterdir()))

    bags = cohort.bags("a", 5)
    _, files = held()
    list(bags)
    assert held() == (11, files)  # the vectors of each slide that is sampled
    monkeypatch.setattr("tilebank.query.bags.reader.MAX_MAPS", 4)
    bags = cohort.bags("a", 5)
    list(bags)
    assert held() == (0, files)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_whole_bags_are_kept_mapped_only_from_their_second_pass(study, lance_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(maps_module, "SMALL_FILE", 0)
    bags = copy_of(study, tmp_path).cohort("east").bags("a+c")
    for maps in (0, 36, 36):
        np.testing.assert_array_equal(np.concatenate([bag.vectors for bag in bags]), matrix(lance_rows, "ac"))
        assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == maps


def test_a_pass_gives_the_bags_that_indexing_gives(study, monkeypatch):
    bags = study.cohort("east").bags("a+c", 20, per="slide")
    monkeypatch.setattr(bags_module, "GROUP_BYTES", 5 * 20 * bags.dim * bags.dtype.itemsize)
    for bag, expected in zip(bags, bags[:], strict=True):
        for field in ("vectors", "xy", "slide_ids"):
            np.testing.assert_array_equal(getattr(bag, field), getattr(expected, field))


def test_a_pass_that_reads_ahead_follows_set_epoch_and_stops_at_a_forgotten_patient(study, tmp_path, monkeypatch):
    store = copy_of(study, tmp_path)
    bags = store.cohort("east").bags("a", 20)
    monkeypatch.setattr(bags_module, "GROUP_BYTES", 5 * 20 * bags.dim * bags.dtype.itemsize)
    changed, erased = iter(bags), iter(bags)
    next(changed), bags.set_epoch(1), next(erased)
    np.testing.assert_array_equal(next(changed).vectors, bags[1].vectors)
    store.forget(cohort="east", patient=bags[2].patient_id)
    for later in (erased, islice(bags, 1, None)):
        assert next(later).patient_id == bags[1].patient_id
        with pytest.raises(MissingDataError, match="erased"):
            next(later)


def test_the_memory_limit_of_a_schedulers_job_counts(tmp_path):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "slurm/job/step/memory.max").write_text("max\n")
    (tmp_path / "slurm/job/memory.max").write_text("1000000\n")
    (tmp_path / "own").write_text("0::/slurm/job/step\n")
    assert available_memory(tmp_path, tmp_path / "own") == 1_000_000
    (tmp_path / "memory/slurm/job/step").mkdir(parents=True)
    (tmp_path / "memory/slurm/job/step/memory.limit_in_bytes").write_text("9223372036854771712\n")
    (tmp_path / "memory/slurm/job/memory.limit_in_bytes").write_text("2000000\n")
    (tmp_path / "own").write_text("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/\n")
    assert available_memory(tmp_path, tmp_path / "own") == 2_000_000


def test_a_worker_needs_neither_lance_nor_polars_and_gets_no_vectors(study):
    bags = study.cohort("east").bags("a", 5, label="age")
    expected = bags[3].vectors.sum()
    script = (
        "import pickle, sys; bags = pickle.load(sys.stdin.buffer)\n"
        "print(bags[3].vectors.sum(), {'lance', 'polars', 'pyarrow', 'datafusion'} & sys.modules.keys())"
    )
    printed = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(bags), capture_output=True, check=True)
    assert printed.stdout.decode() == f"{expected!s} set()\n"
    assert len(pickle.dumps(bags)) < 10_000


@pytest.mark.parametrize("memory", [None, 1000])
def test_tile_matrices_carry_labels_of_every_level_and_stream(study, lance_rows, monkeypatch, memory):
    if memory:
        monkeypatch.setattr(matrices, "available_memory", lambda: memory)
    tiles = study.cohort("east").tiles("a+c", ["ink", "stain", "age"], where="kind is not null")
    expected = lance_rows.drop_nulls("kind")
    np.testing.assert_array_equal(tiles.vectors, matrix(expected, "ac"))
    shared = ["patient_id", "slide_id", "x", "y", "ink"]
    assert tiles.frame[shared].equals(expected[shared])
    assert (tiles.frame["age"] == tiles.frame["patient_id"].cast(int) * 10 + 5).all()
    parts = list(tiles.batches(500))
    assert {len(part.vectors) for part in parts[:-1]} == {500}
    assert pl.concat(part.frame for part in parts).equals(tiles.frame)
    np.testing.assert_array_equal(np.concatenate([part.vectors for part in parts]), tiles.vectors)


@pytest.mark.parametrize("per", ["patient", "slide"])
def test_pooled_vectors_are_the_means_of_tiles(study, lance_rows, per):
    pooled = study.cohort("east").pooled("a+b", "age", per=per)
    groups = lance_rows.partition_by(f"{per}_id")
    np.testing.assert_allclose(pooled.vectors, [matrix(g, "ab").astype(float).mean(0) for g in groups], atol=1e-6)
    assert pooled.frame[f"{per}_id"].to_list() == [group[f"{per}_id"][0] for group in groups]


def test_a_notebook_shows_what_each_thing_holds(study):
    cohort = tilebank.open(study.bank.location).cohort("east").where("age > 10")
    bags = cohort.bags("a+b", 4, "msistatus")
    assert "7 patients, 11 slides\n  where age > 10\n  a (256um): 11 slides" in repr(cohort)
    assert "7 patient bags of a+b (165 float16, 256um)" in repr(bags)
    assert repr(bags[1]) == "Bag of patient 002 (east): 4 tiles x 165 float16 from s2-0, label 'MSS'"
