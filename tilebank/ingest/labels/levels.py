"""One value for each patient or slide from a table's rows, and whether a column describes the one or the other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tilebank.errors import count, listing
from tilebank.ingest.labels.values import Values, warn_of_labels
from tilebank.output.progress import log

# A column is still the patient's if it differs within at most this share of the patients who have several slides,
MAX_VARYING = 0.1
# and in at most this share of those in whom it would differ by chance. A rare flaw of single slides fails that test.
MAX_OF_CHANCE = 0.2

Keys = Sequence[Sequence[str]]  # the ids that each row names
_WHOLE = re.compile(r"(-?\d+)\.0+")


def without_zero_decimals(value: str) -> str:
    """A value without a decimal part of zeros: `61` for the `61.0` that pandas writes in a column with a gap."""
    whole = _WHOLE.fullmatch(value) if value[-1] == "0" else None
    return whole[1] if whole else value


@dataclass
class Label:
    """A column's values at one level. An id whose rows disagree has none."""

    level: str
    ids: Sequence[str]
    values: dict[str, str] = field(default_factory=dict)
    conflicts: dict[str, dict[str, int]] = field(default_factory=dict)  # each value, and its first place in the table
    patchy: bool = False  # some id has it in only some of its rows


class RowsById:
    """The rows of each id at one level."""

    def __init__(self, level: str, keys: Keys) -> None:
        self.level, self.keys = level, keys
        places: dict[str, list[int]] = defaultdict(list)
        for place, row in enumerate(keys):
            for key in row:
                places[key].append(place)
        self.ids = list(places)
        self._single = [(key, rows[0]) for key, rows in places.items() if len(rows) == 1]
        self._several = [(key, rows) for key, rows in places.items() if len(rows) > 1]

    def label(self, cells: Values) -> Label:
        """A column as one value for each id, with the conflicts among an id's rows."""
        label = Label(self.level, self.ids, {key: cell for key, place in self._single if (cell := cells[place])})
        for key, places in self._several:
            given = {cell: place for place in reversed(places) if (cell := cells[place])}
            if len(given) > 1 and len(set(map(without_zero_decimals, given))) > 1:
                label.conflicts[key] = given
            elif given:
                label.values[key] = min(given, key=len)
                label.patchy = label.patchy or any(cells[place] is None for place in places)
        return label


def varies_by_slide(by_slide: Mapping[str, str], slides_of: Iterable[Iterable[str]]) -> bool:
    """Whether a column describes slides, rather than patients of whom a few have slides that disagree."""
    patients = [
        [without_zero_decimals(by_slide[slide]) for slide in slides if slide in by_slide] for slides in slides_of
    ]
    several = [values for values in patients if len(values) > 1]
    varying = sum(len(set(values)) > 1 for values in several)
    if not varying:
        return False
    tally = Counter(value for values in several for value in values)
    chance = 1 - sum((times / tally.total()) ** 2 for times in tally.values())
    return varying / len(several) > min(MAX_VARYING, MAX_OF_CHANCE * chance)


def report_rows(labels: Mapping[str, Label], numbers: Sequence[int], could_be_slides: bool) -> None:
    """Name the ids whose rows disagree, and the columns that only some of an id's rows fill."""
    remarks = {}
    for name in sorted((name for name in labels if labels[name].conflicts), key=lambda n: len(labels[n].conflicts)):
        label = labels[name]
        (first, given), *others = label.conflicts.items()
        rows = listing((f"{v!r} in row {numbers[given[v]]}" for v in sorted(given, key=given.__getitem__)), 3)
        few = len(label.conflicts) <= len(label.values)
        also = f" The others: {listing((key for key, _ in others), 20 if few else 3)}." if others else ""
        outcome = "is left out for" if label.values else "is not loaded: rows disagree for"
        cause = " whose rows disagree" if label.values else ""
        remarks[name] = f"{name} {outcome} {count(len(label.conflicts), label.level)}{cause}; {first} has {rows}.{also}"
    warn_of_labels(remarks, "More columns with rows that disagree")
    if could_be_slides and any(labels[name].level == "patient" for name in remarks):
        log.warning("To keep each slide's own value, load such a column with --level slide.")
    elif remarks:
        log.warning("To choose among the rows, add --where.")
    for level in ("patient", "slide"):
        if patchy := [name for name, label in labels.items() if label.patchy and label.level == level]:
            log.warning(f"Given in only some rows of a {level}, and taken from those: {listing(patchy, 20)}.")
