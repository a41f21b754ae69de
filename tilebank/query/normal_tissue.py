"""Which slides a patient's label does not describe: those of normal tissue, unless they were asked for."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import polars as pl

from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE, Catalog
from tilebank.query.labels.sample_kinds import (
    NORMAL,
    SAMPLE_KIND,
    BuiltIn,
    kind_in_words,
    sample_kinds,
    stated_kinds,
    stating_labels,
)
from tilebank.store.records import Grid, PatientLabels, SlideLabels
from tilebank.store.write.labels import with_dependents

REASON = "normal tissue"
HOW_TO_ASK = f"To use normal tissue, list its slides, or name {SAMPLE_KIND} in the condition."

_known: WeakKeyDictionary[Catalog, pl.DataFrame] = WeakKeyDictionary()


class SelectionStep(NamedTuple):
    """The slides that a user listed, or that met a condition. It may ask for normal tissue."""

    slides: pl.DataFrame
    condition: str | None = None
    params: Any = None


def normal_slides(catalog: Catalog) -> pl.DataFrame:
    """The ids of the slides of normal tissue. A cohort's own slide label `sample_kind` overrules a barcode."""
    if catalog not in _known:
        kinds = sample_kinds(catalog)
        if _has_own_kinds(catalog):
            own = stated_kinds(catalog, SAMPLE_KIND)
            kinds = own.fill_null(kinds) if catalog.levels[SAMPLE_KIND] == "slide" else kinds.fill_null(own)
        _known[catalog] = catalog.all_slides.select(IDS).filter(kinds == NORMAL)
    return _known[catalog]


def describes_tumor(catalog: Catalog, labels: Iterable[str]) -> bool:
    """Whether some of these labels is a patient's, and none is of tiles or tells normal tissue from the rest."""
    levels = {name: catalog.level(name) for name in map(catalog.label, labels)}
    if "tile" in levels.values() or not ("patient" in levels.values() or _inherits(catalog, levels)):
        return False
    return normal_slides(catalog).is_empty() or not any(_tells_normal(catalog, name) for name in levels)


def _inherits(catalog: Catalog, labels: Iterable[str]) -> bool:
    """Whether a normal slide has one of these slide labels, or an input of one, only from its patient."""
    normal = normal_slides(catalog)
    if normal.is_empty():
        return False
    snapshot = catalog.snapshot
    asked = set(labels)
    patients = {r.key: r.values for r in snapshot.find(PatientLabels, patient_id=set(normal["patient_id"]))}
    slides = {r.key: r.values for r in snapshot.find(SlideLabels, slide_id=set(normal["slide_id"]))}
    inherited: set[tuple[str, ...]] = {
        (cohort, name)
        for cohort, patient, slide in normal.select("cohort", "patient_id", "slide_id").rows()
        for name in patients.get((cohort, patient), {}).keys() - slides.get((cohort, slide), {}).keys()
        if catalog.levels.get(name) == "slide"
    }
    return any(name in asked for _, name in with_dependents(inherited, catalog.columns))


def unasked(catalog: Catalog, ids: pl.DataFrame, selections: Iterable[SelectionStep]) -> pl.DataFrame:
    """The slides among `ids` that are normal tissue, and that none of the selections asked for."""
    normal = normal_slides(catalog)
    if normal.is_empty():
        return normal
    gone = ids.join(normal, on=SLIDE, how="semi", maintain_order="left")
    for selection in selections:
        gone = gone.join(_asked(catalog, selection), on=SLIDE, how="anti", maintain_order="left")
    # A patient's own vector is stored as if it were a slide. It goes with the last of their real ones.
    stand_ins = ids.join(catalog.snapshot.table(Grid).filter(layout="patient"), on=SLIDE, how="semi")
    others = ids.join(pl.concat([gone, stand_ins]), on=SLIDE, how="anti")
    orphans = stand_ins.join(gone, on=PATIENT, how="semi").join(others, on=PATIENT, how="anti")
    return pl.concat([gone, orphans]).unique(maintain_order=True)


def _has_own_kinds(catalog: Catalog) -> bool:
    own = (column for column in catalog.columns if column.cohort in catalog.cohorts and column.name == SAMPLE_KIND)
    return any(column.level != "tile" and not isinstance(column, BuiltIn) for column in own)


def _kind_columns(catalog: Catalog) -> set[str]:
    """The columns that call some slide normal. A `tissue_type` of colon and lung is not one."""
    names = stating_labels(catalog) + ([SAMPLE_KIND] if catalog.levels.get(SAMPLE_KIND) in ("patient", "slide") else [])
    return {name for name in names if (stated_kinds(catalog, name) == NORMAL).any()}


def _tells_normal(catalog: Catalog, label: str) -> bool:
    """Whether normal tissue is a class of this label, in the whole cohorts.

    Where each patient has one slide, a table of slides loads such a label as the patient's.
    """
    if label in (SAMPLE_KIND, *stating_labels(catalog)) and label in _kind_columns(catalog):
        return True
    rows = catalog.of_slides(catalog.all_slides.select(IDS), [label], text=True).drop_nulls(label)
    normal = set(rows.join(normal_slides(catalog), on=SLIDE, how="semi")[label])
    others = set(rows.join(normal_slides(catalog), on=SLIDE, how="anti")[label])
    if len(normal) != 1 or not others or normal & others:
        return False
    # A slide label such as frozen against FFPE may part the two by chance.
    two_classes = len(others) == 1 and (catalog.level(label) == "patient" or kind_in_words(label) is not None)
    return two_classes or kind_in_words(str(*normal)) == NORMAL


def _asked(catalog: Catalog, selection: SelectionStep) -> pl.DataFrame:
    """The slides that a selection asks for, even if they are normal tissue.

    That is all of a list, and of a condition that names the kind or picks only normal slides. Else those named by id.
    """
    slides, condition, params = selection
    if condition is None or (used := words(condition)) & _kind_columns(catalog):
        return slides
    by_slide = used & {"slide_id", "path", *catalog.names("slide")}
    if by_slide and "select" not in used and slides.join(normal_slides(catalog), on=SLIDE, how="anti").is_empty():
        return slides
    return slides.filter(pl.col("slide_id").is_in([*re.findall(r"'([^']*)'", condition), *_texts(params)]))


def _texts(params: Any) -> Iterator[str]:
    if isinstance(params, str):
        yield params
    elif isinstance(params, Iterable):
        for value in params.values() if isinstance(params, Mapping) else params:
            yield from _texts(value)
