"""Finding the run folders that used a patient, and the files in them that name the patient or their slides."""

import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from tilebank.errors import InputError
from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import RECORD, RunRecord
from tilebank.names import identifier, person, split_names
from tilebank.output.spreadsheets import unescape_formulas
from tilebank.store.ledger.events import decode
from tilebank.store.maintain.forget import ids_ever
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot, marks

TRAINED = "trained on"
SCORED = "only scored"
NAMED = "only named"
USES = (TRAINED, SCORED, NAMED)  # the gravest first
COLUMNS = ("cohort", "patient_id", "slide_id", "fingerprint", "part", "task", "case", "reason")
# The files by which each kind of run is recognised when its record is lost.
MARKER_FILES = {"train": {"splits.csv", "slides.csv"}, "probe": {"folds.csv", "metrics.csv"}, "study": {"study.toml"}}
HEATMAP_SUFFIXES = (".png", ".csv", ".geojson")


@dataclass(frozen=True)
class RunMention:
    """A run folder that used or names a patient.

    `use` is one of `USES`, and `files` are relative to `path`. A study's runs are listed apart.
    """

    path: Path
    kind: str
    use: str
    files: list[str]
    certain: bool  # false if the folder does not show that its cohort is this store's

    def __str__(self) -> str:
        doubt = "" if self.certain else "; its cohort may be another store's"
        return f"{self.path} ({self.kind}, {self.use}{doubt})" + (f": {', '.join(self.files)}" if self.files else "")


class Withdrawn:
    """The withdrawn patients of one cohort, and their slides. Those already forgotten are known by keyed hashes."""

    def __init__(self, snapshot: Snapshot, cohort: str, patients: list[str]) -> None:
        self.snapshot = snapshot
        self.cohort = cohort
        self.patients = set(patients)
        self.origin = snapshot.origins[cohort]
        self.people = set(filter(None, map(person, patients)))
        theirs, others = set[tuple[str, str]](), set[tuple[str, str]]()
        for row in ids_ever(snapshot):
            named = row.cohort == cohort and row.patient_id in self.patients
            owned = named or self.is_anywhere(row.patient_id) or self.is_anywhere(row.slide_id)
            if row.slide_id:
                (theirs if owned else others).add((row.cohort, row.slide_id))
        self.all_slides = theirs
        self.slides_of_others = {slide for _, slide in others - theirs}
        self.slides = {slide for name, slide in theirs if name == cohort}
        history = snapshot.history(Slide)
        keys = pl.DataFrame(history.select(["cohort", "slide_id"])).rows()
        rows = [number for number, key in enumerate(keys) if key in theirs]
        fingerprints = {record.fingerprint for record, _ in decode(Slide, history.take(rows))} if rows else set()
        known: dict[str, set[Any]] = {"patient_id": self.patients, "slide_id": self.slides, "fingerprint": fingerprints}
        hashes = partial(marks, snapshot.secrets_of(self.origin), self.origin)
        owners = {name for patient in patients for name in hashes(patient_id=patient)}
        left = {record.name for record in snapshot.erasures if record.patient in owners}

        @cache
        def has(column: str, value: str) -> bool:
            return value in known[column] or (bool(left) and not left.isdisjoint(hashes(**{column: value})))

        self.has = has
        self._owners: dict[int, set[str]] = {}

    def is_anywhere(self, any_id: str | None) -> bool:
        """Whether an id is a barcode or UUID of theirs, which is so in every cohort and store."""
        return bool(self.people and any_id and person(any_id) in self.people)

    def ids_at(self, version: int) -> set[str]:
        """The patients under whom their slides stood in a version, which may have been before a `reassign`."""
        if version not in self._owners:
            then = self.snapshot.at(version).find(Slide, cohort=self.cohort, slide_id=self.slides)
            self._owners[version] = {slide.patient_id for slide in then}
        return self._owners[version]


class RunSearch:
    """Searches the folders below `places` for runs that used or name a person.

    `found` has those runs, and `unread` what could not be looked into.
    `withdrawn` is the person in each cohort that they are erased from.
    """

    def __init__(self, withdrawn: Sequence[Withdrawn], places: Iterable[Path]) -> None:
        self.found: list[RunMention] = []
        self.unread: list[Path] = []
        runs = self._runs(places)
        found: dict[Path, RunMention] = {}
        uses_within: dict[Path, set[str]] = {}
        for path in sorted(runs, key=lambda path: -len(path.parts)):  # a study's runs before the study
            kind, record, files = runs[path]
            searches = [_FolderSearch(who, path, record, self.unread) for who in withdrawn]
            uses = {use for search in searches for use in search.read(files)}
            if kind == "study":
                uses |= uses_within.get(path, set())
            if uses:
                naming = sorted({name for search in searches for name in search.naming})
                certain = any(search.certain for search in searches)
                found[path] = RunMention(path, kind, min(uses, key=USES.index), naming, certain)
                for parent in path.parents:
                    uses_within.setdefault(parent, set()).update(uses)
        self.found = [found[path] for path in sorted(found)]
        self.unread = sorted(set(self.unread))

    def _runs(self, places: Iterable[Path]) -> dict[Path, tuple[str, RunRecord, list[Path]]]:
        """Each run folder's kind and record, and its files but for those of the runs within it."""
        runs: dict[Path, tuple[str, RunRecord, list[Path]]] = {}
        seen: set[Path] = set()
        # The outermost go first, so that a place within a run does not take its files from it.
        for place in sorted(places, key=lambda place: len(place.resolve().parts)):
            for name, below, names in os.walk(place, onerror=self._locked, followlinks=True):
                folder = Path(name)
                if folder.resolve() in seen:
                    below.clear()
                    continue
                seen.add(folder.resolve())
                below.sort(key=lambda name: ((folder / name).is_symlink(), name))
                if run := self._recognised(folder, set(names)):
                    runs[folder] = (*run, [])
                if owner := next((each for each in (folder, *folder.parents) if each in runs), None):
                    runs[owner][2].extend(folder / name for name in names)
        return runs

    def _locked(self, error: OSError) -> None:
        self.unread.append(Path(error.filename))

    def _recognised(self, folder: Path, names: set[str]) -> tuple[str, RunRecord] | None:
        """The kind and record of the run in a folder, or None if it holds none. A lost record is empty."""
        if RECORD in names:
            try:
                record = folders.read_record(folder)
                if (
                    record["kind"] in MARKER_FILES
                    and isinstance(record["store"]["version"], int)
                    and _cohorts_read(record)
                ):
                    return record["kind"], record
            except (InputError, OSError, KeyError, TypeError, AttributeError):
                pass  # it is damaged, or another program's
        kind = next((kind for kind, markers in MARKER_FILES.items() if markers <= names), None)
        if kind is None or (kind == "study" and not any(folder.glob("runs/*/*/*/" + RECORD))):
            return None
        self.unread.append(folder / RECORD)
        return kind, {}


class _FolderSearch:
    """Looks through the files of one run folder. `naming` gets those that name the person."""

    def __init__(self, who: Withdrawn, folder: Path, record: RunRecord, unread: list[Path]) -> None:
        self.who = who
        self.folder = folder
        self.record = record
        self.unread = unread
        self.naming: set[str] = set()
        snapshot = who.snapshot
        origins, store = record.get("origins", {}), record.get("store", {})
        # A share or a pulled cohort keeps its origin, whatever it is called. 0.2.0 recorded only those trained on.
        self.cohorts = {name for name, origin in origins.items() if origin == who.origin}
        same_store = store.get("uuid") == snapshot.uuid
        related = same_store or who.origin.startswith(f"{store.get('uuid')}/")
        self.certain = bool(self.cohorts or related or set(origins.values()) & set(snapshot.origins.values()))
        if not self.cohorts and who.cohort not in origins:
            self.cohorts = {who.cohort}
        self.cohorts_read = _cohorts_read(record) if record else self.cohorts
        aliases = who.ids_at(store["version"]) if same_store else set()
        # By cohort, the ids that the person has in this run.
        self.ids = {(cohort, name) for cohort in self.cohorts for name in who.patients | aliases}
        self.slides = set(who.slides)
        self.barcoded = set(who.all_slides) if who.people else set()  # their slides in every cohort

    def read(self, files: list[Path]) -> set[str]:
        """The uses that the run made of the person."""
        tables = {path: table for path in files if (table := self._table(path)) is not None}
        for path, table in tables.items():
            self._learn(table, own=path.parent == self.folder and path.name in ("slides.csv", "predictions.csv"))
        theirs = {path: rows for path, table in tables.items() if len(rows := self._rows(table))}
        uses = {self._use(path, rows) for path, rows in theirs.items()}
        maps = [*self._heatmaps(files, bool(theirs)), *self._report_figures(files, theirs)]
        texts = [path for path in files if self._text_names(path, tables, theirs)]
        self.naming = {path.relative_to(self.folder).as_posix() for path in (*theirs, *maps, *texts)}
        if maps:
            uses.add(SCORED)
        if texts:
            uses.add(NAMED)
        return uses

    def _content(self, path: Path, most: int = -1) -> bytes:
        """Read at most `most` bytes of a file, and note it if it cannot be read."""
        try:
            if not path.is_file():  # a pipe would never end
                return b""
            with path.open("rb") as file:
                return file.read(most)
        except OSError:
            self.unread.append(path)
            return b""

    def _table(self, path: Path) -> pl.DataFrame | None:
        """Read those of `COLUMNS` that a CSV file has, if it has ids. An export may have any name."""
        head = self._content(path, 4096).partition(b"\n")[0].decode("utf-8-sig", "replace")
        columns = [name for name in COLUMNS if name in head.strip().replace('"', "").split(",")]
        recorded = self.record.get("files", {}).get(path.name) if path.parent == self.folder else None
        has_ids = "patient_id" in columns or "slide_id" in columns
        content = self._content(path) if has_ids or recorded else b""
        if (recorded and recorded != folders.content_hash(content)) or (has_ids and not content.endswith(b"\n")):
            self.unread.append(path)
        if not has_ids:
            return None
        options: Any = {"infer_schema": False, "truncate_ragged_lines": True, "encoding": "utf8-lossy"}
        try:
            return unescape_formulas(pl.read_csv(content, columns=columns, **options))
        except pl.exceptions.PolarsError:
            self.unread.append(path)
            return None

    def _matching(self, table: pl.DataFrame, column: str) -> pl.Expr:
        """The condition that a column holds one of the person's ids. A slide's file is theirs in any cohort."""
        if column not in table:
            return pl.lit(False)
        values = table[column].drop_nulls().unique().to_list()
        theirs = pl.col(column).is_in([value for value in values if self.who.has(column, value)])
        if column == "fingerprint":
            return theirs
        in_cohort = pl.col("cohort").is_in(list(self.cohorts)) if "cohort" in table else pl.lit(bool(self.cohorts))
        barcodes = list(filter(self.who.is_anywhere, values))
        self.certain |= bool(barcodes)
        return (theirs & in_cohort) | pl.col(column).is_in(barcodes)

    def _theirs(self, table: pl.DataFrame) -> pl.Expr:
        return pl.any_horizontal(self._matching(table, column) for column in ("patient_id", "slide_id", "fingerprint"))

    def _learn(self, table: pl.DataFrame, own: bool) -> None:
        """Note their slides, and from the run's `own` tables the patient under whom it used them."""
        if self.who.people and "cohort" in table and "patient_id" in table:
            self.ids |= {key for key in table["cohort", "patient_id"].unique().rows() if self.who.is_anywhere(key[1])}
        if {"cohort", "patient_id", "slide_id"} <= set(table.columns):
            for cohort, patient, slide in table.filter(self._theirs(table))["cohort", "patient_id", "slide_id"].rows():
                if slide and cohort in self.cohorts:
                    self.slides.add(slide)
                if slide and self.who.is_anywhere(patient):
                    self.barcoded.add((cohort, slide))
                if own and patient:
                    self.ids.add((cohort, patient))

    def _rows(self, table: pl.DataFrame) -> pl.DataFrame:
        """The rows of a table that are about the person."""
        conditions = [self._theirs(table)]
        if "cohort" in table and "patient_id" in table:
            for cohort in {cohort for cohort, _ in self.ids}:
                names = [name for each, name in self.ids if each == cohort]
                conditions.append((pl.col("cohort") == cohort) & pl.col("patient_id").is_in(names))
        return table.filter(pl.any_horizontal(conditions))

    def _use(self, path: Path, rows: pl.DataFrame) -> str:
        """The use that the person's rows in a table stand for."""
        if "part" in rows:  # stopping early on a patient is learning from them
            return TRAINED if (rows["part"] != "test").any() else SCORED
        return NAMED if "reason" in rows or path.name in ("slides.csv", "people.csv") else SCORED

    def _heatmaps(self, files: list[Path], in_tables: bool) -> Iterator[Path]:
        """The files that `heatmap` wrote for the person's slides.

        `heatmap` writes SLIDE.png, SLIDE.RUN.csv and SLIDE.RUN.geojson, with COHORT- first where ids repeat.
        """
        who = self.who
        pictures = {path.with_suffix("") for path in files if path.suffix == ".png"}

        def is_slide(name: str) -> bool:
            return bool(self.cohorts) and (name in self.slides or who.has("slide_id", name))

        def is_slide_anywhere(name: str) -> bool:
            """A slide of someone whom a barcode names, with or without its cohort."""
            if who.is_anywhere(name) or who.is_anywhere(name.partition("-")[2]):
                return True
            return name not in who.slides_of_others and any(name in (key[1], "-".join(key)) for key in self.barcoded)

        for path in files:
            if path.suffix not in HEATMAP_SUFFIXES:
                continue
            stems = [path.name[: dot.start()] for dot in re.finditer(r"(?<=.)\.", path.name)]
            stems = stems[-1:] if path.suffix == ".png" else stems[:-1]
            # Ids may hold dots. The picture beside a table tells where the id ends.
            stems = [stem for stem in stems if path.parent / stem in pictures][-1:] or stems
            for stem in map(unquote, stems):
                qualified = any(
                    stem.startswith(f"{name}-") and is_slide(stem[len(name) + 1 :]) for name in self.cohorts
                )
                if (
                    qualified
                    or is_slide_anywhere(stem)
                    or (is_slide(stem) and (in_tables or stem not in who.slides_of_others))
                ):
                    yield path

    def _report_figures(self, files: list[Path], theirs: dict[Path, pl.DataFrame]) -> Iterator[Path]:
        """A report's heatmaps of the person, which are named by the task and case of a row of its cases.csv."""
        for table, rows in theirs.items():
            if table.name == "cases.csv" and "task" in rows and "case" in rows:
                for task, case in rows["task", "case"].drop_nulls().rows():
                    name = rf"heatmap-\d+-{re.escape(identifier(task)[:40].strip('_'))}-{identifier(case)}(-\d+)?\.jpeg"
                    figures = table.parent.parent / "figures"
                    yield from (path for path in files if re.fullmatch(name, path.name) and path.parent == figures)

    def _text_names(self, path: Path, tables: dict[Path, pl.DataFrame], theirs: dict[Path, pl.DataFrame]) -> bool:
        """Whether a report, a record or a study's file names them: in a table, a caption, a warning or a condition."""
        if path.suffix == ".html":
            page = re.sub(r'src="data:[^"]*"', "", self._content(path).decode(errors="replace"))
            cells = {"<td".join(f' class="t">{part}' for part in pair) + "<td" for pair in self.ids}
            cases = path.parent / "report" / "tables" / "cases.csv"  # a caption gives no cohort, and this does
            captions = {f": patient {name} is " for _, name in self.ids}
            plain = html.unescape(page)
            wanted = cells | captions if cases in theirs or cases not in tables else cells
            if any(text in plain for text in wanted):
                return True
            return self._in_prose(plain, map(html.unescape, re.findall("<li>([^<]*)", page)))
        if path == self.folder / RECORD:
            messages = [*self.record.get("notes", ()), *self.record.get("left_out", {}).values()]
            return self._in_prose(json.dumps(self.record, ensure_ascii=False), messages)
        if path.name in ("study.toml", "provenance.csv"):
            return self._in_prose(self._content(path).decode(errors="replace"), ())
        return False

    def _in_prose(self, text: str, messages: Iterable[str]) -> bool:
        """Whether a text has their id in SQL's quotes, or a message as a word. A bare number is taken for a count."""
        words = {word.rstrip(".") for message in messages for word in re.split(r"[\s,:;()/']+", message)}
        if self.who.people and any(map(self.who.is_anywhere, [*words, *re.findall(r"'([^']{7,200})(?=')", text)])):
            return True
        if not self.cohorts & self.cohorts_read:
            return False
        known = {name for cohort, name in self.ids if cohort in self.cohorts} | self.slides
        if any("'{}'".format(name.replace("'", "''")) in text for name in known):
            return True
        return any(word in known or self.who.has("slide_id", word) for word in words if word and not word.isdigit())


def _cohorts_read(record: RunRecord) -> set[str]:
    """The cohorts that a run or study trained or tested on."""
    if record["kind"] == "study":
        tested = (name for cell in record["cells"] for name in cell["cohorts"])
        return set(split_names([*(task["cohort"] for task in record["tasks"]), *tested]))
    return {*split_names(record["settings"]["cohort"]), *split_names(record["settings"]["test"] or ())}
