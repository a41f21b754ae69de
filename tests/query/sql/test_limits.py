import os
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import datafusion
import numpy as np
import polars as pl
import pytest

import tilebank
from tests.query.makers import add, copy_of, files_of, lattice
from tilebank.errors import MissingDataError, QueryError
from tilebank.query.engine.sql_size import measure
from tilebank.query.sql import tile_query
from tilebank.store.records import Grid, TileColumns, Vectors

SLIDES, TILES, DIM = 8, 1500, 1024
LIMIT = 0.02  # GB; the vectors are 25 MB
PLACE = ["slide_id", "y", "x"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A store, and its tiles. Each slide's second tile repeats its first, and one slide lacks the model."""
    store, random = tilebank.open(tmp_path_factory.mktemp("wide") / "wide.bank", create=True), np.random.default_rng(0)
    xy, frames = lattice(TILES), []
    with store.batch():
        for slide in range(SLIDES):
            vectors = random.standard_normal((TILES, DIM), np.float32).astype(np.float16)
            vectors[1] = vectors[0]
            add(store, f"p{slide // 2}", f"s{slide}", "m", xy, vectors=vectors)
            ids = {"patient_id": f"p{slide // 2}", "slide_id": f"s{slide}"}
            frames.append(pl.DataFrame(ids | {"x": xy[:, 0], "y": xy[:, 1], "m": vectors.astype(np.float32)}))
        add(store, "q", "t", "other")
    return store, pl.concat(frames)


def run(store, query):
    """The result under the limit, with `m` as float32."""
    frame = pl.concat(map(pl.DataFrame, store.sql(query, format="batches", memory_gb=LIMIT)))
    return frame.with_columns(pl.col("^m$").cast(pl.Array(pl.Float32, DIM)))


OWN = "(select * from tiles where patient_id <> 'q')"
NUMBERED = f"(select *, row_number() over (partition by slide_id order by x desc, y) n from {OWN})"
CARRIED = {
    f"select slide_id, x, y, m from {OWN} order by x desc, slide_id, y": lambda t: t.sort(-pl.col("x"), *PLACE),
    f"select slide_id, x, y, m from {OWN} order by x, slide_id, y limit 11000": lambda t: t.sort("x", *PLACE)[:11000],
    f"select slide_id, x, y, m from {NUMBERED} where n <= 50 order by 1, 3": lambda t: t.filter(x=29 * 256),
    f"""select slide_id, y, x, v as m from (select slide_id, x, y, m v, x - avg(x) over () d from {OWN})
        where d > 0 order by 1, 2, 3""": lambda t: t.filter(pl.col("x") > pl.mean("x")),
    """select a.slide_id, a.y, a.x, b.m from tiles a join tiles b on a.slide_id = b.slide_id and a.y = b.y
        and a.x + 256 = b.x where a.m is not null order by 1, 2, 3""": lambda t: t.with_columns(
        pl.col("x") - 256
    ).filter(pl.col("x") >= 0),
    """select slide_id, y, x, m from tiles where slide_id not in (select slide_id from tiles group by 1
        having count(*) < 9) order by 1, 2, 3""": lambda t: t,
    f"select slide_id, y, x, mean_vector(m) m from {OWN} group by 1, 2, 3 order by 1, 2, 3": lambda t: t,
    f"select slide_id, y, x, first_value(m) m from {OWN} group by 1, 2, 3 order by 1, 2, 3": lambda t: t,
    f"select slide_id, y, x, lag(m) over (order by slide_id, y, x) m from {OWN} order by 1, 2, 3": lambda t: (
        t.with_columns(pl.col("m").shift())
    ),
    f"select distinct on (slide_id) slide_id, m from {OWN} order by slide_id, y, x": lambda t: t[::TILES],
}


@pytest.mark.parametrize("query", CARRIED)
def test_more_vectors_than_the_limit_reach_the_right_rows(wide, query):
    store, tiles = wide
    found = run(store, query)
    assert found.equals(CARRIED[query](tiles).select(found.columns))


@pytest.mark.parametrize("join", ["tiles t join c", "c join tiles t", "tiles t left join c", "c right join tiles t"])
def test_tiles_join_their_own_means_in_either_order(wide, join):
    store, tiles = wide
    found = run(
        store,
        "with c as (select patient_id, mean_vector(m) m from tiles group by 1) select t.patient_id, "
        f"avg(cosine_distance(t.m, c.m)) d from {join} on t.patient_id = c.patient_id group by 1 order by 1",
    )
    vectors = tiles["m"].to_numpy().reshape(SLIDES // 2, -1, DIM)
    means = vectors.mean(1, keepdims=True)
    cosines = (vectors * means).sum(2) / np.linalg.norm(vectors, axis=2) / np.linalg.norm(means, axis=2)
    np.testing.assert_allclose(found["d"][:-1], 1 - cosines.mean(1), atol=1e-5)
    assert found.row(-1) == ("q", None)


def test_vectors_are_told_apart_by_their_values(wide):
    store, tiles = wide
    distinct = SLIDES * (TILES - 1)
    assert run(store, "select count(distinct m) from tiles").item() == distinct
    assert run(store, "select count(distinct m) n, count(m) from tiles").row(0) == (distinct, len(tiles))
    assert run(store, "select count(*) from (select m from tiles union select m from tiles)").item() == distinct + 1
    rolled = "select m, count(*) n from tiles where y = 0 group by rollup(cohort, m)"
    assert run(store, f"select count(*) from ({rolled}) where n = 2").item() == SLIDES
    twice = run(store, "select min(slide_id) s, m from tiles group by m having count(m) = 2 order by 1")
    assert twice["m"].equals(tiles["m"][::TILES])


def test_vectors_are_sorted_by_their_values(wide):
    store, tiles = wide
    found = run(store, f"select m from {OWN} order by m")["m"].to_numpy()
    vectors = tiles["m"].to_numpy()
    np.testing.assert_array_equal(found, vectors[np.lexsort(vectors.T[:16][::-1])])


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    """A store in which a few vectors recur, and a plain DataFusion session over its tiles."""
    store, random = tilebank.open(tmp_path_factory.mktemp("few") / "few.bank", create=True), np.random.default_rng(0)
    pool = random.standard_normal((9, 4)).astype(np.float16)
    with store.batch():
        for slide in "pqrs":
            for model in "ab" if slide != "r" else "b":
                add(store, slide, model=model, vectors=pool[random.integers(0, 9, 6)])
    plain = datafusion.SessionContext()
    plain.from_arrow(store.sql("select * from tiles", format="arrow"), "tiles")
    return store, plain


BOTH = "with p as (select a v from tiles), q as (select b v from tiles)"


@pytest.mark.parametrize(
    "query",
    [
        "select count(distinct a) over (partition by slide_id) n from tiles order by n",
        "select first_value(b order by x) from tiles group by slide_id order by 1",
        "select lag(t.b) over (order by slide_id, x) from tiles t order by 1",
        'select b as "v.1" from tiles order by "v.1"',
        "select distinct on (slide_id) slide_id, b from tiles order by 1, 2",
        'select min("my v") from (select b as "my v", row_number() over () n from tiles)',
        'select min("order") from (select b as "order", row_number() over () n from tiles)',
        "select min(public.tiles.b) from public.tiles",
        "select count(*) from tiles t where b > all (select b from tiles u where x = 0 and slide_id = 'p')",
        "select min(v$1) from (select b as v$1 from tiles)",
        "select min(a), min(b) from (select a as b, b as a from tiles)",
        "with t(b, a) as (select a, b from tiles) select min(a), min(b) from t",
        f"{BOTH} select count(*) from p join q using (v)",
        "select count(*) from (select a from tiles union select b from tiles)",
        "select count(*) from tiles p join tiles q using (b)",
    ],
)
def test_references_change_no_result(repeated, monkeypatch, query):
    store, plain = repeated
    monkeypatch.setattr(tile_query, "ROW_BYTES", 10**7)  # so that these few tiles are too many
    monkeypatch.setattr(tile_query.TileQuery, "_holds_vectors", lambda self: True)
    found = store.sql(query, format="arrow", memory_gb=0.5)
    assert found.to_pylist() == plain.sql(query).to_pylist()


@pytest.mark.parametrize(
    ("query", "value"),
    [
        ("select a[1] from (select [10000000001] a)", 10_000_000_001),
        ("select a[1] from (select [10000000001] a) t group by t.a[1]", 10_000_000_001),
        ("select unnest(a) from (select ['u'] a)", "u"),
        ("select array_concat(b, [0.123456789012])[5] from tiles limit 1", 0.123456789012),
        ("select arrow_typeof(public.tiles.b[1]) from public.tiles limit 1", "Float32"),
        ("select arrow_typeof(t.b[1]) || s.a[1] from tiles t, (select ['!'] a) s limit 1", "Float32!"),
    ],
)
def test_only_values_of_float16_vectors_become_float(repeated, query, value):
    assert repeated[0].sql(query).item() == value


def test_a_random_sample_keeps_each_vector_with_its_tile(wide):
    store, tiles = wide
    drawn = "select *, row_number() over (partition by slide_id order by random()) n from tiles"
    found = run(store, f"select slide_id, x, y, m from ({drawn}) where n <= 5").sort(PLACE)
    assert found.filter(slide_id="t")["m"].to_list() == [None] * 5
    assert found[:-5].equals(tiles.join(found, on=PLACE, how="semi").sort(PLACE).select(found.columns))
    assert len(found) == 5 * (SLIDES + 1)


def test_a_join_and_a_top_k_of_more_rows_than_the_limit_spill(store):
    xy = lattice(100_000)
    for slide in "pqrs":
        add(store, slide, xy=xy)
    query = "select count(*), sum(a.x - b.x) from tiles a join tiles b on a.x = b.x + 256 and a.y = b.y "
    pairs = 4 * int((xy[:, 0] > 0).sum())
    assert store.sql(f"{query} and a.slide_id = b.slide_id", memory_gb=0.015).row(0) == (pairs, 256 * pairs)
    query = "select slide_id, x, y, a from tiles order by x, y desc, slide_id limit 100000 offset 290000"
    expected = store.sql("select slide_id, x, y, a from tiles").sort("x", -pl.col("y"), "slide_id")[290_000:390_000]
    assert pl.concat(map(pl.DataFrame, store.sql(query, format="batches", memory_gb=0.015))).equals(expected)


def test_spill_files_are_private_and_do_not_outlive_the_query(wide, tmp_path, monkeypatch):
    store, _ = wide
    query = "select m from tiles order by x"
    script = f"""
import os, tilebank
batches = tilebank.open({str(store.bank.location)!r}).sql({query!r}, format="batches", memory_gb={LIMIT})
os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"TMPDIR": str(tmp_path)}, umask=0)
    [left] = tmp_path.glob("tilebank-*")
    assert stat.S_IMODE(left.stat().st_mode) == 0o700 and any(path.is_file() for path in left.rglob("*"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batches = store.sql(query, format="batches", memory_gb=LIMIT)
    assert not left.exists()
    assert len(run(store, query)) == sum(map(len, batches)) == SLIDES * TILES + 6  # it left the running one alone
    with pytest.raises(QueryError, match="result passes the memory limit"):
        store.sql(query, memory_gb=LIMIT)
    assert not list(tmp_path.glob("tilebank-*"))


def nested(form, times, value="1"):
    for _ in range(times):
        value = form.replace("@", value)
    return value


def chained(step, times, first="select 'x' a"):
    steps = "".join(f", c{n + 1} as ({step.replace('@', f'c{n}')})" for n in range(times))
    return f"(with c0 as ({first}){steps} select max(a) from c{times})"


TOO_LARGE = {
    **{link: "1" + link * 20_000 for link in ("::int", " = true", " % 5", " || 'a'", " is null", " or true", "[1]")},
    **{link: f"(select 1{f' {link} select 2' * 5000})" for link in ("except", "union all", "intersect")},
    "interval": "interval " * 20_000 + "'1'",
    "explain": f"({'explain ' * 20_000} select 1)",
    "pipe": f"(select 1{' |> where true' * 5000})",
    "between": "1" + " between true and true" * 25,
    "brackets": nested("(@)", 5000),
    "case": nested("case when true then @ end", 500),
    "coalesce": nested("coalesce(@, 1)", 40),
    "doubling rows": chained("select * from @ union all select * from @", 30),
    "doubling joins": chained("select x.a from @ x, @ y", 30),
    "doubling text": chained("select concat(a, a) a from @", 40),
    "commas": f"(select 1 from {', '.join(f'patients p{n}' for n in range(1500))})",
    "cube": f"(select 1 from patients group by cube({', '.join(['age'] * 30)}))",
    "literal": f"'{'x' * 11_000_000}'",
    "range": "(select count(*) from range(1000000000000))",
    "repeat": "array_repeat(1, 1000000000000)",
}


@pytest.mark.parametrize("shape", TOO_LARGE)
def test_what_is_too_large_is_refused_wherever_sql_is_taken(study, shape):
    expression, east = TOO_LARGE[shape], study.cohort("east")
    for call in (
        lambda: study.sql(f"select {expression}"),
        lambda: east.where(expression),
        lambda: east.bags("a", where=expression),
        lambda: study.derive_label("new", expression, cohort="east"),
    ):
        with pytest.raises(QueryError, match=r"too large|one tile at a time"):
            call()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select length(repeat('x', 2000000000))", "memory limit of 50.0 MB"),
        ("with recursive r(a) as (select 'x' union all select a || a from r) select max(length(a)) from r", "memory"),
        ("with recursive r(n) as (select 1 union all select n + 1 from r) select count(*) from r", "10,000 rounds"),
        ("select $$'$$, 1" + "::int" * 20_000 + " -- '", "more simply"),
    ],
    ids=["spelt out", "doubling", "endless", "hidden by quoting"],
)
def test_what_grows_as_it_runs_is_stopped(study, query, message):
    with pytest.raises(QueryError, match=message):
        study.sql(query, memory_gb=0.05)


def test_a_condition_on_tiles_and_a_parameter_cannot_crash_the_process_either(study):
    with pytest.raises(QueryError, match="more simply"):
        study.cohort("east").bags("a", where="x = $$'$$ || x" + "::text" * 20_000 + " -- '")
    deep = [1]
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(QueryError, match="nests over"):
        study.sql("select $1", [deep])


def test_an_unusual_query_gives_its_rows_and_warnings_from_another_process(study, caplog):
    query = "select slide_id, b, repeat('-', length(slide_id)) line from tiles where x = 0 and y = 0"
    assert not measure(query).ordinary
    found = study.sql(query)
    assert "b is missing for 2 slides" in caplog.text
    assert found.drop("line").equals(study.sql("select slide_id, b from tiles where x = 0 and y = 0"))
    assert found["line"].to_list() == ["-" * len(name) for name in found["slide_id"]]


def test_an_unusual_query_takes_any_mapping_and_outlives_the_thread_that_began_it(study):
    query, params = "select repeat('-', length($word)) from range(500000)", MappingProxyType({"word": "ab"})
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(study.sql, query, params, format="batches").result()
    assert sum(map(len, batches)) == 500_000


def test_a_union_beside_a_recursive_query_keeps_its_order_and_limit(study):
    counted = "r(n) as (select 1 union all select n + 1 from r where n < 3)"
    least = "u as (select 5 k union all select 2 order by k limit 1)"
    assert study.sql(f"with recursive {counted}, {least} select sum(n * k) from r, u").item() == 12


def test_long_lists_and_everyday_queries_are_ordinary(study):
    ids = ", ".join(f"'{n:03}'" for n in range(20_000))
    assert len(study.cohort("east").where(f"patient_id in ({ids})")) == 8
    everyday = [
        f"select * from tiles where slide_id in ({ids})",
        f"select cosine_distance(a, {list(np.linspace(-1, 1, 2560).round(6).tolist())}) from tiles",
        "select case " + "when age between 1 and 2 or site in ('a', 'b') then lpad(code, 3, '0') " * 20 + "end",
        "select replace(replace(age, '>89', '90'), ',', '.'), cohort || '/' || patient_id from patients",
        f"with n as {NUMBERED}, c as (select slide_id, avg(x * y) / 2 s from n group by 1) select * from c join n",
    ]
    assert [measure(query).ordinary for query in everyday] == [True] * len(everyday)


@pytest.mark.parametrize(
    ("kind", "query", "memory_gb"),
    [
        (Vectors, "select a from tiles", None),
        (Vectors, "select a from tiles", 0.01),
        (Vectors, "select a, row_number() over (order by x) from tiles", 0.005),
        (Grid, "select max(x) from tiles", None),
        (TileColumns, "select sum(ink) from tiles", None),
    ],
)
def test_a_flipped_bit_is_an_error_that_names_the_slide(study, tmp_path, kind, query, memory_gb):
    store = copy_of(study, tmp_path)
    for path in files_of(store, lambda record: record.slide_id == "s3-1", [kind]):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.chmod(0o644)
        path.write_bytes(content)
    with pytest.raises(MissingDataError, match="east/s3-1 is damaged"):
        store.sql(query, memory_gb=memory_gb)
    assert len(store.sql("select * from tiles limit 5")) == 5
