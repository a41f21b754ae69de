"""Subsamples and folds that depend only on the seed and the ids, and the copies that must stay on one side."""

import json
import operator
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray

from tilebank.errors import QueryError, count
from tilebank.output.progress import log
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.people import person_key, warn_of_namesakes
from tilebank.store.records import Slide, Vectors
from tilebank.store.snapshot import Snapshot

MAX_CLASSES = 10  # a number with more distinct values is stratified by its quartiles
MAX_COPIES = 5  # vectors that more patients share, and over a tenth of their cohort, may be a placeholder
PLACEHOLDER_SHARE = 0.75  # they are one if more of the cohort than this has such vectors, as only test data does

_known_repeats: WeakKeyDictionary[Snapshot, tuple[pl.DataFrame, pl.DataFrame]] = WeakKeyDictionary()


def patient_hashes(patients: pl.DataFrame, purpose: str, seed: int) -> NDArray[np.uint64]:
    """A random number for each patient, which no other patient changes."""
    salt = xxhash.xxh3_64_intdigest(f"{purpose} {operator.index(seed)}".encode())
    ids = patients.select(PATIENT).rows()
    return np.array([xxhash.xxh3_64_intdigest(json.dumps(row).encode(), salt) for row in ids], np.uint64)


def strata(slides: pl.DataFrame, columns: Sequence[str]) -> NDArray[np.int64]:
    """A class number for each patient. A missing value is a class, and so is each mix of values over their slides."""
    classes = {}
    for number, name in enumerate(columns):
        value = pl.col(name)
        if slides.schema[name].is_numeric() and slides[name].n_unique() > MAX_CLASSES:
            value = (value.rank("min") - 1) * 4 // value.count()
        classes[f"#{number}"] = value.cast(pl.String).fill_null("")
    joined = (pl.col(name).unique().sort().str.join("\n") for name in classes)
    patients = slides.select(*PATIENT, **classes).group_by(PATIENT, maintain_order=True).agg(joined)
    if not classes:
        return np.zeros(len(patients), np.int64)
    return (
        patients.select(pl.concat_str(list(classes), separator="\t").rank("dense") - 1)
        .to_series()
        .to_numpy()
        .astype(int)
    )


def nested_order(classes: NDArray[np.int64], hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """An order of patients in which every prefix keeps the class ratio (Webster's apportionment)."""
    by_class = np.lexsort((hashes, classes))
    sizes = np.bincount(classes)
    rank = np.empty(len(classes))
    rank[by_class] = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.lexsort((hashes, (rank + 0.5) / sizes[classes]))


def assign_folds(
    k: int, classes: NDArray[np.int64], groups: NDArray[np.int64], hashes: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Each patient's fold. Groups go, largest first, to the fold that has least of their classes."""
    members = np.split(np.lexsort((hashes, groups)), np.cumsum(np.bincount(groups))[:-1])
    totals = np.bincount(classes)
    held = np.zeros((k, len(totals)))
    sizes = np.zeros(k)
    folds = np.empty(len(classes), np.int64)
    for group in sorted(members, key=lambda group: (-len(group), classes[group[0]], hashes[group[0]])):
        own = classes[group]
        fold = np.lexsort((sizes, (held[:, own] / totals[own]).sum(axis=1)))[0]
        np.add.at(held[fold], own, 1)
        sizes[fold] += len(group)
        folds[group] = fold
    return folds


def copies(snapshot: Snapshot, slides: pl.DataFrame) -> pl.DataFrame:
    """The ids of those slides that another patient has a copy of, and a `link` that is equal for copies."""
    chosen = slides.select(SLIDE)
    vectors, files = (frame.join(chosen, on=SLIDE) for frame in _repeats(snapshot))
    if number := vectors.filter("placeholder").n_unique(SLIDE):
        log.warning(
            f"{count(number, 'slide')} have vectors that many patients share exactly. "
            "These are taken for placeholders, not copies of a slide, so they may lie on both sides of a split."
        )
    links = pl.concat([files, vectors.filter(~pl.col("placeholder")).select(files.columns)])
    return links.filter(pl.struct(PATIENT).n_unique().over("link") > 1).sort("link", *IDS)


def _repeats(snapshot: Snapshot) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The slides whose vectors, and those whose files, occur more than once in the store."""
    if snapshot not in _known_repeats:
        slides = snapshot.table(Slide)
        repeated = pl.col("link").is_duplicated()
        stored = snapshot.table(Vectors).select(*SLIDE, "model", link="content")
        stored = stored.join(slides.select(IDS), on=SLIDE).with_columns(everyone=_patients("cohort", "model"))
        sharing = _patients("cohort", "link")
        everyone = pl.col("everyone")
        vectors = stored.filter(repeated).with_columns(common=(sharing > MAX_COPIES) & (sharing > everyone / 10))
        widespread = _patients("cohort", "model", "common") > PLACEHOLDER_SHARE * everyone
        _known_repeats[snapshot] = (
            vectors.with_columns(placeholder=pl.col("common") & widespread),
            snapshot.table(Slide).select(*IDS, link="fingerprint").drop_nulls("link").filter(repeated),
        )
    return _known_repeats[snapshot]


def _patients(*per: str) -> pl.Expr:
    return pl.col("patient_id").n_unique().over(per)


def require_apart(snapshot: Snapshot, parts: dict[str, pl.DataFrame]) -> None:
    """Refuse a split that has one person, or two copies of one slide, in two of its parts."""
    slides = pl.concat(frame.select(*IDS, part=pl.lit(name)) for name, frame in parts.items())
    sides = pl.col("part").n_unique()
    people = slides.with_columns(person_key(slides, snapshot))
    if len(twice := people.filter(sides.over("person") > 1).sort(PATIENT)):
        own = twice.filter(person=twice["person"][0])
        patient, cohort = own["patient_id"][0], "+".join(own["cohort"].unique().sort())
        where = " and ".join(own["part"].unique().sort())
        raise QueryError(
            f"The split has {count(twice.n_unique('person'), 'patient')} on both sides: {patient} of cohort {cohort} "
            f"is in {where}. Give all slides of a patient one part."
        )
    warn_of_namesakes(snapshot, slides)
    linked = copies(snapshot, slides).join(slides, on=IDS, maintain_order="left")
    if len(across := linked.filter(sides.over("link") > 1)):
        first = across.filter(link=across["link"][0]).select(*SLIDE, "part").rows()
        names = " and ".join(f"{cohort}/{slide} ({part})" for cohort, slide, part in first)
        raise QueryError(f"The split has copies of one slide on both sides: {names}. Leave one out, or move it.")
