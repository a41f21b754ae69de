"""Which labels a share under pseudonyms refuses."""

import random
import uuid
from datetime import date, timedelta

import polars as pl
import pytest

from tests.store.makers import add
from tilebank.errors import InputError
from tilebank.exchange.identifiers import identifier_kind
from tilebank.ingest.tables.read import read_table
from tilebank.names import identifier, person


def day(draw):
    return date(1940, 1, 1) + timedelta(draw.randrange(20_000))


def word(draw):
    return "".join(draw.choices("aeioubdklmnrst", k=7)).title()


# Synthetic labels: how a value is drawn, and from how many patients on it must be refused.
IDENTIFIERS = {
    "ref": (lambda draw: str(uuid.UUID(int=draw.getrandbits(128))).upper(), 1),
    "lab": (lambda draw: f"S21-{draw.randrange(99_999):05}", 1),
    "born": (lambda draw: day(draw).isoformat(), 1),
    "seen": (lambda draw: f"{day(draw):%d.%m.%Y}", 1),
    "cut": (lambda draw: f"{day(draw):%Y%m%d}", 1),
    "died": (lambda draw: f"{day(draw):%d %b %Y}", 1),
    "surgery_date": (lambda draw: str(draw.randrange(40_000, 45_000)), 1),
    "surname": (word, 1),
    "mrn": (lambda draw: str(draw.randrange(100, 9999)), 1),
    "who": (lambda draw: f"{word(draw)}, {word(draw)}", 3),
    "alias": (word, 6),
    "block": (lambda draw: f"{word(draw)[0]}-{draw.randrange(1000):03}", 3),
    "chart": (lambda draw: str(draw.randrange(10**7, 10**8)), 3),
}
FINDINGS = {
    "age": lambda draw: str(draw.randrange(30, 90)),
    "days_to_birth": lambda draw: str(-draw.randrange(10_000, 30_000)),
    "os": lambda draw: str(draw.randrange(5000)),
    "score": lambda draw: str(draw.gauss(0, 1)),
    "total_reads": lambda draw: str(draw.randrange(10**7, 10**8)),
    "psa": lambda draw: f"{draw.choice(['', '<', '>'])}{draw.random() * 40:.2f} ng/ml",
    "morphology": lambda draw: f"{draw.randrange(8140, 8146)}/3",
    "drug_name": lambda draw: draw.choice(["oxaliplatin", "irinotecan", "5-FU", "cetuximab"]),
    "platelets": lambda draw: f"{draw.choice([150, 210, 240, 310])}000",
    "site": lambda draw: draw.choice(["Left Colon", "Right Colon", "Sigmoid Colon", "Upper Rectum"]),
    "icd": lambda draw: f"C18.{draw.randrange(10)}",
    "ajcc": lambda draw: f"Stage {draw.choice(['I', 'II', 'III'])}{draw.choice('ABC')}",
    "stage": lambda draw: f"pT{draw.randrange(1, 5)}N{draw.randrange(3)}M0",
}


def kind(name, values):
    return identifier_kind(name, pl.DataFrame({"patient": range(len(values)), "value": values}))


@pytest.mark.parametrize("patients", [1, 2, 3, 4, 6, 8, 20, 500])
def test_identifiers_are_told_from_findings_at_any_size(patients):
    draw = random.Random(patients)
    for name, (value, least) in IDENTIFIERS.items():
        assert patients < least or kind(name, [value(draw) for _ in range(patients)]), name
    for name, value in FINDINGS.items():
        assert kind(name, [value(draw) for _ in range(patients)]) is None, name


@pytest.mark.parametrize("name, patients", [("operated", 2), ("date_of_birth", 8)])
def test_a_date_of_birth_or_of_a_few_patients_is_no_batchs(name, patients):
    rows = pl.DataFrame({"patient": [f"p{n}" for n in range(patients)], "value": "1961-03-24"})
    assert identifier_kind(name, rows) == "exact dates"


def test_batches_and_one_patients_many_slides_single_nobody_out():
    assert kind("scanned", ["2021-03-04", "2021-06-07"] * 10) is None
    assert identifier_kind("stain", pl.DataFrame({"patient": "p", "value": [f"CD{n}" for n in range(30)]})) is None


@pytest.mark.parametrize(
    ("file", "patient", "refused"),
    [
        ("TCGA-CRC-DX_CLINI.xlsx", "PATIENT", set()),
        ("gdc_lusc_clinical_old.tsv", "submitter_id", {"case_id"}),
        ("cbioportal_paad_data_clinical_patient.txt", "PATIENT_ID", {"OTHER_PATIENT_ID", "FORM_COMPLETION_DATE"}),
    ],
)
def test_real_tables_lose_only_their_identifiers(data, file, patient, refused):
    table = read_table(data / "tables" / file)
    columns = set(table.frame.columns) - {patient}
    assert {column for column in columns if kind(identifier(column), table.values(column))} == refused


@pytest.mark.parametrize("patients", [3, 6, 11])
def test_a_few_patients_of_a_real_table_keep_their_findings(data, patients):
    table = read_table(data / "tables" / "gdc_lusc_clinical_old.tsv")
    columns = {column: table.values(column)[:patients] for column in table.frame.columns}
    assert {column for column, values in columns.items() if kind(column, values)} == {"case_id", "submitter_id"}


def test_a_share_of_one_patient_is_judged_by_the_whole_cohort(store, tmp_path):
    draw, patients = random.Random(0), [f"patient-{number:02}" for number in range(20)]
    add(store, "slide-a", patients[0])
    columns = {"who": IDENTIFIERS["who"][0], "ref": IDENTIFIERS["ref"][0], "os": FINDINGS["os"]}
    values = {name: [value(draw) for _ in patients] for name, value in columns.items()}
    store.add_labels(pl.DataFrame({"patient_id": patients, "twin": "tcga-aa-0001", **values}), cohort="c")
    for name in ("who", "ref", "twin"):
        with pytest.raises(InputError, match=f"label {name} holds"):
            store.share(tmp_path / "out", labels=name, pseudonym_key=tmp_path / "key")
    assert not (tmp_path / "out").exists()
    assert store.share(tmp_path / "out", labels="os", pseudonym_key=tmp_path / "key").labels == ["os"]
    assert store.share(tmp_path / "plain", labels="ref").labels == ["ref"]


def test_neither_a_copy_of_short_ids_nor_the_id_of_someone_who_stays_home_is_sent(store, tmp_path):
    patients = ["1041", "1042", "1043", "H-20417"]
    for patient in patients:
        add(store, f"s{patient}", patient)
    labels = {"copy": [*patients[:3], None], "control": ["H-20417", None, None, None], "age": ["61", "47", "70", "55"]}
    store.add_labels(pl.DataFrame({"patient_id": patients, **labels}), cohort="c", id_column="patient_id")
    options = {"where": "age > 60", "pseudonym_key": tmp_path / "key"}
    for name in "copy", "control":
        with pytest.raises(InputError, match=f"label {name} holds"):
            store.share(tmp_path / "out", labels=name, **options)
    assert store.share(tmp_path / "out", labels="age", **options).labels == ["age"]


def test_which_ids_are_one_person_everywhere():
    key = "01240896-3f3f-4bf9-9799-55c87bfacf36"
    spellings = {
        "TCGA-AA-0001": ["tcga-aa-0001", "TCGA.AA.0001", "TCGA-AA-0001-01A", f"TCGA-AA-0001-01Z-00-DX1.{key}"],
        "C3L-00001": ["c3l-00001", "C3L-00001-21"],
        "01BR001": ["01br001"],
        key: [key.upper()],
        None: ["1", "P-001", "TCGA-AA-00011", "C3L-000011", f"scan-{key}", ""],
    }
    assert {who: set(map(person, ids)) for who, ids in spellings.items()} == {who: {who} for who in spellings}
