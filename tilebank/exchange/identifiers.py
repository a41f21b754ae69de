"""Telling a label that would undo a share's pseudonyms from one that describes the patient."""

import re

import polars as pl

from tilebank.errors import InputError
from tilebank.exchange.pseudonyms import is_site_token
from tilebank.exchange.transfer import TransferPlan
from tilebank.names import SHORTEST_TELLING_ID, UUID, person
from tilebank.query.cohort import Cohort
from tilebank.query.labels.catalog import SLIDE

# The fewer the patients, the likelier that findings differ for all of them, and the more the values' form must tell.
ENOUGH_FOR_ANY_TEXT = 12
ENOUGH_FOR_LONG_TEXT = 6
ENOUGH_FOR_NAMES_AND_CODES = 3
# More different days than this are not the dates of a few batches.
MAX_BATCH_DATES = 50

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_MONTH = r"(0?[1-9]|1[0-2])"
_YEAR = r"(19|20)\d\d"
_NAMED_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])\pL*\.?"
_DATE = "|".join(
    [
        rf"\b{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}(\b|T)",
        rf"\b({_DAY}[-/.]{_MONTH}|{_MONTH}[-/.]{_DAY})[-/.]({_YEAR}|\d\d)\b",
        rf"\b{_DAY}[-/. ]*{_NAMED_MONTH}[-/, ]*({_YEAR}|\d\d)\b",
        rf"\b{_NAMED_MONTH} {_DAY},? {_YEAR}\b",
        rf"^{_YEAR}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{{6}})?$",
    ]
)
_SPREADSHEET_DAY = r"^[1-4]\d{4}(\.0)?$"  # days since 1900
_KEY = rf"{UUID}|\b[0-9a-f]{{32,}}\b|\S@\S+\.\pL"  # or an e-mail address
# A number as clinical tables have them: >89, 1,5, 12.5 mm, 3 x 2 cm, 120/80.
_QUANTITY = r"[+-]?(\d[\d,]*\.?\d*|\.\d+)(e[+-]?\d+)?"
_MEASUREMENT = rf"^[<>≤≥~=\s]*{_QUANTITY}(\s*[x×]\s*{_QUANTITY})*\s*(%|\pL[\pL/²³]{{0,7}})?$|^\d{{1,3}}[-/]\d{{1,3}}$"
_CODE = r"^\S*(\d\S*){6}$"  # S21-04217
_SHORT_CODE = r"^\S*(\d\S*){3}$"  # H-217
_FULL_NAME = r"^\p{Lu}[\pL'\x{2019}.-]*((, ?|[ ^])\p{Lu}[\pL'\x{2019}.-]*){1,3}$"  # Ann Lee, LEE^ANN
# Stages, grades, TNM, ICD-10 and ICD-O.
_CLASSIFICATION = r"^(stage|grade)\b|^[ycpr]{0,2}t(\d|is|x)\S*\s*[cp]?n[\dx]|^[a-z]\d\d\.\d\d?$|^[89]\d{3}/\d$"
_SERIAL = r"^(\d{6,}|0\d{3,})(\.0)?$"

_WHO = r"(patient|pat|case|subject|participant|sample|specimen|hospital|record|insurance|nhs|lab)"
_IDENTIFIER_NAME = re.compile(
    rf"(^|_)({_WHO}_?(id|no|nr|num|number|code)|({_WHO}|first|last|full|given|family|maiden|sur|vor|nach)_?name"
    r"|accession|mrn|ssn|phone|address|dob|birth_?date|date_of_birth)($|_)|^(name|id)$"
)
_DATE_NAME = re.compile(r"^(?!.*(days|age)).*(date|dob)($|_)")
_NUMBERING_NAME = re.compile(r"(^|_)(id|no|nr|barcode)$")
_MEASUREMENT_NAME = re.compile(
    r"(^|_)(age|days|time|count|reads|cells|size|area|volume|total|depth|dose|length)s?($|_)"
)


def refuse_identifiers(chosen: Cohort, plan: TransferPlan) -> None:
    """Refuse a label that holds a real id, such as a patch's file name, or that is an identifier of its own."""
    shared, others = (pl.concat([f["patient_id"], f["slide_id"]]) for f in (chosen.ids, chosen.catalog.all_slides))
    ids = pl.concat([shared, others.filter(others.str.contains(r"\d"))]).unique()  # a relative's, or a control's
    telling = ids.filter(ids.str.len_chars() >= SHORTEST_TELLING_ID).to_list()
    for name, (sent, evidence) in (_loaded(chosen, plan) | _of_tiles(plan)).items():
        found = [value for value in sent if person(value) and not re.fullmatch(UUID, value, re.IGNORECASE)]
        if telling:
            found += sent.filter(sent.str.contains_any(telling, ascii_case_insensitive=True)).to_list()
        if found:
            raise InputError(f"The label {name} holds a real id ({found[0]!r}). Leave it out of the share.")
        if len(sent) and (kind := identifier_kind(name, evidence)):
            raise InputError(
                f"The label {name} holds {kind} ({sent[0]!r}), which would undo the pseudonyms. "
                "Leave it out of the share, or derive a coarser label from it."
            )


def identifier_kind(name: str, rows: pl.DataFrame) -> str | None:
    """What makes a label an identifier, if it is one. `rows` has each `patient` with each of their `value`s."""
    everyone = rows["patient"].n_unique()
    rows = rows.drop_nulls("value").unique()
    values = rows["value"].str.strip_chars()
    if values.is_empty():
        return None
    own = values.is_unique().sum() / len(values)  # the share of values that only one patient has

    def mostly(pattern: str) -> bool:
        return values.str.contains(f"(?i){pattern}").sum() > len(values) / 2

    patients = rows["patient"].n_unique()
    copies = (values == rows["patient"].cast(pl.String)).sum() >= 0.9 * len(values)
    if copies and (patients >= ENOUGH_FOR_LONG_TEXT or not mostly(r"^\d$")):  # grades 1 to 3 may do so by chance
        return "the patients' own ids"
    if mostly(_DATE) or (_DATE_NAME.search(name) and mostly(_SPREADSHEET_DAY)):
        is_batch = own < 0.25 and values.n_unique() <= MAX_BATCH_DATES and patients >= ENOUGH_FOR_LONG_TEXT
        return None if is_batch and not _IDENTIFIER_NAME.search(name) else "exact dates"
    if own >= 0.5 and mostly(_KEY):
        return "a key for each patient or slide"
    if own >= 0.25 and _IDENTIFIER_NAME.search(name) and mostly("..."):  # not the samples 1 and 2
        return "names or record numbers"
    if mostly(_MEASUREMENT):
        # Record numbers are long and of one length, where counts vary.
        one_length = max(values.str.len_chars().unique_counts()) >= 0.85 * len(values)
        serial = mostly(_SERIAL) and one_length and not _MEASUREMENT_NAME.search(name)
        enough = ENOUGH_FOR_NAMES_AND_CODES if serial and not mostly("00$") else ENOUGH_FOR_ANY_TEXT
        numbered = (serial or _NUMBERING_NAME.search(name)) and patients >= enough and own >= 0.95
        return "record numbers" if numbered else None
    if own >= 0.7 and mostly(_CODE):
        return "a code for each patient or slide"
    if patients >= ENOUGH_FOR_ANY_TEXT:
        return "a text of its own for nearly every patient" if own >= 0.7 else None
    if patients < ENOUGH_FOR_NAMES_AND_CODES or own < 1 or mostly(_CLASSIFICATION):
        return None
    words = values.str.extract_all(r"\pL{2,}").explode()
    names = values.str.contains(_FULL_NAME).all() and words.is_unique().all()  # findings repeat theirs: Left Colon
    long_text = patients >= max(ENOUGH_FOR_LONG_TEXT, everyone / 2) and mostly(".{5}")  # not a rare "other, specify"
    return "a text of its own for every patient" if names or long_text or mostly(_SHORT_CODE) else None


def _loaded(chosen: Cohort, plan: TransferPlan) -> dict[str, tuple[pl.Series, pl.DataFrame]]:
    """For each label of patients or slides, the values that would go, and all that its cohorts have of it."""
    found = {}
    catalog = chosen.catalog
    for level in ("patient", "slide"):
        parts = [part for (_, at), part in plan.labels.items() if at == level]
        if not (names := sorted({name for names, _ in parts for name in names})):
            continue
        rows = catalog.text(level, names)
        if level == "slide":
            rows = rows.join(catalog.all_slides.select(*SLIDE, "patient_id"), on=SLIDE)
        for name in names:
            sent = sorted({row[name] for _, by_id in parts for row in by_id.values() if name in row})
            sent = [value for value in sent if not is_site_token(value)]
            # One person may be in two cohorts, with one value.
            found[name] = pl.Series(sent, dtype=pl.String), rows.select(patient="patient_id", value=name)
    return found


def _of_tiles(plan: TransferPlan) -> dict[str, tuple[pl.Series, pl.DataFrame]]:
    """For each tile column that holds text, the values that would go, and each patient's values."""
    parts: dict[str, list[pl.DataFrame]] = {}
    for group in plan.column_groups:
        table = pl.DataFrame(plan.read_side(group).select(plan.tile_columns.keys() & group.columns))
        patient = pl.lit(plan.slides[group.key[:2]].patient_id)
        for column in table.select(pl.col(pl.String)).iter_columns():
            values = column.drop_nulls().unique().to_frame("value")
            parts.setdefault(column.name, []).append(values.with_columns(patient=patient))
    frames = {name: pl.concat(each) for name, each in parts.items()}
    return {name: (rows["value"].unique().sort(), rows) for name, rows in frames.items()}
