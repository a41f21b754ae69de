"""One probe run: several models on the same samples and folds, written to one folder."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xxhash

from tilebank.errors import InputError, QueryError, count, listing
from tilebank.evaluate.options import ProbeOptions
from tilebank.evaluate.probes import results
from tilebank.evaluate.probes.protocols import Protocol, Result, Task, checked_protocol, spellings
from tilebank.evaluate.probes.samples import EXPRESSION, Samples, gather
from tilebank.evaluate.probes.splits import (
    NO_ROWS,
    PARTS,
    Fold,
    as_text,
    few_shot,
    given_folds,
    grouped_folds,
    groups_by_class,
)
from tilebank.evaluate.runs import folders, run_folder
from tilebank.evaluate.runs.folders import OccupiedError, Record
from tilebank.ingest.spots.expression import read_genes
from tilebank.names import identifier, split_names
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.query.cohort import Cohort, select
from tilebank.store.bank import Bank
from tilebank.store.snapshot import Snapshot

MOST_CLASSES = 1000
UNITS = ("tile", "slide", "patient")


@takes(ProbeOptions)
def probe(bank: Bank, options: ProbeOptions) -> pl.DataFrame:
    """Score frozen vectors with `logistic`, `sgd`, `ridge` or `abmil`. Writes a run folder and returns its summary.

    Each of `models` is scored on its own, and may be a concatenation; `mean_token` adds each one's CLS+mean. A sample
    is a tile, a slide or a patient (`per`), by default as the label is. `splits` is a label, a table, or "none"; by
    default the label `split` is used if there is one, and otherwise `folds` folds by patient for each seed. `test`
    names cohorts to report on instead. `shots` adds fits on that many samples a class. Of two classes, AUPRC and F1 are
    those of `positive`.

    Options of one protocol: `preset` and `steps` (sgd); `epochs` and `bag_size` (abmil); `learning_rate`, `batch_size`,
    `patience` and `device` (both); `genes` (ridge, whose label is "expression" or numeric labels joined by +).
    """
    given = {name: value for name, value in vars(options).items() if value is not None}
    return _probe(bank, **given)


def _probe(
    bank: Bank,
    *,
    cohort: str,
    label: str,
    models: str | Iterable[str],
    protocol: str = "logistic",
    out: str | os.PathLike[str],
    where: str | None = None,
    tiling: str | None = None,
    per: str | None = None,
    test: str | Iterable[str] = (),
    splits: Any = None,
    folds: int = 5,
    seeds: int = 5,
    seed: int = 0,
    shots: Iterable[int] = (),
    mean_token: bool = False,
    positive: str | None = None,
    **options: Any,
) -> pl.DataFrame:
    options, shots = {key: value for key, value in options.items() if value is not None}, sorted(set(shots))
    method = checked_protocol(protocol, options, folds=folds, seeds=seeds, seed=seed, shots=shots)
    folder, earlier = folders.claim(out, "probe")
    snapshot, home, test = bank.snapshot, split_names(cohort), split_names(test)
    if set(home) & set(test):
        raise InputError("--test names a cohort that is trained on. Name another, or leave it out to use folds.")
    everyone, names = select(snapshot, [*home, *test]), _model_names(snapshot, models, mean_token)
    labels = _labels(everyone, label, protocol)
    per = _unit(everyone, labels, per, protocol)
    automatic = splits is None and any(c.name == "split" and c.cohort in home for c in everyone.catalog.columns)
    given = "split" if automatic else None if isinstance(splits, str) and splits == "none" else splits
    samples = gather(everyone, names, labels, per, where=where, tiling=tiling, splits=given)
    if automatic and samples.splits.to_series().drop_nulls().n_unique() < 2:  # all in a folder called train
        samples = replace(samples, splits=pl.DataFrame())
    task = replace(_task(samples, protocol, options), positive=positive)
    if positive is not None and (len(task.names) != 2 or positive not in task.names):
        raise InputError(f"--positive must name one of two classes. {label} has {listing(task.names)}.")
    plan = _folds(task, test, folds, range(seed, seed + seeds))
    plan = [few_shot(fold, task.y, number) for number in shots for fold in plan] + plan

    settings: dict[str, Any] = {"cohort": cohort, "label": label, "models": names, "protocol": protocol, "per": per}
    settings |= {"where": where, "test": list(test), "splits": samples.splits.columns, "shots": shots}
    settings |= {"folds": 1 + max(fold.number for fold in plan), "seeds": list(range(seed, seed + seeds))}
    settings |= {"genes": task.names} if "genes" in options else {}
    parts = dict.fromkeys(split_names(names))
    record = run_folder.provenance(snapshot, "probe", parts, samples.source.tiling, settings, [*home, *test])
    record = run_folder.placed(record, snapshot, folder) | {
        "training": method.describe(options),
        **results.describe(task),
    }
    if where and record["settings"]["where"] != where:  # conditions that differ only in a folder are told apart
        record["where_hash"] = folders.content_hash(where.encode())
    if earlier and earlier.get("complete"):
        _require_same_probe(folder, earlier, record, settings)
    log.info(f"{protocol} on {count(len(task.y), per)}: {count(len(plan), 'fold')} for each of {listing(names)}.")
    return results.write(folder, record, task, plan, {name: _fit(method, task, name, plan) for name in names})


def _require_same_probe(folder: Path, earlier: Record, record: Record, settings: dict[str, Any]) -> None:
    """`settings` are as they were given, which is how a folder without hashes has them."""
    recorded = record["settings"] if folders.is_hashed(earlier) else settings
    changes = run_folder.differences(earlier.get("settings"), recorded, "settings")
    if not changes and folders.is_hashed(earlier) and earlier.get("where_hash") != record.get("where_hash"):
        changes = ["its --where names another path"]
    others = [
        run_folder.differences(earlier.get("training"), each, "training") for each in spellings(record["training"])
    ]
    changes += others[0] if all(others) else []
    if changes:
        raise OccupiedError(f"{folder} holds another probe ({listing(changes, 3)}). Give another --out.")


def _model_names(snapshot: Snapshot, models: str | Iterable[str], mean_token: bool) -> list[str]:
    """As the store spells them, each followed by its CLS+mean if that is asked for."""
    names = []
    for model in [models] if isinstance(models, str) else models:
        name = "+".join(snapshot.model(part).model for part in split_names(model))
        names += [name, results.with_mean_token(name)] if mean_token else [name]
    return list(dict.fromkeys(names))


def _unit(cohort: Cohort, labels: list[str], per: str | None, protocol: str) -> str:
    """What a sample is: by default, what the finest label belongs to."""
    levels = [cohort.level(name) for name in labels] or ["tile"]
    per = per or next(unit for unit in UNITS if unit in levels)
    if per not in UNITS or ("tile" in levels and per != "tile"):
        raise InputError(
            f"{listing(labels or [EXPRESSION])} cannot be probed per {per}. "
            "A tile label needs tiles; others also take slide or patient."
        )
    if protocol == "abmil" and per == "tile":
        raise InputError("abmil learns from bags, so it needs a label of patients or slides. For tiles use logistic.")
    return per


def _labels(cohort: Cohort, label: str, protocol: str) -> list[str]:
    """The columns to predict, or none for the spots' expression."""
    try:
        return list(map(cohort.catalog.label, split_names(label) if protocol == "ridge" else [label]))
    except QueryError as error:
        if protocol == "ridge" and identifier(label) == EXPRESSION:
            return []
        if "spot" in cohort.catalog.names("tile"):
            raise QueryError(f"{error} For genes, give --label {EXPRESSION} --protocol ridge.") from None
        raise


def _task(samples: Samples, protocol: str, options: dict[str, Any]) -> Task:
    labels, genes = samples.labels, options.get("genes")
    if not labels.width:
        names, y = samples.expression(None if genes is None else read_genes(genes))
        return Task(samples, y, names, options, choose_genes=genes is None)
    if protocol == "ridge":
        if genes is not None or not all(dtype.is_numeric() for dtype in labels.dtypes):
            raise InputError(f"ridge needs numeric labels, or --label {EXPRESSION}, which alone takes --genes.")
        return Task(samples, labels.to_numpy().astype(float), labels.columns, options)
    values = labels.to_series()
    names = as_text(values.unique().sort()).to_list()
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"{values.name} has the values {listing(names)}, and {protocol} needs 2 to {MOST_CLASSES:,} classes. "
            "Check the selection; for a number, use --protocol ridge."
        )
    return Task(samples, values.rank("dense").to_numpy().astype(int) - 1, names, options)


def _folds(task: Task, test: tuple[str, ...], count_of_folds: int, seeds: range) -> list[Fold]:
    samples, y = task.samples, task.y if task.y.ndim == 1 else None
    splits, groups = samples.splits, samples.groups
    if test:  # the training cohort's own validation part still serves
        own = as_text(splits.to_series()).str.to_lowercase() if splits.width == 1 else pl.lit("train")
        own = own.replace_strict(PARTS, default="train").replace("test", None)
        splits = samples.ids.select(
            pl.when(pl.col("cohort").is_in(test)).then(pl.lit("test")).otherwise(own).alias("--test")
        )
        if not (splits.to_series() == "test").any():
            raise InputError(f"No sample of {listing(test)} is selected and labelled. Check --where and the label.")
    if splits.width:
        fixed = given_folds(splits, groups, samples.ids["patient_id"])
        used = np.unique(np.concatenate([rows for f in fixed for rows in (f.train, f.validation, f.test)]))
        if len(used) < len(groups):
            log.warning(f"The split leaves out {count(len(groups) - len(used), samples.per)}.")
        folds = [replace(fold, seed=seed) for seed in seeds for fold in fixed]
    else:
        if len(np.unique(groups)) < 2:
            raise InputError("Folds by patient need two patients. Add another, or name a cohort with --test.")
        if y is not None and len(rare := np.flatnonzero(groups_by_class(y, groups) < 2)):
            raise InputError(
                f"The classes {listing(task.names[c] for c in rare)} occur in only one patient each, so they cannot be "
                "both learned and tested. Leave them out with --where; for a number, use --protocol ridge."
            )
        if samples.anonymous.any():
            log.warning("Patches without a patient are split one by one. That flatters if several share a patient.")
        folds = [
            Fold(seed, number, train, NO_ROWS, held)
            for seed in seeds
            for number, (train, held) in enumerate(grouped_folds(y, groups, count_of_folds, seed))
        ]
    for fold in folds:
        if len(fold.train) < 2 or (y is not None and np.ptp(y[fold.train]) == 0):
            raise InputError(f"Fold {fold.number} has only one class or sample to train on. Check the split.")
    return folds


def _fit(method: Protocol, task: Task, model: str, folds: list[Fold]) -> list[Result]:
    """A result for each fold. Those that would come out the same are fitted once."""

    def identity(fold: Fold) -> tuple[int, ...]:
        sides = (xxhash.xxh3_128_intdigest(rows.tobytes()) for rows in (fold.train, fold.validation, fold.test))
        return (*sides, fold.seed * method.seeded)

    distinct = {identity(fold): fold for fold in folds}
    fitted = progress(method.fit(task, model, list(distinct.values())), unit="fold", total=len(distinct), desc=model)
    found = dict(zip(distinct, fitted, strict=True))
    return [found[identity(fold)] for fold in folds]
