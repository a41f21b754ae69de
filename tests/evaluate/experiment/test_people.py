"""One person, and one site, is on one side: across cohorts, in every command, and under pseudonyms."""

import re

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.store.makers import traces
from tilebank.errors import InputError, QueryError
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.runs.tables import read_csv
from tilebank.query.people import person_key

SITES = ("05", "22", "33", "44")
BARCODES = [f"TCGA-{SITES[n // 2 % 4]}-{n:04}" for n in range(24)]
QUICK = {"model": "m", "aggregator": "abmil", "epochs": 1, "bag_size": 2}


def fill(store, cohort, patients, slides=None, **labels):
    random = np.random.default_rng(list(cohort.encode()))
    with store.batch():
        for patient, slide in zip(patients, slides or patients, strict=True):
            names = {"cohort": cohort, "patient_id": patient, "slide_id": f"{slide}-{cohort}", "model": "m"}
            store.add(**names, vectors=random.normal(size=(1, 4)), xy=np.zeros((1, 2)), tile_um=256, recipe={"a": 1})
    coins = ["a", "b"] * (len(patients) // 2)
    store.add_labels(pl.DataFrame({"patient_id": patients, "coin": coins, **labels}), cohort=cohort)


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    """`ffpe` and `frozen` have the people 8 to 15 in common, as R spells them. `local` and `other` only have ids."""
    store = tilebank.open(tmp_path_factory.mktemp("people") / "s.bank", create=True)
    fill(store, "ffpe", BARCODES[:16])
    fill(store, "frozen", [barcode.lower().replace("-", ".") for barcode in BARCODES[8:]])
    fill(store, "local", list("123456"), person_id=[BARCODES[0], "x", "x", None, None, None])
    fill(store, "other", list("4567"))
    return store


def numbers(frame):
    return {int(patient[-4:]) for patient in frame["patient_id"]}


def test_a_barcode_tells_the_site(twice):
    query = "select site, count(*) from patients where cohort in ('ffpe', 'frozen') group by 1 order by 1"
    assert twice.sql(query).rows() == [(site, 8) for site in SITES]
    assert numbers(twice.cohort("ffpe").where("site = '05'").ids) == {0, 1, 8, 9}
    assert "site" not in twice.cohort("local").patients.columns


@pytest.mark.parametrize(
    ("own", "level", "expected"),
    [
        (["Mayo", None, None, None], "patient", ["Mayo", "05", "22", "22"]),
        (["Mayo", None, None, None], "slide", ["Mayo", "05", "22", "22"]),
        (["Left colon", None, None, None], "patient", ["Left colon", None, None, None]),
        (["A", "B", "A", None], "patient", ["A", "B", "A", None]),
    ],
)
def test_an_own_site_wins_and_barcodes_fill_its_gaps_if_it_is_of_their_kind(store, own, level, expected):
    fill(store, "a", BARCODES[:4])
    fill(store, "b", BARCODES[4:6])
    ids = store.cohort("a").ids[f"{level}_id"]
    store.add_labels(pl.DataFrame({ids.name: ids, "site": own}), cohort="a", level=level)
    assert store.cohort("a+b").labels("site")["site"].to_list() == [*expected, "33", "33"]
    if None in expected:
        with pytest.raises(QueryError, match="site is unknown for"):
            store.cohort("a+b").folds(2, group="site")
    else:
        assert store.cohort("a+b").groups("site")["group"].to_list() == [0, 0, 1, 1, 2, 2]


def test_a_label_can_be_derived_from_the_site_or_replace_it(store):
    fill(store, "a", BARCODES[:4])
    assert store.derive_label("first", "site = '05'", cohort="a").rows() == [(0, 2), (1, 2)]
    assert store.derive_label("site", "coin", cohort="a").rows() == [("a", 2), ("b", 2)]


def test_patients_without_a_site_are_left_out_and_a_cohort_without_is_one(store, cli, tmp_path):
    fill(store, "a", [*BARCODES[:8], "p", "q"])
    fill(store, "b", list("1234"))
    options = ["--cohort", "a+b", "--label", "coin", "--model", "m", "--group", "site", "--out", tmp_path / "run"]
    told = cli("probe", store.bank.location, *options, "--seeds", 1).stderr
    assert "no site: 2" in told and "Cohort b has no site" in told
    tested = read_csv(tmp_path / "run/folds.csv").filter(part="test")
    assert len(tested) == 12 and tested.filter(cohort="b")["fold"].n_unique() == 1


def test_who_is_one_person(twice):
    rows = pl.DataFrame(
        [("ffpe", BARCODES[0]), *(("local", n) for n in "1234"), ("other", "4")], ["cohort", "patient_id"], orient="row"
    )
    keys = person_key(rows, twice.bank.snapshot).to_list()
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4, 5]
    assert person_key(twice.cohort("ffpe+frozen").ids).n_unique() == 24


def test_a_slides_barcode_tells_the_person_and_the_site(store):
    fill(store, "a", BARCODES[:2])
    fill(store, "b", ["p", "q"], BARCODES[1:3])
    assert store.cohort("a+b").groups()["group"].to_list() == [0, 1, 1, 2]
    assert store.cohort("b").patients["site"].to_list() == ["05", "22"]


def test_folds_and_splits_keep_a_person_together(twice, caplog):
    pooled = twice.cohort("ffpe+frozen")
    assert all(not numbers(train.ids) & numbers(test.ids) for train, test in pooled.folds(4, "coin"))
    with pytest.raises(QueryError, match=r"8 patients on both sides: TCGA-05-0008 of cohort ffpe\+frozen"):
        pooled.split({"train": twice.cohort("ffpe"), "test": twice.cohort("frozen")})
    assert "in common" not in caplog.text
    twice.cohort("local+other").folds(2)
    assert "local, other have 3 patient ids in common (4, 5, 6)" in caplog.text


@pytest.mark.parametrize("how", ["default", "stamp", "probe"])
def test_pooled_runs_keep_a_person_together(twice, tmp_path, how):
    options = {"cohort": "ffpe+frozen", "label": "coin", "folds": 2, "out": tmp_path}
    twice.probe(models="m", seeds=1, **options) if how == "probe" else twice.train(**QUICK, preset=how, **options)
    sides = read_csv(tmp_path / ("folds.csv" if how == "probe" else "splits.csv"))
    assert len(sides) == 64 and sides.n_unique([pl.col("patient_id").str.tail(4), "fold", "part"]) == 48


def test_a_test_cohort_loses_those_who_were_trained_on(twice, tmp_path, caplog):
    options = {"cohort": "ffpe", "test": "frozen", "label": "coin", "folds": 2, "group": "site"}
    twice.probe(models="m", seeds=1, out=tmp_path / "probe", **options)
    twice.train(**QUICK, out=tmp_path / "train", **options)
    assert caplog.text.count("also a patient of ffpe: 8") == caplog.text.count("site with 8 test patients") == 2
    for run in "probe", "train":
        assert numbers(read_csv(tmp_path / run / "predictions.csv").filter(cohort="frozen")) == set(range(16, 24))
    scored = twice.predict(tmp_path / "train", cohort="frozen+local")
    assert numbers(scored.filter(cohort="frozen", folds=1)) == set(range(8, 16))
    assert scored.filter(cohort="local", folds=1)["patient_id"].to_list() == ["1"]

    elsewhere = tilebank.open(tmp_path / "elsewhere", create=True)
    fill(elsewhere, "c", BARCODES[14:18])
    assert numbers(elsewhere.predict(tmp_path / "train", cohort="c").filter(folds=1)) == {14, 15}
    with pytest.raises(InputError, match="Every patient of frozen is also in ffpe"):
        twice.train(**QUICK, out=tmp_path / "none", test_where="patient_id like '%000_'", **options)


def test_other_patients_are_other_people(twice):
    found = twice.similar(model="m", slide=f"{BARCODES[8]}-ffpe", k=100)
    assert len(found) == 40 and not found["patient_id"].str.ends_with("0008").any()


def test_sites_and_people_survive_pseudonyms(twice, tmp_path):
    def share(name):
        made = twice.share(tmp_path / name, cohort="ffpe+frozen", labels="coin", pseudonym_key=tmp_path / f"{name}.key")
        return made, tilebank.open(tmp_path / name)

    (made, shared), (_, another) = share("one"), share("two")
    assert made.labels == ["coin", "site"] and not traces(tmp_path / "one", "TCGA", "tcga", '"05"')
    assert not set(shared.cohort().patients["site"]) & set(another.cohort().patients["site"])
    assert share("one")[0].moved.slides == 0

    partner = tilebank.open(tmp_path / "partner", create=True)
    partner.pull(tmp_path / "one")
    rows = partner.cohort().patients.join(partner.cohort().groups(), on=["cohort", "patient_id"])
    real = made.ids.select(number=pl.col("patient_id").str.tail(4).cast(int), patient_id="shared_patient_id")
    rows = rows.join(real, on="patient_id")
    assert rows["group"].n_unique() == rows.n_unique(["group", "number"]) == 24
    assert rows["site"].n_unique() == rows.n_unique(["site", pl.col("number") // 2 % 4]) == 4
    shared.train(**QUICK, cohort="ffpe+frozen", label="coin", group="site", folds=2, out=tmp_path / "run")
    tested = read_csv(tmp_path / "run/splits.csv").filter(part="test").join(rows, on="patient_id")
    assert len(tested) == 32 and tested.n_unique(["site", "fold"]) == 4

    shared.probe(models="m", cohort="ffpe", label="coin", folds=2, seeds=1, out=tmp_path / "theirs")
    assert numbers(twice.predict(tmp_path / "theirs", cohort="frozen").filter(folds=1)) == set(range(8, 16))


@pytest.mark.parametrize("named", [(), ["site"]])
def test_an_own_site_is_shared_only_if_named(store, tmp_path, named):
    fill(store, "a", BARCODES[:4], site=["5", None, "Mayo", "Mayo"])
    store.share(tmp_path / "out", labels=named, pseudonym_key=tmp_path / "key")
    sites = tilebank.open(tmp_path / "out").cohort().patients["site"].sort()
    assert sites.unique_counts().to_list() == [2, 2]
    assert {site for site in sites if not site.startswith("site-")} == ({"Mayo"} if named else set())


def test_those_who_are_only_in_a_table_are_not_left_out_of_the_cohort(store):
    fill(store, "a", list("1234"))
    store.add_labels(pl.DataFrame({"patient_id": list("123567"), "grade": ["x"] * 6}), cohort="a")
    told = Participants.of(store.bank.snapshot, "a", labels={"label": "grade"}).labelled().summary()
    assert told.endswith("Left out: 1 patient (no label: 1). The labels also name 3 patients with no slide here.")


def test_a_site_by_slide_in_one_cohort_spoils_no_other(store, twice, tmp_path):
    fill(store, "a", BARCODES[:4])
    store.derive_label("first", "site = '05'", cohort="a")
    fill(store, "b", list("12"))
    store.add_labels(pl.DataFrame({"slide_id": ["1-b", "2-b"], "site": ["x", "y"]}), cohort="b", level="slide")
    assert store.cohort("a").patients["first"].to_list() == [1, 1, 0, 0]
    twice.share(tmp_path / "share", cohort="ffpe", pseudonym_key=tmp_path / "key")
    store.pull(tmp_path / "share")
    assert store.cohort("ffpe").groups("site")["group"].n_unique() == 4


def test_a_site_stays_text_in_a_plain_share(twice, tmp_path):
    twice.share(tmp_path / "share", cohort="ffpe", labels="site")
    assert set(tilebank.open(tmp_path / "share").cohort().patients["site"]) == set(SITES)


def test_a_run_knows_its_people_in_a_store_that_names_them_otherwise(store, tmp_path, caplog):
    fill(store, "home", list("abcdef"), person_id=[f"MRN{n}" for n in range(6)])
    run = store.train(**QUICK, cohort="home", label="coin", folds=2, out=tmp_path / "run")
    assert not traces(run.path, "MRN")
    elsewhere = tilebank.open(tmp_path / "elsewhere", create=True)
    fill(elsewhere, "away", list("wxyz"), person_id=["MRN0", "MRN7", None, "MRN5"])
    assert elsewhere.predict(run, cohort="away")["folds"].to_list() == [1, 2, 2, 1]
    assert re.search(r"On 4 labelled patients: auroc [\d.]+ \([\d.]+ to [\d.]+\)", caplog.text)


def test_every_count_and_figure_of_a_run_takes_a_person_once(store, tmp_path):
    for cohort in "ab":
        fill(store, cohort, [f"{cohort}{n}" for n in range(16)], person_id=list("abcdefghijklmnop"), age=range(16))
    run = store.train(**QUICK, cohort="a+b", label="coin", covariate="age", folds=2, out=tmp_path / "run")
    headline = run.summary.filter(metric="auroc")
    slides = run.table("covariates.csv").filter(metric="auroc", inputs="slides")
    assert slides["mean", "low", "high"].row(0) == pytest.approx(headline["mean", "low", "high"].row(0))
    assert headline["patients"].item() == 16 and "who are 16 different people" in tilebank.report(run.path).read_text()
