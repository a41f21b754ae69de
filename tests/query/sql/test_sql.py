import csv
import io
import json
import subprocess
import sys

import datafusion
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.query.makers import add, copy_of, files_of, lattice
from tilebank.errors import MissingDataError, QueryError
from tilebank.store.published.fragments import in_memory

USING = "using (cohort, patient_id)"


@pytest.fixture(scope="module")
def plain(study):
    """DataFusion over whole tables, with the tiles as plain Lance reads them."""
    context = datafusion.SessionContext()
    context.from_arrow(in_memory(study.bank.snapshot).to_table(), "tiles")
    for table in ("patients", "slides"):
        context.from_arrow(study.sql(f"select * from {table}", format="arrow"), table)
    return context


def test_the_five_tables_have_their_columns(study):
    expected = {
        "patients": "cohort patient_id msistatus age",
        "slides": "cohort patient_id slide_id path mpp width height stain sample_kind",
        "features": "cohort patient_id slide_id tiling model tiles dim precision",
        "tiles": "cohort patient_id slide_id tiling x y ink kind a b c",
        "models": "model dim dtype recipe licence",
    }
    for table, columns in expected.items():
        assert study.sql(f"select * from {table} limit 0").columns == columns.split()
    assert study.sql("select * from slides s join patients p on s.cohort = p.cohort").width == 13


@pytest.mark.parametrize(
    "query",
    [
        f"select patient_id from slides join patients {USING} where cohort = 'west' order by patient_id",
        f"select patient_id from slides as s left join patients {USING} where upper(COHORT) = 'WEST' order by 1",
        "select patient_id from (select * from slides) s natural join patients where cohort = 'west' order by 1",
        f"select patient_id from features f join slides {USING} join patients {USING} where cohort = 'west' order by 1",
        f"""with w as (select patient_id, 'cohort' from patients join slides {USING} where cohort in
            (select cohort from slides where slide_id = 'it''s')) select patient_id from w order by 1""",
    ],
)
def test_a_using_column_needs_no_table_name(study, query):
    assert study.sql(query).to_dict(as_series=False) == {"patient_id": ["007", "7"]}


def test_an_outer_join_never_gives_the_key_of_the_side_without_a_match(study):
    sides = "(select 1 k) z {} join (select 2 k) b using (k)"
    with pytest.raises(QueryError, match="Say which you mean"):
        study.sql("select k from " + sides.format("full"))
    assert [study.sql(f"select {what} from " + sides.format("left")).item() for what in "k*"] == [1, 1]
    assert study.sql("select coalesce(z.k, b.k) from " + sides.format("right")).item() == 2
    assert study.sql(f"select * from slides s left join patients p {USING}")["patient_id"].null_count() == 0


@pytest.mark.parametrize("how", ["inner", "left"])
def test_a_star_over_using_joins_equals_polars(study, how):
    keys, of_b = ["cohort", "patient_id"], "(select * from features where model = 'b')"
    slides, patients, features = (study.sql(f"select * from {table}") for table in ("slides", "patients", of_b))
    expected = slides.join(patients, on=keys).join(features, on=[*keys, "slide_id"], how=how)
    query = f"select * from slides join patients {USING} {how} join {of_b} f using (cohort, patient_id, slide_id)"
    assert study.sql(query).sort(*keys, "slide_id").equals(expected.sort(*keys, "slide_id"))


def test_tile_labels_are_not_mistaken_for_properties_of_files(store):
    add(store, "p", tile_labels={name: [0, 0, 1, 1, 1, 2] for name in ("size", "rows", "offset")})
    for name in ("size", "rows", "offset"):
        assert store.sql(f'select count(*) from tiles where "{name}" = 1').item() == 3
        assert store.sql(f'select count(*) from tiles t join range(1, 3) on t."{name}" = value').item() == 4


def test_a_concatenation_names_the_slides_whose_grids_differ(store, caplog):
    for slide, tiles in (("same", 6), ("other", 5)):
        add(store, slide)
        add(store, slide, model="b", xy=lattice(tiles))
    assert len(store.sql("select array_concat(a, b) from tiles where a is not null and b is not null")) == 6
    assert "grids of a, b differ in 1 slide (x/other)" in caplog.text


def test_tile_labels_typed_as_whole_numbers_stay_integers(store):
    for slide, last in (("p", "0.5"), ("q", "2")):
        add(store, slide, tile_labels={"flag": ["0", "1"] * 3, "share": ["1"] * 5 + [last]})
    assert store.sql("select flag, share from tiles").dtypes == [pl.Int64, pl.Float64]


def test_a_recursive_query_can_join_tiles(study):
    step = "select patient_id, k + 1 from r join tiles on patient_id = id and k < 2"
    assert (
        study.sql(f"with recursive r(id, k) as (select '000', 0 union all {step}) select count(*) from r").item() == 3
    )


@pytest.mark.parametrize(
    ("test", "columns"),
    [("= any", [256, 512]), ("<> all", [0, 768, 1024, 1280]), ("> all", [768, 1024, 1280]), ("< some", [0, 256])],
)
def test_any_and_all_compare_with_a_subquery_on_the_same_table(store, test, columns):
    add(store, "p")
    for column, value in (("x", "x"), ("a", "a[1]")):
        inner = f"select {column} from tiles where x in (256, 512)"
        found = store.sql(f"select {value} from tiles where {column} {test} ({inner}) order by 1")
        assert found.to_series().to_list() == columns
    correlated = f"select x from tiles t where x {test} (select x from tiles u where u.y = t.y and x in (256, 512))"
    assert sorted(store.sql(correlated)["x"]) == columns


def test_labels_may_be_named_like_clauses(store):
    add(store, "p")
    names = ["cluster", "exclude", "limit", "top", "with"]
    store.add_labels(pl.DataFrame({"patient_id": ["p"], **dict.fromkeys(names, [1])}), cohort="x")  # noqa: RUF024
    assert store.sql("select top, cluster + 1, exclude, limit as l from patients limit 1").rows() == [(1, 2, 1, 1)]
    with pytest.raises(QueryError, match='write the column as "with"'):
        store.sql("select cohort, with from patients")


def test_awkward_label_names_need_no_quotes(store):
    add(store, "p")
    labels = {"patient_id": ["p"], "1p19q": ["codel"], "Ärzte": [2], "group": ["g"], "order": [3], "2024": [5]}
    store.add_labels(pl.DataFrame(labels), cohort="x")
    found = store.sql("""select 1p19q, ÄRZTE, group, "2024", 2024, '1p19q' from patients group by all order by group""")
    assert found.rows() == [("codel", 2, "g", 5, 2024, "1p19q")]
    assert len(store.cohort().where("1p19q = 'codel' and order = 3 and cohort = 'x'")) == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from tiles order by c <=> [1, 0, 0]", "Write cosine_distance"),
        ("select * from (from patients)", "selects no column"),
        ("select array_concat(a, b), b is null from tiles", "short vector"),
        ("select array_concat(a, b) from tiles where b is not null or x = 0", "short vector"),
        ("select * from tiles where ink", "Compare it with a value"),
        ("select * from tiles where not ink", "::boolean"),
        ("select * from patients where msistatus is true", "::boolean"),
        ("select avg(msistatus) from patients where cohort = 'west'", "cohorts queried do not have"),
        ("select dim from features join models using (model)", "as in features.dim"),
    ],
)
def test_what_would_mislead_is_refused_with_the_next_step(study, query, message):
    with pytest.raises(QueryError, match=message):
        study.sql(query)


def test_an_empty_store_has_them_too(store):
    for table in ("patients", "slides", "features", "tiles", "models"):
        assert store.sql(f"select count(*) from {table}").item() == 0


def test_tiles_equal_plain_lance(study, plain):
    query = "select * from tiles order by cohort, slide_id, y, x"
    expected = pl.DataFrame(plain.sql(query).to_arrow_table())
    assert study.sql(query).equals(expected.select(study.sql(query).columns))


TERMS = st.sampled_from(
    [
        "t.cohort = 'west'",
        "t.patient_id in ('001', '007')",
        "t.slide_id like 's3%'",
        "t.slide_id is null",
        "p.msistatus = 'MSS'",
        "p.msistatus is null",
        "t.ink = 1",
        "t.kind not in ('a', 'b', 'c', 'd', 'e')",
        "t.slide_id in (select slide_id from slides where stain = 'ihc')",
        "t.slide_id not in (select slide_id from slides where stain = 'ihc')",
        "exists (select 1 from slides s where s.patient_id = t.patient_id and stain = 'ihc')",
        "t.x < (select avg(x) from tiles where slide_id = 's2-0')",
    ]
)
SOURCES = [
    "tiles",
    "(select cohort, slide_id as patient_id, patient_id as slide_id, x, ink, kind from tiles)",
    "(select * from tiles order by slide_id, cohort, y, x limit 900)",
    "(select cohort, patient_id, slide_id, ink, kind, count(*) over (partition by x) x from tiles)",
    "(select cohort, patient_id, slide_id, ink, kind, sum(x) x from tiles group by 1, 2, 3, 4, 5)",
]


@pytest.mark.parametrize("join", ["join", "left join", "right join", "full join"])
@given(source=st.sampled_from(SOURCES), terms=st.tuples(TERMS, TERMS), both=st.sampled_from(["and", "or", "and not"]))
def test_pruning_changes_no_result(study, plain, join, source, terms, both):
    query = (
        f"select count(*) n, sum(t.x) x, count(p.cohort) p from {source} t {join} "
        "(select * from patients where patient_id <> '003') p on t.cohort = p.cohort and t.patient_id = p.patient_id "
        f"where {terms[0]} {both} {terms[1]}"
    )
    assert study.sql(query).to_dicts() == plain.sql(query).to_pylist()


@pytest.fixture(scope="module")
def one_patient(study, tmp_path_factory):
    """Only the files of east's patient 001 are left."""
    store = copy_of(study, tmp_path_factory.mktemp("one"))
    for path in files_of(store, lambda record: not record.slide_id.startswith("s1-")):
        path.unlink()
    return store


@pytest.mark.parametrize(
    "rest",
    [
        "tiles where patient_id = '001'",
        "tiles t where t.slide_id like 's1-%' and ink = 0",
        f"tiles join patients {USING} where cohort = 'east' and age = 15",
        f"patients p join tiles {USING} where msistatus = 'MSI-H' and p.patient_id < '005'",
        f"tiles left join patients {USING} where age = '15'",
        "tiles t, slides s, patients p where t.slide_id = s.slide_id and s.patient_id = p.patient_id and age = '15'",
        "tiles join slides s using (cohort, slide_id) join patients p on p.patient_id = s.patient_id where age = '15'",
        "tiles where patient_id in (select patient_id from patients where age = '15')",
        "tiles where patient_id = (select min(patient_id) from slides where stain = 'ihc')",
        "tiles where slide_id = 's1-0' and x >= (select min(x) from tiles where slide_id = 's1-1')",
    ],
)
def test_filters_open_only_the_files_that_they_need(study, one_patient, rest):
    query = f"select count(a), sum(x) from {rest}"
    assert one_patient.sql(query).equals(study.sql(query)) and study.sql(query)[0, 0] > 100


def test_counts_open_no_file_and_a_missing_one_is_named(study, one_patient):
    counted = one_patient.sql("select slide_id, count(*) n from tiles group by 1 order by 1")
    assert counted.equals(
        study.sql("select slide_id, sum(tiles) n from features where model = 'a' group by 1 order by 1")
    )
    with pytest.raises(MissingDataError, match="is gone"):
        one_patient.sql("select count(a) from tiles")


def test_vector_functions_agree_with_numpy(study):
    bags = study.cohort("east").bags("a+b")
    mean = "select mean_vector(array_concat(a, b)) from tiles where cohort = 'east'"
    means = study.sql(f"{mean} group by patient_id order by patient_id")
    np.testing.assert_allclose(means.to_series().to_list(), [b.vectors.astype(float).mean(0) for b in bags], atol=1e-6)
    vectors = bags[2].vectors[:, :160].astype(float)
    distances = study.sql("select cosine_distance(a, $v) from tiles where slide_id = 's2-0'", {"v": vectors[0]})
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(distances.to_series(), 1 - unit @ unit[0], atol=1e-9)


def test_slides_that_lack_a_model_are_named(study, caplog):
    assert len(study.sql("select mean_vector(b) from tiles group by cohort")) == 2
    assert "b is missing for 2 slides (west/it's, west/s7-0)" in caplog.text
    with pytest.raises(QueryError, match=r"west/s7-0.*short vector"):
        study.sql("select array_concat(a, b) from tiles")
    assert study.sql("select min(array_length(array_concat(a, b))) from tiles where b is not null").item() == 165


@pytest.mark.parametrize(
    "query",
    [
        "select * from slides where patient_id = 7",
        "select * from slides where patient_id = $1",
        "select * from tiles where patient_id in (7, '8')",
        "select * from slides where upper(patient_id) between 7.0 and 8",
        "select case patient_id when 7 then 1 end from slides",
        "select count(*) filter (where patient_id > 3) from slides",
        "select * from slides where 7 in (select patient_id from patients)",
        "select * from slides where 7 = (select max(patient_id) from patients)",
        "select * from slides s where exists (select 1 from features f where f.tiles = s.patient_id)",
        "select * from slides s join features f on f.tiles = s.patient_id",
        "select cast(patient_id as int) patient_id from slides where patient_id = 7",
        "select * from features where dim = '3'",
        "select * from patients where age > 50",
    ],
)
def test_text_is_never_compared_with_a_number(study, query):
    with pytest.raises(QueryError, match=r"is text.*compares it with a number"):
        study.sql(query, [7])


def test_a_cast_that_the_query_asks_for_is_allowed(study):
    assert study.sql("select count(*) from patients where cast(patient_id as int) = 7.0").item() == 3
    assert study.sql("select count(*) from patients where try_cast(age as double) > 50").item() == 3
    assert study.sql("select count(*) from patients where age = 'CAST(age AS Int64)' or length(age) > 2.5").item() == 1


def test_the_cohorts_queried_decide_what_is_a_number(study):
    assert study.sql("select avg(age) from patients where cohort = $1 and age > 9", ["east"]).item() == 45
    assert study.sql(f"select max(age) from slides s join patients {USING} where s.cohort in ('east')").item() == 75
    assert study.sql("select age from patients where cohort <> 'east'")["age"].to_list() == [">89", "40"]
    with pytest.raises(QueryError, match="'>89' in cohort west"):
        study.sql("select * from patients where cohort = 'east' or age > 9")


@pytest.mark.parametrize(
    "query",
    [
        "copy (select 1) to '{folder}/out.csv'",
        "explain analyze copy (select 1) to '{folder}/out.csv'",
        "create external table t stored as csv location '{folder}/in.csv'",
        "select * from '{folder}/in.csv'",
        "select * from read_csv('{folder}/in.csv')",
        "select * into other from slides",
        "delete from slides",
        "drop table slides",
        "set datafusion.execution.batch_size = 1",
        "select 1; select 2",
    ],
)
def test_it_neither_writes_nor_reads_other_files(study, tmp_path, query):
    (tmp_path / "in.csv").write_text("a\n1\n")
    with pytest.raises(QueryError, match=r"read-only|no other files"):
        study.sql(query.format(folder=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_the_memory_limit_spills_or_refuses(study, tmp_path):
    numbers = "select value from range(4000000)"
    assert study.sql(f"{numbers} order by value desc", output=tmp_path / "all.parquet", memory_gb=0.025) == 4_000_000
    assert pl.read_parquet(tmp_path / "all.parquet")["value"].is_sorted(descending=True)
    for query in (numbers, f"select count(*) from ({numbers}) a join ({numbers}) b using (value)"):
        with pytest.raises(QueryError, match=r"memory limit of 10.0 MB"):
            study.sql(query, memory_gb=0.01)


def test_every_format_holds_the_same_rows(study, cli, tmp_path):
    query, store = "select patient_id, x, kind, b from tiles where patient_id = '007'", study.bank.location
    expected = study.sql(query)
    assert pl.DataFrame(pa.Table.from_batches(study.sql(query, format="batches"))).equals(expected)
    cli("sql", store, query, "--output", tmp_path / "rows.parquet")
    assert pl.read_parquet(tmp_path / "rows.parquet").equals(expected)
    objects = json.loads(cli("sql", store, query, "--format", "json").stdout)
    assert pl.DataFrame(objects).cast(expected.schema).equals(expected)
    rows = list(csv.DictReader(io.StringIO(cli("sql", store, "-", input=query).stdout)))
    assert [(row["patient_id"], json.loads(row["b"] or "null")) for row in rows] == [("007", o["b"]) for o in objects]
    assert cli("sql", store, f"{query} and false").stdout == "patient_id,x,kind,b\n"
    assert cli("sql", store, "select '=1+1' a, '-' b").stdout == "a,b\n'=1+1,-\n"
    assert cli("sql", store, "select a from tiles limit 1", "--format", "table").stdout.endswith(", ... 160 values]\n")


def test_a_failed_query_leaves_the_output_file_alone(study, cli, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    failing = "select 1 / (20000 - value) from range(30000)"
    assert "Divide by zero" in cli("sql", study.bank.location, failing, "-o", tmp_path / "out.csv", status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_command_ends_quietly_when_its_reader_stops(study):
    command = [sys.executable, "-m", "tilebank", "sql", study.bank.location, "select * from tiles order by x"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"cohort,")
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() in (0, 1)


def test_the_mean_of_no_vectors_is_null(study):
    assert study.sql("select mean_vector(a) from tiles where x < 0").item() is None
    query = "select mean_vector(c) m, cosine_distance(mean_vector(c), [1, 0, 0]) from tiles group by cohort"
    east, west = study.sql(f"{query} order by cohort").rows()
    assert len(east[0]) == 3 and west == (None, None)
    assert study.sql("select nullif(mean_vector(c), []) from tiles where cohort = 'west'").item() is None


@pytest.mark.parametrize(
    "query",
    [
        "select h[1] * h[2] from tiles",
        "select t.h[1:2][1] * T.H[1 + 1] from tiles t",
        "select v[1] * array_max(v) from (select h as v from tiles)",
        "select array_concat(h, h)[3] * array_element(h, 2) from tiles",
        "select max(v * 301) - 301 from (select unnest(h) v from tiles)",
    ],
)
def test_float16_values_are_calculated_with_as_float(store, query):
    add(store, "p", model="h", xy=lattice(1), vectors=np.float16([[300, 301]]))
    assert store.sql(query).item() == 300 * 301
