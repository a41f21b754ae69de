"""Who had the event and who was censored, from a column's name, its values, and the option that gave it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.names import identifier
from tilebank.query.labels.catalog import PATIENT

# These say only whether a column's subject holds, so the option decides what they mean.
_FLAGS = dict.fromkeys(["1", "yes", "y", "true", "t"], True) | dict.fromkeys(["0", "no", "n", "false", "f"], False)
_EVENT = re.compile(
    r"dead|deceased|died|death|expired|event|uncensored|not censored|(dead|died) (with|of) (tumou?r|disease|cancer)"
    r"|progress(ed|ion)|recurre(d|nce)|relapsed?|recurred progressed"
)
_NO_EVENT = re.compile(
    r"alive|living|censor(ed)?|lost to follow ?up|alive or dead tumou?r free|not (dead|progressed|recurred|relapsed)"
    r"|(disease|event|progression|recurrence|relapse) ?free|no (event|progression|recurrence|relapse)"
)
# What run folders may hold. These spellings are part of a run's identity, and any other is rewritten as 1 or 0.
KEPT_SPELLINGS = dict.fromkeys(["1", "yes", "true", "dead", "deceased", "1:deceased"], True)
KEPT_SPELLINGS |= dict.fromkeys(["0", "no", "false", "alive", "living", "censored", "0:living"], False)

_CENSORING_NAME = re.compile(r"censor|censur|zens(ur|iert)|cnsr|cens(?![a-z])")
_WELL_NAME = re.compile(
    r"alive|living|(?<![a-z])lebend|surviv(e|or|ing)|lost_?to_?f|ltfu"
    r"|(event|disease|progression|recurrence|relapse)_?free$"
)
_EVENT_NAME = re.compile(r"dead|death|(?<!stu)died|deceased|(?<!pr)event|progress|relaps|(?<!p)recur|mortality|failure")
_NEGATED_NAME = re.compile(r"(^|_)(un|no|not|non)_?(cens|alive|surviv|dead|death|event|progress|relaps|recur)")


def meaning_of_name(column: str) -> str | None:
    """`censored` or `event`, where a column's name says what its 1 stands for."""
    name = identifier(column)
    if (is_event := _legend(name)) is not None:
        return "event" if is_event else "censored"
    well = _WELL_NAME.search(name)
    ill = _EVENT_NAME.search(_WELL_NAME.sub("", name))
    if not _CENSORING_NAME.search(name) and bool(well) == bool(ill):  # status, or dead_or_alive
        return None
    censored = bool(_CENSORING_NAME.search(name) or well)
    return "event" if censored == bool(_NEGATED_NAME.search(name)) else "censored"


def _legend(name: str) -> bool | None:
    """Whether 1 is the event, where a name spells that out, as `censor (1=dead)` and `status alive=1 dead=0` do."""
    if found := re.search(r"([a-z]+)_+([01])_+([a-z]+)_+(?!\2)[01]_*$", name):
        one = found[1] if found[2] == "1" else found[3]
    elif found := re.search(r"(?<![^_])1_+([a-z]+)(_+0_+[a-z_]+|_*)$", name):
        one = found[1]
    else:
        return None
    return meaning_of_words(one)


def meaning_of_words(value: str) -> bool | None:
    """Whether a value such as `Dead` or cBioPortal's `0:LIVING` is an event. None if it does not say."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"^\s*\d\s*:", "", value.lower())).strip()
    return True if _EVENT.fullmatch(words) else False if _NO_EVENT.fullmatch(words) else None


def _plain(value: str) -> str:
    return re.sub(r"\.0*$", "", value.strip().lower())


def happened(events: pl.Series) -> pl.Series:
    """Whether each value of a run's `event` column is an event."""
    meanings = {value: KEPT_SPELLINGS.get(_plain(value)) for value in events.drop_nulls().unique()}
    if unknown := sorted(value for value, meaning in meanings.items() if meaning is None):
        raise InputError(f"The event must be 1 (it happened) or 0 (censored), but has {listing(unknown)}.")
    return events.replace_strict(meanings, default=None, return_dtype=pl.Boolean).cast(pl.Boolean)


def as_numbers(table: pl.DataFrame) -> pl.DataFrame:
    """A table of predictions with its `event`, if it has one, as 1 or 0."""
    if "event" not in table.columns:
        return table
    return table.with_columns(event=happened(table["event"]).cast(pl.Int8).cast(pl.String))


def patient_counts(table: pl.DataFrame) -> dict[str, int]:
    """How many patients of a table had the event, and how many were censored."""
    known = table.drop_nulls("event")
    events = known.filter(happened(known["event"])).n_unique(PATIENT)
    return {"events": events, "censored": known.n_unique(PATIENT) - events}


def describe(counts: Mapping[str, Any]) -> str:
    """The counts of `Status.counts` or `patient_counts`, in words."""

    def values(key: str) -> str:
        return f" ({counts['event_column']} is {' or '.join(counts[key])})" if counts.get(key) else ""

    events = f"{count(counts['events'], 'patient')} had the event{values('event_values')}"
    verb = "was" if counts["censored"] == 1 else "were"
    return f"{events}, and {counts['censored']:,} {verb} censored{values('censored_values')}"


@dataclass(frozen=True)
class EventColumn:
    """The column of a survival task that was given as `event`, or else as `censored`."""

    column: str
    censored: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self | None:
        """From the options of a run. Those of older runs have no `censored`."""
        event, censored = settings.get("event"), settings.get("censored")
        if event is not None and censored is not None:
            raise UsageError("Give --event or --censored, not both: each is the other's opposite.")
        column = censored if event is None else event
        return None if column is None else cls(column, event is None)

    @property
    def is_contradicted(self) -> bool:
        """Whether the column's name says the opposite of its option."""
        return meaning_of_name(self.column) == ("event" if self.censored else "censored")

    def require_fitting_name(self) -> None:
        if not self.is_contradicted:
            return
        given, other, plain = ("censored", "event", "censored") if self.censored else ("event", "censored", "had_event")
        roles = {"event": "had the event", "censored": "was censored"}
        name = identifier(self.column)
        raise InputError(
            f"--{given} takes 1 for a patient who {roles[given]}, but by its name {name} is 1 for one who "
            f"{roles[other]}. If so, give --{other} {name}. If its 1 really is a patient who {roles[given]}, "
            f"copy it with `tilebank derive STORE {plain} {name} --cohort NAME`, and give --{given} {plain}."
        )

    def meanings(self, values: pl.Series, everyones: pl.Series) -> dict[str, bool]:
        """Whether each of the selected `values` is an event. `everyones` are those of the whole cohort."""
        name, found = identifier(self.column), {}
        # Or a selection that has only the 1s would pass.
        if {_plain(value) for value in everyones.drop_nulls().unique()} == {"1", "2"}:
            raise InputError(
                f"{name} is 1 or 2. R takes 2 for the event, and many registries 1. Say which: "
                f'`tilebank derive STORE had_event "{name} = 2" --cohort NAME`, and give --event had_event.'
            )
        for value in values.drop_nulls().unique().sort():
            flag = _FLAGS.get(_plain(value))
            found[value] = meaning_of_words(value) if flag is None else flag != self.censored
        if unknown := [value for value, meaning in found.items() if meaning is None]:
            one, zero = ("censored", "the event") if self.censored else ("the event", "censored")
            raise InputError(
                f"{name} must be 1 ({one}) or 0 ({zero}), or words such as dead and alive, but has "
                f"{listing(map(repr, unknown))}. Make such a label with `tilebank derive`, or leave those patients out."
            )
        return {value: bool(meaning) for value, meaning in found.items()}

    def counts(self, table: pl.DataFrame, meanings: Mapping[str, bool]) -> dict[str, Any]:
        """What a run records of one cohort's events."""
        return patient_counts(table) | {
            "event_column": identifier(self.column),
            "event_values": [value for value, event in meanings.items() if event],
            "censored_values": [value for value, event in meanings.items() if not event],
        }


def spellings(meanings: Mapping[str, bool]) -> dict[str, str]:
    """How a run spells a column's values: as they are, if `happened` reads them all rightly, or else as 1 and 0."""
    if all(KEPT_SPELLINGS.get(_plain(value)) == event for value, event in meanings.items()):
        return {}
    return {value: str(int(event)) for value, event in meanings.items()}
