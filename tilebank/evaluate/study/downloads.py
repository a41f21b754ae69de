"""Ingesting the public data sets that a study describes, as they lie in a folder of downloads."""

from dataclasses import replace
from itertools import dropwhile, product
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import EncoderError, InputError, TilebankError, listing
from tilebank.evaluate.study.spec import Download, Study
from tilebank.evaluate.study.task import Task
from tilebank.ingest.importers.importing import import_features
from tilebank.ingest.labels.load import add_labels
from tilebank.ingest.patches.ingest import ingest_patches
from tilebank.ingest.patches.sources import patch_names
from tilebank.ingest.readers import find_slides
from tilebank.ingest.service.ingest import ingest
from tilebank.ingest.spots.ingest import ingest_spots
from tilebank.ingest.tables.read import read_table
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.engine.session import SqlEngine
from tilebank.store.bank import Bank

DEPTH = 4  # of the search for a marker. Any deeper, it would list millions of patches.
LFS_POINTER = b"version https://git-lfs"


def ingest_downloads(bank: Bank, study: Study, folder: Path, dry_run: bool, device: str | None) -> dict[str, str]:
    """Ingest the study's data sets that lie in `folder`, and return the cause for each that failed."""
    folder = folder.expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Give --downloads the one that holds the data sets.")
    failures = {}
    firsts: dict[str, Task] = {}  # tasks on one data set share its ingest
    for task in (task for task in study.task if task.download):
        firsts.setdefault(repr([task.cohort, task.models, task.swap, task.mean_token, _filled(task)]), task)
    for task in firsts.values():
        download = Download(**task.download)
        if (root := _root(task, folder)) is None:
            log.info(f"{task.name}: there is no {' or '.join(_markers(task))} in {folder}.")
            continue
        log.info(f"{task.name}: found in {root}.")
        try:
            if not dry_run:
                _ingest(bank, task, download, root, device)
        except EncoderError:
            raise
        except TilebankError as error:
            failures[task.name] = str(error)
            log.warning(f"{task.name}: {error}")
    return failures


def with_splits(study: Study, folder: Path) -> Study:
    """The study with the `download_splits` that lie in `folder` as its tasks' splits."""

    def found(task: Task) -> Task:
        root = _root(task, folder.expanduser()) if task.download and task.lacks_splits else None
        if root is None or not (paths := _matches(task, root, task.download_splits)):
            return task
        splits = {"splits": str(paths[0].absolute())}
        return replace(task, train=task.train | splits, probe=task.probe | splits)

    return replace(study, task=list(map(found, study.task)))


def _filled(task: Task) -> str:
    """The task's download as text, with its values."""
    return Template(repr(task.download)).safe_substitute(task.values)


def _markers(task: Task) -> list[str]:
    download = Download(**task.download)
    return _globs(task, download.marker or download.paths[0])


def _root(task: Task, folder: Path) -> Path | None:
    """The folder, at or below this one, that the paths of the task's download start from."""
    for depth, marker in product(range(DEPTH), _markers(task)):
        if found := sorted(folder.glob("*/" * depth + marker)):
            return found[0].parents[marker.count("/")]
    return None


def _matches(task: Task, root: Path, patterns: str) -> list[Path]:
    """What the first of the patterns that has any match finds."""
    found = ([root] if pattern == "." else sorted(root.glob(pattern)) for pattern in _globs(task, patterns))
    return next(filter(None, found), [])


def _globs(task: Task, patterns: str) -> list[str]:
    return [_checked(task, pattern) for pattern in task.filled(patterns).split("|")]


def _checked(task: Task, pattern: str) -> str:
    """Refuse a pattern that is absolute or would search for too long.

    Each `**` or `..` that follows a wildcard would walk the same folders again.
    """
    parts = Path(pattern).parts
    below_wildcard = dropwhile(lambda part: not set(part) & set("*?["), parts)
    if not pattern or Path(pattern).is_absolute() or parts.count("**") > 2 or ".." in below_wildcard:
        raise InputError(
            f"Task {task.name!r} has the glob {pattern!r}. Give a relative one, with ** at most twice, and no .. "
            "after a wildcard."
        )
    return pattern


def _ingest(bank: Bank, task: Task, download: Download, root: Path, device: str | None) -> None:
    """Ingest one data set from `root`, with its labels."""

    def matches(pattern: str) -> list[Path]:
        if not (found := _matches(task, root, pattern)):
            wanted = " or ".join(_globs(task, pattern))
            raise InputError(f"There is no {wanted} in {root}. Complete the download from {download.source}.")
        return found

    paths = [matches(pattern)[0] for pattern in download.paths]  # a folder sorts before its archive
    # An option such as "$mpp" stands for that entry of the task's `values`.
    values = {f"${name}": value for name, value in task.values.items()}
    options: dict[str, Any] = {name: values.get(str(value), value) for name, value in download.options.items()}
    options |= {name: matches(pattern)[0] for name, pattern in download.files.items()}
    models = [task.swap.get(name, name) for name in split_names(task.models)]
    if download.kind != "features":
        options |= {"cohort": task.cohort, "models": models, "mean_token": task.mean_token, "device": device}
    tables = {"sheet": _sheet(matches(download.sheet), download.header)} if download.sheet else {}

    def table(**files: list[str]) -> pl.DataFrame:
        engine = SqlEngine(tables | {"files": pl.DataFrame(files)} if files else tables)
        rows = engine.frame(task.filled(download.table))
        if rows.is_empty():
            raise InputError(f"The files in {listing(paths)} are not laid out as {download.source} gives them.")
        return _drawn(rows, **download.draw) if download.draw else rows

    if download.kind == "patches":
        ingest_patches(bank, paths, tile_table=table(path=patch_names(paths)) if download.table else None, **options)
    elif download.kind == "spots":
        labels = table()
        ingest_spots(bank, paths, **options)
        add_labels(bank, labels, cohort=task.cohort, id_column="slide_id", level="slide")
    elif download.kind == "slides":
        slides = {slide.slide_id: slide.path for slide in find_slides(paths)}
        labels = table(slide_id=list(slides))
        try:
            ingest(bank, [slides[name] for name in labels["slide_id"]], **options)
        finally:  # a slide that fails leaves the others usable
            if task.cohort in bank.refresh().origins:
                add_labels(bank, labels, cohort=task.cohort, id_column="slide_id", level="slide")
    elif download.kind == "features":
        if len(models) != 1:
            raise InputError(f"Its files hold one model's vectors, but it names {listing(models)}. Give one.")
        labels = table()
        try:
            import_features(bank, _listed(paths, labels["slide_id"]), cohort=task.cohort, model=models[0], **options)
        finally:
            if task.cohort in bank.refresh().origins:
                add_labels(bank, labels, cohort=task.cohort, id_column="slide_id", level="slide")
    else:
        raise InputError(f"A download's kind is patches, spots, slides or features, not {download.kind!r}. Correct it.")


def _listed(paths: list[Path], slides: pl.Series) -> list[Path]:
    """The archives among the paths, and the folders' files of these slides. A folder may hold other cohorts' too."""
    names = set(slides)
    files = [file for path in paths if path.is_dir() for file in sorted(path.rglob("*")) if file.stem in names]
    if not (found := [path for path in paths if not path.is_dir()] + files):
        raise InputError(f"No file in {listing(paths)} is of a slide in its table. Complete the download.")
    with found[0].open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{found[0].parent} holds Git LFS pointers, not the files. Run `git lfs pull` there.")
    return found


def _sheet(paths: list[Path], header: list[str]) -> pl.DataFrame:
    """Read a data set's sheets as one table of text, with the name of each row's `file`."""
    frames = []
    for path in paths:
        if header:
            frame = pl.read_csv(path.read_bytes(), has_header=False, infer_schema=False)
            frame = frame.select(pl.nth(number).alias(name) for number, name in enumerate(header))
        else:
            frame = read_table(path).frame
        frames.append(frame.with_columns(file=pl.lit(path.name)))
    return pl.concat(frames, how="diagonal")


def _drawn(rows: pl.DataFrame, *, by: str, into: str, seed: int, shares: dict[str, Any]) -> pl.DataFrame:
    """eva's stratified draw: one generator shuffles each class in turn, and each part takes its share, rounded down."""
    random = np.random.default_rng(seed)
    parts: list[str | None] = [None] * len(rows)
    for value in rows[by].unique().sort():
        members = random.permutation((rows[by] == value).arg_true().to_numpy())
        names = [name for name, share in shares.items() for _ in range(int(share * len(members)) or 1)]
        for row, name in zip(members, names, strict=False):
            parts[row] = name
    return rows.with_columns(pl.Series(into, parts, pl.String)).drop_nulls(into)
