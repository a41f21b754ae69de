"""A patient's label describes their tumour, so normal tissue stays out of its bags unless it is asked for."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import tilebank
from tests.query.makers import add
from tilebank.errors import QueryError
from tilebank.evaluate.experiment.for_training import plan_training
from tilebank.evaluate.options import TrainOptions
from tilebank.names import SAMPLE_CODE
from tilebank.query.labels.sample_kinds import kind_in_words

PATIENTS = [f"TCGA-ZZ-{n:04}" for n in range(13)]
# Odd patients also gave normal tissue, and the last gave nothing else.
TUMORS = {f"{patient}-01A-01-TS1" for patient in PATIENTS[:-1]}
NORMALS = {f"{patient}-11A-01-TS1" for patient in [*PATIENTS[1::2], PATIENTS[-1]]}
TRAIN = {"cohort": "x", "label": "msi", "model": "a", "folds": 2, "aggregator": "mean", "epochs": 1}


def fill(store, slides, cohort="x"):
    with store.batch():
        for slide in sorted(slides):
            add(store, slide[:12], slide, cohort=cohort)
    store.add_labels(pl.DataFrame({"patient_id": PATIENTS, "msi": ["MSI"] * 6 + ["MSS"] * 7}), cohort=cohort)
    return store


@pytest.fixture(scope="module")
def tcga(tmp_path_factory):
    store = fill(tilebank.open(tmp_path_factory.mktemp("normal") / "s.bank", create=True), TUMORS | NORMALS)
    fill(store, TUMORS | NORMALS, "away")
    slides = sorted(TUMORS | NORMALS)
    labels = {"slide_id": slides, "is_tumor": [int(slide in TUMORS) for slide in slides], "stain": "he"}
    store.add_labels(pl.DataFrame(labels), cohort="x")
    return store


def slides_of(bags):
    return {piece.slide_id for bag in bags.pieces for piece in bag}


def test_a_barcode_tells_the_kind(store):
    kinds = {
        "TCGA-AA-0001-01Z-00-DX1.6b0a3c1e": "tumor",
        "TCGA-AA-0001-06A": "tumor",
        "TCGA-AA-0001-09": "tumor",
        "TCGA-AA-0001-10A-01-TS1": "normal",
        "tcga-aa-0001-11b-01-bs1": "normal",
        "TCGA.AA.0001.19A": "normal",
        "scan_TCGA_AA_0001_11A": "normal",
        "TARGET-40-0A4HLD-11A-01": "normal",
        "TCGA-AA-0001-20A": "control",
        **dict.fromkeys(["TCGA-AA-0001", "TCGA-AA-0001_11", "TCGA-AA-0001-110", "TCGA-AA-0001-50A", "C3L-00001-26"]),
    }
    with store.batch():
        for slide in kinds:
            add(store, "p", slide)
    assert dict(store.sql("select slide_id, sample_kind from slides").rows()) == kinds


@pytest.mark.parametrize(
    "kind, texts",
    [
        ("normal", "Solid Tissue Normal|NORMAL|normal_tissue|NAT|non-tumour|Tumor Adjacent Normal|normal control"),
        ("tumor", "Primary Tumor|Tumour|tumor_tissue|Metastatic|Recurrent Tumor"),
        (None, "Abnormal|Normal-like|Peritumoral|Primary Tumor, Solid Tissue Normal|FFPE|colon"),
    ],
)
def test_a_sample_sheets_words(kind, texts):
    assert {text: kind_in_words(text) for text in texts.split("|")} == dict.fromkeys(texts.split("|"), kind)


def test_a_patients_label_leaves_normal_slides_out_and_counts_them(tcga, caplog):
    cohort = tcga.cohort("x")
    assert slides_of(cohort.bags("a", label="msi")) == TUMORS
    assert "7 slides of normal tissue, and 1 patient with no other" in caplog.text
    assert slides_of(cohort.bags("a", label="msi", per="slide")) == TUMORS
    assert set(cohort.tiles("a", "msi").frame["slide_id"]) == TUMORS
    pooled, tumors = cohort.pooled("a", "msi"), cohort.keep(pl.DataFrame({"slide_id": sorted(TUMORS)})).pooled("a")
    np.testing.assert_array_equal(pooled.vectors, tumors.vectors)
    assert pooled.frame["patient_id"].to_list() == PATIENTS[:-1]


def test_they_stay_without_a_patients_label_or_when_asked_for(tcga):
    cohort, one = tcga.cohort("x"), min(NORMALS)
    assert slides_of(cohort.bags("a")) == slides_of(cohort.bags("a", label="is_tumor", per="slide")) == TUMORS | NORMALS
    for chosen, expected in [
        (cohort.where("sample_kind in ('tumor', 'normal')"), TUMORS | NORMALS),
        (cohort.where("sample_kind = 'normal'").subsample(7), NORMALS),
        (cohort.where("slide_id like '%-11A-%'"), NORMALS),
        (cohort.where(f"is_tumor = 1 or slide_id = '{one}'"), TUMORS | {one}),
        (cohort.where("is_tumor = 1 or slide_id = $1", [one]), TUMORS | {one}),
        (cohort.keep(cohort.ids), TUMORS | NORMALS),
        (cohort.keep(PATIENTS), TUMORS),
        (cohort.where("stain = 'he' and slide_id like '%TS1'"), TUMORS),
        (cohort.split("stain")["he"], TUMORS),
    ]:
        assert slides_of(chosen.bags("a", label="msi")) == expected, chosen.steps
    with pytest.raises(QueryError, match="name sample_kind"):
        cohort.keep(PATIENTS[-1:]).bags("a", label="msi")


@pytest.mark.parametrize("column, normal", [("Sample Type", "Solid Tissue Normal"), ("sample_kind", "normal")])
def test_a_table_states_the_kind_for_other_cohorts(store, column, normal):
    for slide in "abc":
        add(store, "p", slide)
    store.add_labels(pl.DataFrame({"slide_id": ["a", "b"], column: ["Primary Tumor", normal]}), cohort="x")
    store.add_labels(pl.DataFrame({"patient_id": ["p"], "msi": ["MSI"]}), cohort="x")
    assert store.sql("select slide_id from slides where sample_kind = 'normal'").rows() == [("b",)]
    assert slides_of(store.cohort("x").bags("a", label="msi")) == {"a", "c"}
    asked = store.cohort("x").where(f"{column.replace(' ', '_')} is not null")
    assert slides_of(asked.bags("a", label="msi")) == {"a", "b"}


@pytest.mark.parametrize("key, ids", [("patient_id", PATIENTS), ("slide_id", sorted(TUMORS | NORMALS))])
def test_a_label_of_the_same_name_keeps_its_values(store, key, ids):
    fill(store, TUMORS | NORMALS).add_labels(pl.DataFrame({key: ids, "sample_kind": "biopsy"}), cohort="x")
    query = "select distinct sample_kind from slides join patients using (cohort, patient_id)"
    assert store.sql(query).rows() == [("biopsy",)]
    assert slides_of(store.cohort("x").where("sample_kind = 'biopsy'").bags("a", label="msi")) == TUMORS


def test_tumor_against_normal_keeps_them_even_as_a_patients_label(store):
    slides = sorted(TUMORS | NORMALS)
    with store.batch():
        for slide in slides:
            add(store, slide)
    labels = {
        "y": [int(slide in TUMORS) for slide in slides],
        "diagnosis": ["Normal" if slide in NORMALS else f"type {n % 2}" for n, slide in enumerate(slides)],
        "pam50": ["Normal" if slide in NORMALS or n == 0 else "Basal" for n, slide in enumerate(slides)],
    }
    store.add_labels(pl.DataFrame({"patient_id": slides, **labels}), cohort="x")
    assert [len(store.cohort("x").bags("a", label=label)) for label in labels] == [19, 19, 12]


def test_a_label_may_be_derived_from_the_kind(store):
    fill(store, TUMORS | NORMALS).derive_label("sample_type", "upper(sample_kind)", cohort="x")
    assert slides_of(store.cohort("x").where("sample_type = 'NORMAL'").bags("a", label="msi")) == NORMALS


def test_a_derived_label_may_take_the_name(store):
    fill(store, TUMORS | NORMALS).derive_label("sample_kind", "lower(msi)", cohort="x")
    assert set(store.cohort("x").patients["sample_kind"]) == {"msi", "mss"}


def test_training_is_that_of_a_store_without_them(tcga, store, tmp_path):
    run = tcga.train(**TRAIN, out=tmp_path / "a")
    clean = fill(store, TUMORS).train(**TRAIN, out=tmp_path / "b")
    assert_frame_equal(run.predictions(), clean.predictions())
    counts = run.record["cohorts"]["x"]
    assert (counts["left_out"], counts["slides_left_out"]) == ({"normal tissue": 1}, {"normal tissue": 6})
    assert set(run.left_out["slide_id"]) == NORMALS
    options = TrainOptions(**TRAIN, where="patient_id not like '%1'", test="away", out="")
    tested = plan_training(tcga.bank.snapshot, options).participants[1]
    assert set(tested.slides["slide_id"]) == {slide for slide in TUMORS if slide[11] == "1"}


def test_a_run_predicts_as_it_was_trained(tcga, tmp_path):
    def patients(run, **options):
        return len(tcga.predict(run, cohort="away", **options))

    run = tcga.train(**TRAIN, where="sample_kind = 'tumor'", out=tmp_path / "a")
    assert (patients(run), patients(run, where="sample_kind is not null")) == (12, 13)
    assert patients(tcga.train(**TRAIN, where="sample_kind is not null", out=tmp_path / "b")) == 13
    older = {key: value for key, value in run.record.items() if key not in ("files", "checksum", "normal_tissue")}
    (run.path / "run.json").write_text(json.dumps(older))
    assert patients(run.path) == 13


@pytest.mark.parametrize("per", ["patient", "tile"])
def test_a_probe_is_that_of_a_store_without_them(tcga, store, tmp_path, per):
    options = {"cohort": "x", "label": "msi", "models": "a", "folds": 2, "seeds": 1, "per": per}
    tcga.probe(**options, out=tmp_path / "a")
    fill(store, TUMORS).probe(**options, out=tmp_path / "b")
    assert (tmp_path / "a/predictions.csv").read_text() == (tmp_path / "b/predictions.csv").read_text()
    counts = json.loads((tmp_path / "a/run.json").read_text())["cohorts"]["x"]
    assert (counts["left_out"], counts["slides_left_out"]) == ({"normal tissue": 1}, {"normal tissue": 6})


def test_a_study_counts_them(tcga, cli, tmp_path):
    (tmp_path / "s.toml").write_text(
        'models = ["a"]\naggregators = ["mean"]\nprobes = ["logistic"]\nfolds = 2\nfewest_cases = 2\n'
        '[[task]]\ncohort = "x"\nlabel = "msi"\n'
    )
    said = cli("benchmark", tcga.bank.location, tmp_path / "s.toml", "--out", tmp_path / "out", "--dry-run").stderr
    assert "x: 12 patients, 12 slides" in said and "normal tissue: 6" in said


@pytest.mark.parametrize(
    "labels, expected",
    [(["msi", "stain"], TUMORS), (["msi", "is_tumor"], TUMORS | NORMALS), (["stain"], TUMORS | NORMALS)],
)
def test_an_export_with_a_patients_label(tcga, tmp_path, labels, expected):
    files = tcga.export(tmp_path / "out", model="a", format="parquet", cohort="x", labels=labels)
    assert set(files["slide_id"]) == expected


def test_the_kind_travels_under_pseudonyms(tcga, tmp_path):
    shared = tcga.share(tmp_path / "share", cohort="x", labels="msi", pseudonym_key=tmp_path / "key")
    assert shared.labels == tcga.share(tmp_path / "share").labels == ["msi", "sample_kind", "site"]
    partner = tilebank.open(tmp_path / "share").cohort("x")
    assert len(partner.ids) == 19 and len(slides_of(partner.bags("a", label="msi"))) == 12


def test_the_real_colorectal_slide_table(data):
    rows = pl.read_csv(data / "tables" / "TCGA-CRC-DX_SLIDE.csv").unique("FILENAME").sort("FILENAME")
    normal = {name for name in rows["FILENAME"] if name.split("-")[3][0] == "1"}
    kinds = rows["FILENAME"].str.extract(SAMPLE_CODE)
    assert set(rows["FILENAME"].filter(kinds == "11")) == normal and len(normal) == 133 and not kinds.null_count()


def test_a_patients_value_stays_off_normal_tissue_when_another_table_gives_the_label_by_slide(store):
    fill(store, TUMORS | NORMALS)
    add(store, "p", "biopsy", cohort="own")
    store.add_labels(pl.DataFrame({"slide_id": ["biopsy"], "msi": ["MSS"]}), cohort="own")
    assert store.cohort("x").level("msi") == "slide"
    assert slides_of(store.cohort("x").bags("a", label="msi")) == TUMORS
    assert set(store.cohort("x").described_by("msi").ids["slide_id"]) == TUMORS
