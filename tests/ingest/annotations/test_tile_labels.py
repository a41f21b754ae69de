"""`add_tile_labels`, `derive` on tiles, and what the store's other commands do with computed columns."""

import polars as pl
import pyarrow as pa
import pytest
from shapely import box

import tilebank
from tests.ingest.annotations.drawn import add_slides, tiles_of, write_geojson
from tests.store.makers import data_files, traces
from tilebank.errors import ConflictError, InputError, QueryError
from tilebank.store.records import Attachment, Computation, Grid, Vectors
from tilebank.store.write.tile_columns import read_blob, write_tile_columns

SLIDES = ["slide-0001", "slide-0002"]
LEFT = ["tumor", "tumor", None, None, None, None] * 4


@pytest.fixture
def annotated(store, tmp_path):
    add_slides(store, SLIDES).tag("bare")
    for slide in SLIDES:
        write_geojson(tmp_path / "in" / f"{slide}.geojson", tumor=box(0, 0, 400, 800), secretclass=box(900, 0, 950, 50))
    store.annotate(tmp_path / "in", cohort="c")
    return store


def cluster(store, values, made_by=None, **columns):
    tables = [(grid, pa.table({"kind": values, **columns})) for grid in store.bank.snapshot.find(Grid, cohort="c")]
    made_by = {"command": "cluster", **(made_by or {})}
    write_tile_columns(store.bank, "kind", ["c"], tables, made_by, blobs={"centres": b"learned"})


def test_a_sql_result_becomes_columns_by_position(store):
    add_slides(store, "ab")
    vectors = store.bank.snapshot.find(Vectors)
    frame = store.sql("select slide_id, x + 0.9 as x, y, x + y as far, x > 300 as east from tiles where y < 300")
    assert store.add_tile_labels(frame.sample(fraction=1, shuffle=True, seed=0).to_pandas(), cohort="c") == 2
    found = store.sql("select count(far), sum(abs(far - x - y)), count(*) filter (where east) from tiles")
    assert found.row(0) == (36, 0, 12) and store.bank.snapshot.find(Vectors) == vectors
    one = pl.DataFrame({"slide_id": ["a"], "x": [0], "y": [300], "far": [7]})
    store.add_tile_labels(one, cohort="c")
    assert store.sql("select count(far) from tiles").item() == 37 and tiles_of(store)["far"][18] == 7
    store.add_tile_labels(one.with_columns(far=pl.lit("very")), cohort="c", replace=True)
    assert store.sql("select far from tiles where far is not null").rows() == [("very",)]


def test_rows_that_mean_no_tile_or_several_are_refused(store):
    add_slides(add_slides(store, "a"), "a", tile_um=200, model="coarse")
    row = pl.DataFrame({"slide_id": ["a"], "x": [100.0], "y": [0.0], "v": [1]})
    version, files = store.version, data_files(store)
    for frame, cause in (
        (row.with_columns(x=102), "match no tile, the first at x=102"),
        (pl.concat([row, row.with_columns(v=-pl.col("v"))]), "has 2 rows"),
        (row.with_columns(x=200), "several sizes: 100um, 200um"),
        (row.with_columns(slide_id=pl.lit("z")), "no slide z"),
        (row.with_columns(y=None), "lack one of"),
        (row.drop("v"), "a column of values"),
    ):
        with pytest.raises(InputError, match=cause):
            store.add_tile_labels(frame, cohort="c")
    assert (store.version, data_files(store)) == (version, files)
    store.add_tile_labels(row.with_columns(x=200, tiling=pl.lit("200um")), cohort="c")
    assert store.sql("select tiling, x from tiles where v = 1").rows() == [("200um", 200)]


def test_derive_reads_tiles_slides_and_windows(annotated, cli):
    store = annotated
    store.add_labels(pl.DataFrame({"patient_id": [f"p-{s}" for s in SLIDES], "grade": [1, 2]}), cohort="c")
    counts = store.derive("graded", "case when region = 'tumor' then grade end", cohort="c")
    assert counts.rows() == [(1, 8), (2, 8), (None, 32)]
    store.derive("rest", "graded / sum(graded) over (partition by slide_id)", cohort="c")
    assert set(tiles_of(store, SLIDES[1])["rest"]) == {1 / 8, None}
    for name, expression, cause in (("region", "x > 1", "not derived"), ("rest", "rest + 1", "from itself")):
        with pytest.raises(QueryError, match=cause):
            store.derive(name, expression, cohort="c")
    store.add_tile_labels(store.sql("select slide_id, x, y, 1 as absent from tiles"), cohort="c")  # it is listed first
    assert "expression=case when region" in cli("status", store.bank.location).stdout
    assert store.derive("rest", None, cohort="c").is_empty() and "rest" not in tiles_of(store).columns


def test_a_derived_column_follows_corrections_and_new_slides(annotated, tmp_path):
    store = annotated

    def grade(*values):
        store.add_labels(pl.DataFrame({"patient_id": [f"p-{s}" for s in SLIDES], "grade": values}), cohort="c")

    def totals(store):
        return store.sql("select sum(graded) from tiles group by slide_id order by 1").to_series().to_list()

    grade(1, 2)
    store.derive("graded", "case when region = 'tumor' then grade else 0 end", cohort="c")
    store.derive("place", "rank() over (order by case when graded > 0 then graded end nulls last)", cohort="c")
    store.tag("before")
    store.share(tmp_path / "share", labels=["graded"])
    grade(5, 2)
    add_slides(store, ["new"])
    store.share(tmp_path / "share")
    assert totals(store) == totals(tilebank.open(tmp_path / "share")) == [0, 16, 40]
    assert totals(tilebank.open(f"{store.bank.location}@before")) == [8, 16]
    assert set(tiles_of(store, SLIDES[0])["place"]) == {9, 17}
    assert len(store.cohort().where("graded = 5").tiles("m")) == 8
    assert "graded" not in store.publish().schema.names
    with pytest.raises(ConflictError, match="derived label"):
        store.add_tile_labels(store.sql("select slide_id, x, y, 1 as graded from tiles"), cohort="c")
    with pytest.raises(ConflictError, match="derived label"):
        store.add(cohort="c", patient_id="q", slide_id="q", model="o", vectors=[[1.0]], tile_labels={"graded": [1]})
    grade(0.5, 2)
    with pytest.raises(QueryError, match="Run `tilebank derive` for it again"):
        totals(store)


def test_history_and_corrections(annotated, tmp_path):
    store = annotated
    assert store.log()["command"][0] == "annotate region"
    assert set(store.diff("bare")["kind"]) == {"tile columns", "label column", "computed column", "outlines"}
    store.tag("drawn")
    store.reassign(cohort="c", patients={SLIDES[0]: "other"})
    store.remove(label="region")
    assert not [name for name in tiles_of(store).columns if "region" in name] and not store.status().computed
    assert not store.bank.snapshot.find(Attachment)
    store.restore("drawn")
    store.reassign(cohort="c", patients={SLIDES[0]: "other"})
    store.tag("drawn", delete=True)
    store.gc(keep_days=0, orphan_hours=0)
    store.backup(tmp_path / "copy")
    copy = add_slides(tilebank.open(tmp_path / "copy"), SLIDES[1:], tile_um=200, model="coarse")
    assert tiles_of(copy, SLIDES[1], "tiling = '200um'")["region"].to_list() == ["tumor", None, None] * 2
    assert tiles_of(copy, SLIDES[0])["region"].to_list() == LEFT and copy.verify().ok

    [kept] = store.bank.snapshot.find(Attachment, slide_id=SLIDES[0])
    (tmp_path / "study.bank" / "files" / kept.file).unlink()
    assert store.verify().damage["slide_id"].to_list() == SLIDES[:1]
    store.annotate(tmp_path / "in", cohort="c")
    assert store.verify().ok


def test_a_share_gets_only_the_values_named_and_a_pull_follows_it(annotated, tmp_path):
    store, share = annotated, tmp_path / "share"
    cluster(store, [1] * 24, {"where": f"slide_id != '{SLIDES[0]}'"}, kind_1=[0.5] * 24)
    store.share(share, labels=["region", "kind", "kind_1"], pseudonym_key=tmp_path / "key")
    assert not traces(share, *SLIDES, "secretclass", "region_tumor", "geojson", "bGVhcm5lZA")
    assert not tilebank.open(share).bank.snapshot.find(Attachment)
    partner = tilebank.open(tmp_path / "partner", create=True)
    partner.pull(share, rename={"kind": "theirs"})
    assert partner.sql("select count(region), sum(theirs_1) from tiles").row(0) == (16, 24)
    assert [(row["column"], row["made_by"]["computed_by"]) for row in partner.status().computed] == [
        ("region", "annotate"),
        ("theirs", "cluster"),
    ]
    cluster(store, [2] * 24, kind_2=[0.5] * 24)
    store.share(share, labels=["kind"])
    partner.pull(share, rename={"kind": "theirs"})
    assert partner.sql("select sum(theirs), count(theirs_1) from tiles").row(0) == (96, 0)
    cluster(store, ["text"] * 24)
    store.share(share)
    assert set(tilebank.open(share).sql("select kind from tiles")["kind"]) == {"text"} and not traces(share, "region")


def test_forget_reaches_outlines_values_records_and_centres(annotated):
    store = annotated
    cluster(store, [1] * 24, {"where": f"patient_id != 'p-{SLIDES[0]}'", "slides": SLIDES})
    store.tag("clustered")
    receipt = store.forget(cohort="c", patient=f"p-{SLIDES[0]}", confirm=lambda plan: True)
    assert "c/kind keeps its values, and its record loses centres" in str(receipt)
    assert not traces(store.bank.location, SLIDES[0], "bGVhcm5lZA") and len(data_files(store)) == 5
    assert read_blob(store.bank.snapshot, "c", "kind", "centres") is None
    assert store.bank.snapshot.get(Computation, "c", "kind").made_by["where"] == "patient_id != '(erased)'"
    assert tiles_of(store, SLIDES[1])["region"].to_list() == LEFT and store.verify().ok


def test_a_sql_result_may_repeat_the_tiles_that_two_tilings_have(store):
    add_slides(store, "a")
    store.add(
        cohort="c",
        patient_id="p-a",
        slide_id="a",
        model="few",
        vectors=[[1.0]],
        xy=[[100, 0]],
        tile_um=100,
        tiling="few",
    )
    store.add_tile_labels(store.sql("select slide_id, x, y, x + 1 as next from tiles"), cohort="c")
    assert store.sql("select count(*) from tiles where next = x + 1").item() == 25
