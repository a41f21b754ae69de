"""Adding a table's labels to those that a cohort has, so that the order of the tables does not matter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from tilebank.errors import listing
from tilebank.ingest.labels.levels import Label, RowsById, varies_by_slide, without_zero_decimals
from tilebank.ingest.labels.values import Values
from tilebank.output.progress import log
from tilebank.store.records import Column, Event, Slide, SlideLabels
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.labels import RECORDS, merge_labels, to_slide_level


class LabelMerge:
    """One table's labels on top of one version. With `clear`, a cell without a value takes away the stored one."""

    def __init__(
        self, snapshot: Snapshot, cohort: str, values: Mapping[str, Values], rows: Mapping[str, RowsById], clear: bool
    ) -> None:
        self.snapshot, self.cohort, self.rows, self.clear = snapshot, cohort, rows, clear
        self.levels = {column.name: column.level for column in snapshot.find(Column)}
        self.stored: dict[str, dict[str, Mapping[str, str]]] = {
            level: {record.key[1]: record.values for record in snapshot.find(kind, cohort=cohort)}
            for level, kind in RECORDS.items()
        }
        self.columns = {name: self._at_its_level(name, cells) for name, cells in values.items()}
        self.labels = {name: label for name, label in self.columns.items() if label.values}
        self.moved = [
            n for n, label in self.labels.items() if (self.levels.get(n), label.level) == ("patient", "slide")
        ]
        self.changed: Counter[str] = Counter()
        self.kept: Counter[str] = Counter()  # stored values for which the table has none

    @cached_property
    def _listed(self) -> dict[str, str]:
        """The patient that the table gives each slide."""
        if len(self.rows) < 2:
            return {}
        pairs = zip(self.rows["patient"].keys, self.rows["slide"].keys, strict=True)
        return {slide: patient for patients, slides in pairs for patient in patients for slide in slides}

    @cached_property
    def _patient_of(self) -> dict[str, str]:
        """The patient of each slide that is stored, listed or still to come."""
        waiting = self.snapshot.table(SlideLabels).filter(cohort=self.cohort).drop_nulls("patient_id")
        slides = self.snapshot.table(Slide).filter(cohort=self.cohort)
        return {s: p for frame in (waiting, slides) for s, p in frame["slide_id", "patient_id"].rows()} | self._listed

    @cached_property
    def _slides_by_patient(self) -> dict[str, list[str]]:
        """The slides of each patient who has several."""
        slides = defaultdict(list)
        for slide, patient in self._patient_of.items():
            slides[patient].append(slide)
        return {patient: own for patient, own in slides.items() if len(own) > 1}

    def _at_its_level(self, name: str, cells: Values) -> Label:
        """A column as a label of patients or of slides. Only a table with ids of both levels leaves a choice."""
        if len(self.rows) == 1:
            return next(iter(self.rows.values())).label(cells)
        if self.levels.get(name) == "slide":
            return self.rows["slide"].label(cells)
        label = self.rows["patient"].label(cells)
        earlier = self._of_other_slides(name, label)
        if label.values and not label.conflicts and not earlier:
            return label
        by_slide = self.rows["slide"].label(cells)
        lacks_patients = not label.values and not label.conflicts
        if lacks_patients or varies_by_slide(earlier | by_slide.values, self._slides_by_patient.values()):
            return by_slide
        return label

    def _of_other_slides(self, name: str, label: Label) -> dict[str, str]:
        """What is stored for the slides that the table does not list, if it says otherwise of several patients.

        That is how a table for each stain looks. A change for one patient is a correction.
        """
        if name not in self.levels or self.clear:
            return {}
        stored = self.stored["patient"]
        held = {
            patient: stored[patient][name] for patient in self._slides_by_patient if name in stored.get(patient, {})
        }
        differing = sum(
            without_zero_decimals(label.values.get(patient, value)) != without_zero_decimals(value)
            for patient, value in held.items()
        )
        if differing < 2:
            return {}
        return {s: value for p, value in held.items() for s in self._slides_by_patient[p] if s not in self._listed}

    def events(self, owners: Mapping[str, str], barcodes: Mapping[str, str]) -> Iterator[Event]:
        """Yield the records that store the labels.

        `owners` has the patients of slides that are not stored, and `barcodes` a stored slide of each barcode.
        """
        self.changed.clear()
        self.kept.clear()
        yield from to_slide_level(self.snapshot, self.moved, but_in=self.cohort)
        of_slides = {name for name, level in self.levels.items() if level == "slide"}
        for level in RECORDS:
            labels = {name: label for name, label in self.labels.items() if label.level == level}
            rows = self._rows(level, labels) if labels else {}
            if level == "slide":
                rows |= {barcode: rows[slide] for barcode, slide in barcodes.items() if slide in rows}
                rows = {key: {} for key in owners} | rows
            if rows:
                known = owners if level == "slide" else None
                yield from merge_labels(self.snapshot, self.cohort, level, labels, rows, Counter(), known, of_slides)

    def _rows(self, level: str, labels: Mapping[str, Label]) -> dict[str, dict[str, str]]:
        """What each id of the table has in these labels afterwards."""
        rows = {}
        for key in self.rows[level].ids:
            row = rows[key] = {name: label.values[key] for name, label in labels.items() if key in label.values}
            for name, old in self.stored[level].get(key, {}).items():
                if name not in labels or (new := row.get(name)) == old:
                    continue
                if new is None and not self.clear:
                    row[name] = old
                    self.kept[name] += 1
                elif new is not None and without_zero_decimals(new) == without_zero_decimals(old) and not self.clear:
                    row[name] = min(old, new, key=len)
                else:
                    self.changed[name] += 1
        return rows

    def report(self) -> None:
        """Say what became of the values that were stored before."""

        def tally(cells: Counter[str]) -> str:
            return listing(f"{name} ({number:,})" for name, number in cells.most_common())

        if self.changed:
            verb = "Changed or cleared" if self.clear else "Changed"
            log.warning(
                f"{verb} earlier values of {tally(self.changed)}. Version {self.snapshot.version} still has them."
            )
        if self.kept:
            log.warning(
                f"Kept earlier values of {tally(self.kept)}, where the table has none. --clear takes them away."
            )
        if self.moved:
            log.warning(
                f"Now in the table `slides`, since this table gives it by slide: {listing(self.moved)}. "
                "A slide without a value of its own has its patient's."
            )
        if unlike := self._unlike_their_patients():
            log.warning(f"Slides keep their own value where their patient has another: {tally(unlike)}.")

    def _unlike_their_patients(self) -> Counter[str]:
        """For each label, how many slides have another value than their patient."""
        unlike: Counter[str] = Counter()
        for name, label in self.labels.items():
            if self.levels.get(name) == "slide" or name in self.moved:
                given = {label.level: label.values}
                for slide, patient in self._patient_of.items():
                    own, theirs = (
                        given.get(level, {}).get(key) or self.stored[level].get(key, {}).get(name)
                        for level, key in (("slide", slide), ("patient", patient))
                    )
                    unlike[name] += bool(own and theirs and without_zero_decimals(own) != without_zero_decimals(theirs))
        return +unlike  # without the counts of zero
