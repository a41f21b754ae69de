import random
from collections import Counter
from datetime import date, datetime, timedelta

import polars as pl
import pytest

from tests.fuzzing import mutated, rounds
from tests.ingest.labels.test_labels import column, fill
from tilebank.dates import ORDERS, read_dates
from tilebank.errors import InputError, QueryError
from tilebank.ingest.tables.rewritten_ids import NumberIds
from tilebank.store.write.labels import merge_labels

DAYS = {"a": date(2019, 3, 24), "b": date(2020, 11, 3), "c": date(2018, 7, 21), "d": date(2020, 1, 1)}
STYLES = [
    *("%d.%m.%Y", "%d/%m/%Y", "%-m/%-d/%Y", "%d-%b-%Y", "%Y/%-m/%-d", "%Y-%m-%d", "%B %-d, %Y", "%d%b%Y", "%Y-%-m-%-d"),
    *("%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00Z", "%-m/%-d/%Y 12:00 AM", "%-d. %-m. %Y 0:00"),
    *("%A, %B %-d, %Y", "%a, %d %b %Y", "%a %d/%m/%Y", "%d %m %Y", "%Y年%-m月%-d日", "%Y년 %-m월 %-d일"),
]


def as_typed(store, cohort="c", **labels):
    """Store labels as release 0.2.0 did, with dates as they are written."""
    fill(store, {id: id for id in DAYS}, cohort)
    rows = {id: {name: values[at] for name, values in labels.items()} for at, id in enumerate(DAYS)}
    store.bank.commit(lambda now: merge_labels(now, cohort, "patient", labels, rows, Counter()), "labels")
    return store


def loaded(store, cohort="c", dates=None, **labels):
    fill(store, {id: id for id in DAYS}, cohort)
    store.add_labels(pl.DataFrame({"patient": list(DAYS)} | labels), cohort=cohort, dates=dates)
    return store


def written(style, later=0):
    return [(day + timedelta(later)).strftime(style) for day in DAYS.values()]


def who(store, clause, params=None):
    return "".join(store.sql(f"select patient_id from patients {clause}", params)["patient_id"])


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_same_days(style):
    rng = random.Random(style)
    days = [date(1900, 1, 1) + timedelta(rng.randrange(50_000)) for _ in range(100)]
    assert read_dates(day.strftime(style) for day in days).iso == {day.strftime(style): str(day) for day in days}


@pytest.mark.parametrize(
    "values", ["1.2.3 2.0.1", "T1/N0/M0 pT2a", "C18.7 8140/3", "1/2 3/4", "1.5 20190324", "may dec"]
)
def test_codes_are_no_dates(values):
    assert read_dates(values.split()) is None


@pytest.mark.parametrize("put", [loaded, as_typed])
@pytest.mark.parametrize("style", ["%d.%m.%Y", "%-m/%-d/%Y", "%Y-%m-%d", "%Y-%m-%dT00:00:00"])
def test_dates_compare_sort_and_subtract(store, put, style):
    put(store, seen=written(style), died=written("%d-%b-%Y", 400))
    assert who(store, "where seen >= '2020-01-01'") == who(store, "where seen > $1", ["31.12.2019"]) == "bd"
    assert who(store, "where seen <= date '2020-01-01' order by seen") == "cad"
    assert who(store, "where seen = '2020-01-01' or seen in ('24 Mar 2019')") == "ad"
    assert who(store, "where died - seen = 400 and seen - '2020-01-01' < 0 and seen < died") == "ac"
    assert who(store, "where seen + interval '1 year' > $1", [date(2021, 1, 1)]) == "b"
    assert store.sql("select min(seen), max(seen) from patients").row(0) == ("2018-07-21", "2020-11-03")
    assert store.sql("select max(seen) - min(seen) from patients").item() == (DAYS["b"] - DAYS["c"]).days
    assert "".join(store.sql("select * from (select seen as s, patient_id from patients) order by 1")[:, 1]) == "cadb"
    assert store.cohort().where("seen between '2019-01-01' and '2020-06-01'").patients["patient_id"].to_list() == [
        "a",
        "d",
    ]
    store.derive("days", "died - seen", cohort="c")
    store.derive("recent", "date_part('year', seen) >= 2020", cohort="c")
    assert set(column(store, "days").values()) == {400} and list(column(store, "recent").values()) == [0, 1, 0, 1]


def test_times_order_a_day_and_a_difference_is_in_days(store):
    loaded(store, seen=["24.03.2019 9:05", "24.03.2019 14:30", "24.03.2019", "25.03.2019 0:01"])
    assert who(store, "order by seen") == "cabd" and who(store, "where seen > '2019-03-24T10:00'") == "bd"
    assert who(store, "where seen - date '2019-03-24' = 1") == "d"
    store.derive("wait", "max(seen) over () - min(seen) over ()", cohort="c")
    assert column(store, "wait")["a"] == pytest.approx(1 + 1 / 1440)


def test_frames_and_cohorts_may_differ_in_style(store):
    as_typed(as_typed(store, "de", seen=written("%d/%m/%Y")), "us", seen=written("%m/%d/%Y"))
    loaded(store, "frame", seen=[datetime(day.year, day.month, day.day) for day in DAYS.values()])
    assert who(store, "where seen > '2020-01-01'") == "bbb"
    assert store.sql("select count(*) from patients group by seen")[:, 0].to_list() == [3] * 4


def test_queries_on_the_text_go_on_working(store):
    as_typed(store, iso=written("%Y-%m-%d"), seen=written("%d.%m.%Y"))
    assert who(store, "where iso like '2020%' and iso >= '2020-02' and substr(iso, 1, 4) = '2020'") == "b"
    assert who(store, "where substr(seen, 7, 4) = '2020' and seen <> '03.11.2020'") == "d"
    assert who(store, "order by to_date(seen, '%d.%m.%Y')") == who(store, "order by cast(iso as date)") == "cadb"
    assert column(store, "iso")["a"] == "2019-03-24" and column(store, "seen")["a"] == "24.03.2019"
    with pytest.raises(QueryError, match="both as a date and as the text"):
        who(store, "where seen like '%2020' order by seen")


@pytest.mark.parametrize("put", [loaded, as_typed])
@pytest.mark.parametrize(
    ("values", "order", "expected"),
    [
        (["01/02/2020", "02/01/2020", "05/05/2019", "03/04/2021"], "dmy", "cbad"),
        (["01/02/2020", "02/01/2020", "05/05/2019", "03/04/2021"], "mdy", "cabd"),
        (["24.03.19", "03.11.20", "21.07.68", "01.01.20"], "dmy", "cadb"),
        (["24-Mar-19", "03-Nov-20", "21-Jul-18", "01-Jan-20"], "mdy", "cadb"),
    ],
)
def test_dates_in_doubt_are_refused_until_their_order_is_given(store, put, values, order, expected):
    put(store, seen=values)
    for clause in "order by seen", "where seen = '2020-02-01'", "where seen - 1 is null", "where seen > '2020'":
        with pytest.raises(QueryError, match="--dates dmy"):
            who(store, clause)
    with pytest.raises(QueryError, match="--dates dmy"):
        store.derive("span", "max(seen) over () - min(seen) over ()", cohort="c")
    assert store.sql("select * from patients where seen is not null order by patient_id")["seen"].to_list() == values
    assert who(store, f"where seen = '{values[0]}'") == "a"
    assert who(loaded(store, dates=order, seen=values), "order by seen") == expected


def test_one_file_never_settles_the_order_of_another(store):
    loaded(store, seen=["24/03/2019", None, None, None])
    loaded(store, seen=[None, "03/04/2019", None, None])
    with pytest.raises(QueryError, match="'03/04/2019' could have its day or its month first"):
        who(store, "order by seen")
    with pytest.raises(InputError, match="row 2: seen is '3/24/2019', which is no date in the order dmy"):
        loaded(store, dates="dmy", seen=["1/2/2019", "3/24/2019", None, None])


def test_a_word_among_dates_and_a_date_in_doubt_in_the_query_are_refused(store):
    loaded(store, seen=[*written("%d.%m.%Y")[:3], "pending"], died=written("%d.%m.%Y"))
    with pytest.raises(QueryError, match="'pending' in cohort c, which is no date"):
        who(store, "where seen >= '2020-01-01'")
    assert who(store, "where try_cast(seen as date) >= '2020-01-01'") == "b"
    assert who(store, "where seen <> 'pending' and seen >= '2020-01-01'") == "b"
    with pytest.raises(QueryError, match="Write it as YYYY-MM-DD"):
        who(store, "where died > '01.02.2020'")


@pytest.mark.parametrize(
    "values",
    [
        *(written(style) for style in ("%m/%Y", "%b %Y", "%b-%y")),
        ["24 mars 2019", "3 novembre 2020", "21 juil. 2018", "1er janvier 2020"],
        ["24-mar-2019", "03-abr-2020", "21 de julio de 2018", "01-ene-2020"],
    ],
)
def test_dates_that_are_not_read_are_never_compared_as_text(store, values):
    loaded(store, seen=values)
    for clause in "where seen >= '2020-01-01'", "order by seen":
        with pytest.raises(QueryError, match="no date such as 2019-03-24"):
            who(store, clause)
    assert who(store, f"where seen = '{values[1]}'") == "b" and who(store, "where seen like '%18'") == "c"
    assert store.sql("select seen, count(*) from patients group by seen").height == 4


def test_any_label_that_is_held_against_a_date_is_read_as_dates(store):
    loaded(store, seen=["24.03.2021", "pending", "lost", "n.d."], quarter=["Q1 2019", "Q4 2020", "Q3 2018", "Q1 2020"])
    for clause in "seen >= '2020-01-01'", "'2020-01-01' < quarter", "quarter between '2020' and '2021-01-01'":
        with pytest.raises(QueryError, match="no date such as 2019-03-24"):
            who(store, f"where {clause}")
    with pytest.raises(QueryError, match="no date such as 2019-03-24"):
        who(store, "where quarter > $1", ["2020-01-01"])
    assert who(store, "where try_cast(seen as date) >= '2020-01-01'") == "a"
    assert who(store, "where quarter >= 'Q2' order by seen") == "cb"


@pytest.mark.parametrize("bound", ["20200101", "01/2020", "Jan 2020"])
def test_dates_are_not_compared_with_other_text(store, bound):
    loaded(store, seen=written("%d.%m.%Y"))
    with pytest.raises(QueryError, match="Write it as YYYY-MM-DD"):
        who(store, f"where seen >= '{bound}'")
    assert who(store, "where seen >= '2020'") == who(store, "where seen >= '2020-01'") == "bd"


def test_a_pseudonymised_share_refuses_dates(store, tmp_path):
    loaded(store, seen=written("%d%b%Y 10:15"))
    with pytest.raises(InputError, match="exact dates"):
        store.share(tmp_path / "share", cohort="c", model="m", labels=["seen"], pseudonym_key=tmp_path / "key")


def test_no_text_breaks_the_reading_of_dates_or_ids():
    numbers = ["007", "1.10", "12E3", "1.23457E+11", "1,234,567", "1234567890123450000"]
    for _, rng in rounds(500):
        texts = [*written(rng.choice(STYLES)), rng.choice(numbers)]
        texts = [mutated(text.encode(), rng).decode(errors="replace") if rng.random() < 0.4 else text for text in texts]
        if dates := read_dates(texts, rng.choice([None, *ORDERS])):
            assert sorted([*dates.iso, *dates.doubtful, *dates.misfits, *dates.words]) == sorted(set(texts))
            assert sorted(dates.iso.values()) == sorted(dates.iso.values(), key=datetime.fromisoformat)
        assert set(NumberIds([*numbers, texts[-1][::-1]]).match(texts)[0]) <= set(texts)
