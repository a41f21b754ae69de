"""Each patch's patient, split and labels: from its path, a pattern, or a tile table."""

import re
from collections import defaultdict
from typing import Any

import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.ingest.patches.sources import Patch, tidy_path
from tilebank.ingest.tables.read import PATIENT_COLUMNS, Table, read_table
from tilebank.names import RESERVED, TCGA_PATIENT, identifier
from tilebank.output.progress import log

PATH_COLUMNS = ("path", "filename", "file", "image_name", "image", "patch")
_SLIDES = ("patch_slide_id", "slide", "slide_name", "wsi")
# A folder called `train`, or a file like PCam's `..._split_train_x.h5`.
_SPLIT = r"(?i)(?:^|/|_split_)(train|training|val|valid|validation|test|testing)(?:/|_x\.h)"


def describe(patches: list[Patch], tile_table: Any, pattern: str | None) -> tuple[pl.DataFrame, list[str]]:
    """A text frame of `patch`, `patient_id` (null if unknown) and labels; and the table's paths that match no patch.

    The table overrules the pattern, which overrules the folders. Patches that either leaves out have no row.
    """
    columns = {"patch": "name", "patient_id": "section", "label": "label"}
    frame = pl.DataFrame(
        {column: [getattr(patch, field) for patch in patches] for column, field in columns.items()},
        dict.fromkeys(columns, pl.String),
    ).with_columns(
        pl.col("patient_id").fill_null(pl.col("patch").str.extract(TCGA_PATIENT, 0)),
        split=pl.col("patch").str.extract(_SPLIT).str.to_lowercase(),
    )
    if frame["patient_id"].is_null().all():
        frame = frame.with_columns(patient_id=_patient_folders(frame))
    if pattern is not None:
        frame = _overrule(frame, _matches(frame["patch"], pattern), "--pattern")
    absent: list[str] = []
    if tile_table is not None:
        table = read_table(tile_table)
        listed, absent = _listed(table, [patch.name for patch in patches])
        if set(listed.columns) - {"patch", "patient_id", "split"} and "<label>" not in (pattern or ""):
            frame = frame.drop("label")  # the table has the labels, so the folders are not classes
        frame = _overrule(frame, listed, table.name)
    # As for whole slides, a slide stands for its own patient, so that its patches stay on one side of a split.
    frame = frame.with_columns(pl.coalesce("patient_id", *(name for name in _SLIDES if name in frame)))
    empty = [name for name in frame.columns if name != "patient_id" and frame[name].is_null().all()]
    return frame.drop(empty).sort("patch"), absent


def column_names(names: list[str], prefix: str) -> dict[str, str]:
    """SQL names for a table's labels. One that would shadow a fixed column gets a prefix: `x` becomes `patch_x`."""
    taken = RESERVED | {prefix}
    renamed = {}
    for name in names:
        column = identifier(name)
        renamed[name] = f"{prefix}_{column}" if column in taken else column
    if len(set(renamed.values())) < len(renamed):
        raise InputError(f"Two of the columns {listing(names, 12)} differ only in case or punctuation. Rename one.")
    return renamed


def _patient_folders(frame: pl.DataFrame) -> pl.Series:
    """The patients of a set laid out as `PATIENT/CLASS/PATIENT_*.png`, where classes recur; otherwise nulls."""
    folder, start = frame["patch"].str.extract_groups(r"([^/]+)/[^/]+/([^/]+)$").struct.unnest()
    prefix = pl.lit(folder.str.replace_all("-", "_") + "_")
    named = start.str.replace_all("-", "_").str.starts_with(prefix).fill_null(False)
    recurring = frame.select("label", folder).n_unique() > frame["label"].n_unique()
    splits = (folder + "/").str.contains(_SPLIT).any()
    return folder if named.all() and recurring and not splits else frame["patient_id"]


def _overrule(frame: pl.DataFrame, given: pl.DataFrame, source: str) -> pl.DataFrame:
    kept = frame.select(name for name in frame.columns if name == "patch" or name not in given).join(given, on="patch")
    if kept.is_empty():
        raise InputError(f"{source} fits none of the patches, which have names like {frame['patch'][0]}. Correct it.")
    if len(kept) < len(frame):
        left_out = frame.join(kept, on="patch", how="anti")["patch"]
        log.warning(f"{source} leaves out {len(left_out):,} of {len(frame):,} patches: {listing(left_out, 3)}.")
    return kept


def _matches(names: pl.Series, pattern: str) -> pl.DataFrame:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--pattern is not a regular expression ({error}). Correct it.") from error
    found = {name: match for name in names if (match := regex.search(name))}
    columns = column_names(list(regex.groupindex), "patch")
    columns |= {group: "patient_id" for group in columns if group in ("patient", "patient_id")}
    if regex.groups and not columns:
        raise UsageError("Name the groups of --pattern, as in '^(?P<patient>[^/]+)/(?P<label>[^/]+)/'.")
    values = {column: [match[group] or None for match in found.values()] for group, column in columns.items()}
    return pl.DataFrame({"patch": list(found), **values}).cast(pl.String)


def _listed(table: Table, names: list[str]) -> tuple[pl.DataFrame, list[str]]:
    path = table.require(*PATH_COLUMNS)
    patient = table.find(*PATIENT_COLUMNS)
    split = table.find("split", "partition")
    by_file = defaultdict(list)
    for name in names:
        by_file[name.rpartition("/")[2]].append(name)
    known = set(names)
    matched = []
    absent = []
    for row, entry in zip(table.rows, table.frame[path], strict=True):
        entry = tidy_path(entry or "")
        # Tables often start their paths a folder above or below the patches' own.
        near = (n for n in by_file[entry.rpartition("/")[2]] if n.endswith(f"/{entry}") or entry.endswith(f"/{n}"))
        fits = [entry] if entry in known else list(near)
        if len(fits) > 1:
            raise InputError(f"{table.name}, row {row}: {entry} could be {listing(fits, 2)}. Give its folders too.")
        matched.append(fits[0] if fits else None)
        if not fits:
            absent.append(entry or f"row {row} of {table.name}")
    labels = column_names([name for name in table.frame.columns if name not in (path, patient, split)], "patch")
    columns = {"patch": pl.Series(matched, dtype=pl.String)} | {labels[name]: table.values(name) for name in labels}
    columns |= {to: table.text(name) for name, to in ((patient, "patient_id"), (split, "split")) if name}
    frame = pl.DataFrame(columns).drop_nulls("patch").unique(maintain_order=True)
    twice = frame.filter(pl.col("patch").is_duplicated())["patch"].unique(maintain_order=True)
    if len(twice):
        raise InputError(f"{table.name} has rows that disagree for {count(len(twice), 'path')}: {listing(twice, 3)}.")
    return frame, absent
