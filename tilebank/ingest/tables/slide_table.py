"""Which patient a slide belongs to, and how a table's entry is matched to a slide."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from tilebank.errors import InputError, count, listing
from tilebank.ingest.tables.read import PATIENT_COLUMNS, SLIDE_COLUMNS, Table, read_table
from tilebank.ingest.tables.rewritten_ids import restore_ids
from tilebank.names import UUID, person, tcga_patient, without_uuid
from tilebank.output.progress import log
from tilebank.store.records import PatientLabels, Slide
from tilebank.store.snapshot import Snapshot

SAMPLED_ROWS = 20  # that show what kind of id a column holds
MPP_COLUMNS = ("mpp", "slide_mpp", "microns_per_pixel", "um_per_px")
_EXTENSION = re.compile(
    r"\.(ome\.tiff?|svs|tiff?|btf|qptiff|ndpi|mrxs|scn|vms|vmu|bif|svslide|czi|vsi|isyntax|dcm|png|jpe?g"
    r"|h5|hdf5|parquet|pt|npz|zarr)$",
    re.IGNORECASE,
)


class SlideNames:
    """The entries of a table's slide column, which may carry a folder or an extension, or lack TCGA's UUID."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries: dict[str, list[str]] = {}
        self._given = list(entries)
        for entry in dict.fromkeys(self._given):
            for spelling in {entry, _EXTENSION.sub("", entry), slide_name(entry), unquote(slide_name(entry))}:
                self._entries.setdefault(spelling, []).append(entry)

    def restore(self, slide_ids: Collection[str], source: str) -> None:
        """Let each entry that was rewritten as a number name the one slide among these that it can mean."""
        for entry, slide_id in restore_ids(self._given, slide_ids, source).items():
            self._entries.setdefault(slide_id, [entry])

    def naming(self, slide_id: str) -> list[str]:
        """The entries that name this slide."""
        slide_id = unicodedata.normalize("NFC", slide_id)
        return self._entries.get(slide_id) or self._entries.get(without_uuid(slide_id), [])


def slide_name(entry: str) -> str:
    """An entry without its folder and its format's extension. With no extension it is an id, such as `2024/17`."""
    return _EXTENSION.sub("", re.split(r"[/\\]", entry)[-1]) if _EXTENSION.search(entry) else entry


@dataclass(frozen=True)
class SlideTable:
    """Patients and resolutions by slide. `SlideTable()` stands for no table."""

    name: str = ""
    patients: dict[str, str] = field(default_factory=dict)
    mpps: Mapping[str, float] = field(default_factory=dict)
    names: SlideNames = field(default_factory=lambda: SlideNames([]))

    def listed_patient(self, slide_id: str) -> str | None:
        """The patient that the table gives a slide, if any."""
        return next((self.patients[entry] for entry in self.names.naming(slide_id) if entry in self.patients), None)

    def patient(self, slide_id: str) -> str:
        """The table's patient, or else the TCGA barcode's, or else the slide's own id."""
        return self.listed_patient(slide_id) or tcga_patient(slide_id) or slide_id

    def mpp(self, slide_id: str) -> float | None:
        return next((self.mpps[entry] for entry in self.names.naming(slide_id) if entry in self.mpps), None)

    def check(self, slide_ids: Iterable[str], snapshot: Snapshot | None = None, cohort: str = "") -> None:
        """Match the table to these slides and their cohort, and say what did not match, on both sides.

        Ids that were rewritten as numbers are found again. A table that names none of the slides is refused.
        """
        slide_ids = list(slide_ids)
        if not self.name or not slide_ids:
            return
        slides = set(slide_ids)
        patients = set()
        if snapshot is not None:
            stored = snapshot.table(Slide).filter(cohort=cohort)
            slides.update(stored["slide_id"])
            patients = {patient for slide, patient in stored["slide_id", "patient_id"].rows() if patient != slide}
            patients.update(snapshot.table(PatientLabels).filter(cohort=cohort)["patient_id"])
        self.names.restore(slides, self.name)
        meant = restore_ids(self.patients.values(), patients, self.name)
        self.patients.update({entry: meant.get(patient, patient) for entry, patient in self.patients.items()})
        found = {slide_id: self.names.naming(slide_id) for slide_id in slide_ids}
        used = {entry for entries in found.values() for entry in entries}
        spare = [entry for entry in {**self.patients, **self.mpps} if entry not in used]
        if not used:
            raise InputError(
                f"{self.name} names none of the slides. It has {listing(spare, 3)}; "
                f"the slides are {listing(found, 3)}. Correct the table."
            )
        if unlisted := [slide_id for slide_id, entries in found.items() if not entries]:
            log.warning(f"{count(len(unlisted), 'slide')} not in {self.name}: {listing(unlisted)}.")
        if spare:
            log.info(f"{count(len(spare), 'row')} of {self.name} without a slide: {listing(spare, 3)}.")


def read_slide_table(source: Any) -> SlideTable:
    """Read a file or frame with a slide column, and a patient column, an `mpp` column or both. None gives no table."""
    if source is None or isinstance(source, SlideTable):
        return source or SlideTable()
    table = read_table(source)
    slides = table.find(*SLIDE_COLUMNS)
    patients = patient_column(table)
    mpp = table.find(*MPP_COLUMNS)
    if not slides or not (patients or mpp):
        raise InputError(
            f"{table.name} has the columns {listing(table.frame.columns, 12)}. "
            "A slide table needs FILENAME (or slide_id), and PATIENT (or patient_id, case_id) or mpp."
        )
    return SlideTable(
        table.name,
        slide_patients(table, slides, patients) if patients else {},
        _by_slide(table, slides, mpp, table.numbers(mpp)) if mpp else {},
        SlideNames(table.frame[slides].drop_nulls()),
    )


def patient_column(table: Table) -> str | None:
    """The column that is named for patients, or their barcodes where that has only a UUID or a barcode's end."""
    if not (named := table.find(*PATIENT_COLUMNS)):
        return None
    rows = table.frame.filter(table.frame[named].is_not_null()).head(SAMPLED_ROWS)
    entries = rows[named].to_list()
    if not any(len(entry) <= len("A000.0") or re.fullmatch(UUID, entry.lower()) for entry in entries):
        return named

    def is_barcode_of(entry: str, cell: str | None) -> bool:
        if not cell or person(cell) != cell or re.fullmatch(UUID, cell):
            return False
        return bool(re.fullmatch(UUID, entry.lower())) or cell.endswith(entry.removesuffix(".0"))

    usual = [column for name in PATIENT_COLUMNS if (column := table.find(name))]
    for column in (*usual, *rows.columns):
        if 2 * sum(map(is_barcode_of, entries, rows[column].to_list())) > len(entries):
            return column
    return named


def slide_patients(table: Table, slides: str, patients: str) -> dict[str, str]:
    """The patient of each entry of the slide column. Ids are text, but `#N/A` must not make strangers one patient."""
    found = _by_slide(table, slides, patients, table.frame[patients])
    doubtful = set(table.frame[patients].filter(replace(table, missing=()).is_missing(patients)))
    for word, times in Counter(patient for patient in found.values() if patient in doubtful).items():
        if times > 1:
            rows = [row for row, patient in zip(table.rows, table.frame[patients], strict=True) if patient == word]
            raise InputError(
                f"{table.name} gives {times:,} slides the patient {word!r}, which reads as missing: "
                f"row {listing(rows)}. Fill in or empty those cells. For a real id, use `tilebank labels --keep`."
            )
    blank = [
        row for row, *cells in zip(table.rows, table.frame[slides], table.frame[patients], strict=True) if None in cells
    ]
    if blank:
        log.warning(f"{table.name}: {slides} or {patients} is empty in {count(len(blank), 'row')}: {listing(blank)}.")
    return found


def _by_slide(table: Table, slides: str, column: str, values: Iterable[Any]) -> dict[str, Any]:
    """One value for each entry of the slide column. A slide that is given two is refused."""
    first: dict[str, tuple[int, Any]] = {}
    found = {}
    for row, entry, value in zip(table.rows, table.frame[slides], values, strict=True):
        if entry is None or value is None:
            continue
        earlier_row, earlier = first.setdefault(slide_name(entry), (row, value))
        if earlier != value:
            raise InputError(
                f"{table.name} gives the slide {slide_name(entry)} two values of {column}: "
                f"{earlier} in row {earlier_row} and {value} in row {row}. Correct the table."
            )
        found[entry] = value
    return found
