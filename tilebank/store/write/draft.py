"""Editing some slides' records on top of one version, under the rules that keep them consistent."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, cast

import xxhash

from tilebank.errors import ConflictError
from tilebank.store.io import files
from tilebank.store.records import (
    EVERY_TILING,
    SLIDE_KINDS,
    Attachment,
    CohortOrigin,
    Deleted,
    Event,
    Grid,
    Model,
    R,
    Record,
    Reference,
    Slide,
    TileColumns,
    TilingRule,
    Vectors,
)
from tilebank.store.references import require_repeated
from tilebank.store.snapshot import Snapshot

# An absolute or dotted path, two folders deep, a URL or a Windows path, anywhere in a text. Not a hub's `owner/name`.
PATH = re.compile(r"(?<![\w)\]])(~\w*|\.{0,2})/[^\s/]|[^\s/]/[^\s/]+/|\\")

Definition = Model | Reference | TilingRule | CohortOrigin
Key = tuple[type[Record], tuple[str, ...]]


class Draft:
    """An editable copy of some slides' records, which gives the changes as events.

    Loads what it needs in bulk, so a change to 10,000 slides costs no more each than a change to one.
    """

    def __init__(self, snapshot: Snapshot, slide_ids: Collection[str]) -> None:
        self.snapshot = snapshot
        self._before: dict[Key, Record] = {}
        self._slides: dict[tuple[str, ...], dict[Key, Record]] = defaultdict(dict)
        self._shared: dict[Key, Record] = {}
        self._loaded = set(SLIDE_KINDS)
        for kind in SLIDE_KINDS:
            self._load(snapshot.find(kind, slide_id=slide_ids))

    def get(self, kind: type[R], *key: str) -> R | None:
        return cast(R | None, self._records_for(kind, key).get((kind, key)))

    def of(self, slide: tuple[str, ...], kind: type[R]) -> list[R]:
        """One slide's records of a kind."""
        return [record for record in self._slides[slide].values() if isinstance(record, kind)]

    def put(self, record: Record) -> None:
        self._records_for(type(record), record.key)[type(record), record.key] = record

    def delete(self, *records: Record | None) -> None:
        for record in filter(None, records):
            self._records_for(type(record), record.key).pop((type(record), record.key), None)

    def bind(self, record: Definition) -> None:
        """Define a model, reference, tiling or cohort, or refuse it if its name stands for another.

        A model's name is bound to one recipe, a tiling's to one rule, and a cohort's to one origin.
        """
        held = self.get(type(record), *record.key)
        if isinstance(record, Model) and not (record.recipe or record.origin):
            ours = held.origin if isinstance(held, Model) and self.snapshot.is_home(held.origin) else None
            record = replace(record, origin=ours or self.snapshot.new_origin())
        if held is None and isinstance(record, Model):
            self.delete(self.get(Reference, record.model))  # release 0.2.0 leaves it when it takes a model away
        if held is None:
            self.put(record)
        elif held != record:
            require_same(held, record)

    def events(self) -> list[Event]:
        """The events that turn the version into this draft."""
        for slide in list(self._slides):
            self._tidy(slide)
        after = self._shared | {key: record for home in self._slides.values() for key, record in home.items()}
        deleted = [Deleted(record) for key, record in self._before.items() if key not in after]
        return [*deleted, *(record for key, record in after.items() if self._before.get(key) != record)]

    def _tidy(self, key: tuple[str, ...]) -> None:
        """Drop grids and slides that lost their last model, and rewrite grids that name the wrong patient."""
        slide = self.get(Slide, *key)
        used = {(vectors.tiling, vectors.grid) for vectors in self.of(key, Vectors)}
        parts: list[Grid | TileColumns] = [*self.of(key, Grid), *self.of(key, TileColumns)]
        self.delete(*(part for part in parts if (part.tiling, part.grid) not in used))
        tilings = {name for tiling, _ in used for name in (tiling, EVERY_TILING)}
        if not used:
            self.delete(slide)
        self.delete(*(part for part in self.of(key, Attachment) if part.tiling not in tilings))
        for grid in self.of(key, Grid):
            if slide and grid.patient_id != slide.patient_id:
                ids = (slide.cohort, slide.patient_id, slide.slide_id, grid.tiling)
                written = files.write_grid(self.snapshot.folder, self.snapshot.read(grid), ids)
                self.snapshot.scratch.append(written["file"])
                self.put(replace(grid, patient_id=slide.patient_id, **written))

    def _records_for(self, kind: type[Record], key: tuple[str, ...]) -> dict[Key, Record]:
        """The dict that holds a record: its slide's, or the shared one. A kind is loaded at its first use."""
        if kind not in self._loaded:
            self._loaded.add(kind)
            self._load(self.snapshot.models.values() if kind is Model else self.snapshot.find(kind))
        return self._slides[key[:2]] if kind in SLIDE_KINDS else self._shared

    def _load(self, records: Iterable[Record]) -> None:
        for record in records:
            self._before[type(record), record.key] = record
            self.put(record)


def require_same(held: Definition, given: Definition) -> None:
    """Refuse another recipe, rule or origin under a name that is taken, with the differences."""
    if isinstance(held, Reference) and isinstance(given, Reference):
        require_repeated(held, given)
        return
    old, new = _terms(held), _terms(given)
    names = [n for n in old | new if n not in old or n not in new or without_paths(old[n]) != without_paths(new[n])]
    if names:
        differences = "; ".join(f"{n}: stored {old.get(n, 'nothing')}, given {new.get(n, 'nothing')}" for n in names)
        what = {Model: "recipe", TilingRule: "rule", CohortOrigin: "origin"}[type(given)]
        raise ConflictError(
            f"The {given.KIND} {given.key[0]!r} is bound to another {what} ({differences}). Use another name."
        )


def without_paths(value: Any) -> Any:
    """A recipe as it is shared and compared: a hash stands in for each text that holds a path."""
    if isinstance(value, dict):
        return {name: without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    is_path = isinstance(value, str) and PATH.search(value)
    return f"path:{xxhash.xxh3_64_hexdigest(value.encode())}" if is_path else value


def _terms(record: Definition) -> dict[str, Any]:
    """What a definition is compared by, under the names that an error shows."""
    if isinstance(record, Model):
        fixed = {"width": record.dim, "stored dtype": record.dtype, "origin (no recipe is known)": record.origin}
        return {f"recipe {name}" if name in fixed else name: value for name, value in record.recipe.items()} | fixed
    return record.rule if isinstance(record, TilingRule) else {"origin": cast(CohortOrigin, record).origin}


def other_patient(slide: Slide, patient_id: str) -> ConflictError:
    """The error for a slide that is given with another patient than it has."""
    return ConflictError(
        f"Slide {slide.slide_id} of cohort {slide.cohort} belongs to patient {slide.patient_id}, not {patient_id}. "
        "If that is wrong, correct it with `tilebank reassign`."
    )
