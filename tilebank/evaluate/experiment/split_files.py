"""Published splits as they come: one table, or a folder with a file for each fold, each part, or both."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.evaluate.experiment.split_tables import SplitReader, in_natural_order
from tilebank.ingest.tables.read import read_table
from tilebank.names import BOTH_PARTS, MAX_FOLDS, PARTS
from tilebank.output.progress import log

_SUFFIX = re.compile(r"\.(csv|tsv|txt|xlsx|parquet)(\.(gz|zip))?$", re.IGNORECASE)
_NUMBERED = re.compile(r"(splits?|folds?|cv|k)[\W_]*\d+", re.IGNORECASE)
_WHOLE = ""  # in place of a part, for a file whose name tells none

Files = dict[str, Path]  # of one fold, by part


def read_split(source: Any, reader: SplitReader) -> pl.DataFrame:
    """A column of parts or folds for each split, with a row for each of the reader's. Null leaves one out."""
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if source.is_dir():
            return _of_folder(source, reader)
    table = read_table(source)
    if (columns := reader.parts(table)) is not None:
        return columns
    fold, part = _fold_and_part(table.name)
    if part in ("test", "validation") or (part == _WHOLE and _NUMBERED.search(fold)):
        return _tested_in_turn({_SUFFIX.sub("", table.name): reader.listed(table)}, table.name)
    raise InputError(
        f"{table.name} needs patient_id, slide_id or patch, and split, fold or fold_0, fold_1... "
        "If it lists one part, give the folder that has a file for each, such as train.csv and test.csv."
    )


def _of_folder(folder: Path, reader: SplitReader) -> pl.DataFrame:
    columns: dict[str, pl.Series] = {}
    tested: dict[str, pl.Series] = {}
    for name, files in _folds_in(folder).items():
        if _WHOLE in files:
            table = read_table(files[_WHOLE])
            if (found := reader.parts(table)) is None:
                tested[name] = reader.listed(table)
            else:
                columns |= {name if found.width == 1 else f"{name}/{each.name}": each for each in found}
        elif "train" not in files and len(files) == 1:
            tested[name] = reader.listed(read_table(*files.values()))
        else:
            marks = (pl.when(reader.listed(read_table(path))).then(pl.lit(part)) for part, path in files.items())
            columns[name] = pl.select(pl.concat_str(marks, separator=BOTH_PARTS, ignore_nulls=True).replace("", None))[
                :, 0
            ]
    if columns and tested:
        raise InputError(f"In {folder}, {listing(tested)} has only one part, unlike {listing(columns)}. Complete it.")
    return pl.DataFrame(columns) if columns else _tested_in_turn(tested, folder.name)


def _tested_in_turn(tested: dict[str, pl.Series], source: str) -> pl.DataFrame:
    """Splits from lists of whom to test. Lists that share nobody train each other; else all the others train."""
    frame = pl.DataFrame(tested)
    times = frame.sum_horizontal()
    are_folds = len(tested) > 1 and times.max() == 1
    if not are_folds and any(2 * listed.sum() > len(listed) for listed in tested.values()):
        raise InputError(
            f"{source} lists most of the selection and gives no parts, so it cannot be whom to test. "
            "Add a column `split` of train and test, or give a folder with train.csv and test.csv."
        )
    log.info(f"{source} lists whom to test, so {'the other lists train' if are_folds else 'everyone else trains'}.")
    others = pl.when(times > 0).then(pl.lit("train")) if are_folds else pl.lit("train")
    return frame.select(pl.when(each).then(pl.lit("test")).otherwise(others).alias(each.name) for each in frame)


def _folds_in(folder: Path) -> dict[str, Files]:
    """The files of each fold, in the order of their numbers. A part that has no fold's number belongs to all."""
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "_")))
    paths = _tables_in(folder)
    if not any(_NUMBERED.search(path.name) for path in paths):
        paths += [path for each in inner if re.search(r"\d", each.name) for path in _tables_in(each)]
    folds: dict[str, Files] = defaultdict(dict)
    for path in paths:
        fold, part = _fold_and_part(path.name)
        fold = "/".join(filter(None, [path.parent.name if path.parent != folder else "", fold]))
        if (other := folds[fold].setdefault(part, path)) != path:
            raise InputError(f"{folder} has both {other.name} and {path.name} for one part. Keep one of them there.")
    folds = {name: files for name, files in folds.items() if name.removesuffix("_bool") not in folds.keys() - {name}}
    by_part = {name: {p: path for p, path in files.items() if p != _WHOLE} for name, files in folds.items()}
    by_part = {name: files for name, files in by_part.items() if files}
    whole = {name: {_WHOLE: files[_WHOLE]} for name, files in folds.items() if _WHOLE in files}
    numbered = {name: files for name, files in whole.items() if _NUMBERED.search(name) or "/" in name}
    if each_fold := {name: files for name, files in by_part.items() if re.search(r"\d", name)}:
        common = {part: path for name in by_part.keys() - each_fold.keys() for part, path in by_part[name].items()}
        by_part = {name: common | files for name, files in each_fold.items()}
    chosen = by_part if any(len(files) > 1 for files in by_part.values()) else numbered or by_part
    if not chosen and len(whole) == 1:
        chosen = whole
    if not chosen or len(chosen) > MAX_FOLDS:
        advice = f" Give one of its folders: {listing(each.name for each in inner)}." if inner and not chosen else ""
        raise InputError(
            f"{folder} needs up to {MAX_FOLDS} splits, as splits_0.csv, splits_1.csv... or as a file for each part, "
            f"such as train.csv and test.csv. It has: {listing(path.name for path in paths) if paths else 'no table'}."
            f"{advice}"
        )
    unused = set(paths) - {path for files in chosen.values() for path in files.values()}
    if names := sorted(path.name for path in unused if "_bool." not in path.name):
        log.warning(f"Passed over {count(len(names), 'table')} in {folder.name}: {listing(names)}.")
    return {name or "split": chosen[name] for name in sorted(chosen, key=in_natural_order)}


def _tables_in(folder: Path) -> list[Path]:
    """Its tables, but for hidden ones, and the counts that CLAM writes beside a split."""
    paths = (path for path in folder.iterdir() if path.is_file() and _SUFFIX.search(path.name))
    return sorted(p for p in paths if not re.search(r"^[.~]|_descriptor\.|^(readme|licen[cs]e)", p.name.lower()))


def _fold_and_part(file_name: str) -> tuple[str, str]:
    """What a file's name tells: `fold3_val.csv` is the part `validation` of `fold3`."""
    stem = _SUFFIX.sub("", file_name)
    named = [word for word in re.finditer(r"[^\W\d_]+", stem) if word[0].lower() in PARTS]
    if len(named) != 1:
        return stem, _WHOLE
    [word] = named
    return re.sub(r"[\W_]+", "_", f"{stem[: word.start()]}_{stem[word.end() :]}").strip("_"), PARTS[word[0].lower()]
