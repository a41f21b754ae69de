"""`train`: cross-validate an aggregator on a cohort, test it on others, and write a run folder."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import count, listing
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.cases import Cases
from tilebank.evaluate.experiment.planning import Plan, Settings, plan
from tilebank.evaluate.feed import Feed, pick_device
from tilebank.evaluate.metrics import mean_interval
from tilebank.evaluate.objectives import Objective
from tilebank.evaluate.options import TrainOptions
from tilebank.evaluate.runs import folders, run_folder
from tilebank.evaluate.runs.folders import DamagedRunError, OccupiedError, Record
from tilebank.evaluate.runs.run_folder import Run
from tilebank.evaluate.trainer import fit, predict_outputs
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query.labels.catalog import IDS, PATIENT
from tilebank.store.bank import Bank

# An interval is cut to its metric's range, which is 0 to 1 for all but these.
LIMITS = {"pearson": (-1, 1), "r2": (-np.inf, 1), "mae": (0, np.inf)}


@takes(TrainOptions)
def train(bank: Bank, options: TrainOptions) -> Run:
    """Cross-validate an aggregator by patient, and score each `test` cohort with every fold's network.

    Calling it again with the same `out` does only what is left, or damaged.
    """
    folder, earlier = folders.claim(options.out, "train")
    device = options.device
    pick_device(device)
    work = plan(
        bank, **{name: getattr(options, "splits" if name == "split" else name) for name in Settings.__annotations__}
    )
    record: Record = run_folder.placed(work.record, work.train.everyone.snapshot, folder) | {"files": {}}
    run, folds = Run(folder, record), range(record["folds"])
    if earlier and has_networks(folder, earlier):
        require_same_run(run, earlier)
        record["files"] = sound_folds(Run(folder, earlier))
    left_out = pl.concat(cases.dropped for cases in (work.train, *work.tests)).sort(IDS)
    run_folder.write_tables(folder, record, splits=work.splits, slides=work.train.files, left_out=left_out)

    predictions, metrics, summary = [], [], []
    for cases in work.train, *work.tests:
        feed, parts = cache(partial(Feed, cases.bags.sizes, cases.bags.read, device)), []
        for fold in folds:
            if run_folder.weights_name(fold) not in record["files"]:
                train_fold(run, work, fold, feed())
            bags = work.bags(fold, "test") if cases is work.train else np.arange(len(cases.table))
            scores = work.objective.scores(saved_outputs(run, fold, cases, bags, feed))
            columns = dict(zip(work.objective.columns, scores.T, strict=True))
            parts.append(cases.table[bags].with_columns(pl.lit(fold, pl.Int64).alias("fold"), **columns))
        rows = [{"cohort": cases.name, "fold": fold} | score(parts[fold], work.objective) for fold in folds]
        predictions += parts
        metrics += rows
        summary += summarise(cases, pl.concat(parts), rows, work.objective)
    table = events.as_numbers(pl.concat(predictions, how="diagonal"))
    first = [*PATIENT, "fold", "label", *(["event"] if "event" in table.columns else []), *work.objective.columns]
    table = table.select(*first, *(name for name in table.columns if name not in first))
    run_folder.write_tables(
        folder, record, predictions=table, metrics=pl.DataFrame(metrics), summary=pl.DataFrame(summary)
    )
    folders.write_record(folder, record | {"complete": True})
    positive = work.record["positive"]
    log.info(f"Wrote {folder}." + (f" The positive class is {positive}." if positive else ""))
    return Run.open(folder)


def has_networks(folder: Path, record: Record) -> bool:
    names = (path.relative_to(folder).as_posix() for path in folder.glob("fold-*/weights.safetensors"))
    return any(not folders.is_hashed(record) or name in record["files"] for name in names)


def sound_folds(earlier: Run) -> dict[str, str]:
    """The hashes of the folds' files that may serve again. Outputs that never had a hash are made anew."""
    kept: dict[str, str] = {}
    hashes = earlier.record.get("files", {})

    def sound(name: str) -> dict[str, str]:
        try:
            return {name: folders.content_hash(earlier.read(name))}
        except DamagedRunError:
            if (earlier.path / name).exists():
                log.warning(f"{earlier.path / name} is damaged, and is made again.")
            return {}

    for fold in range(earlier.record["folds"]):
        trained = {run_folder.weights_name(fold), *hashes.keys() & {run_folder.history_name(fold)}}
        names = {*trained, *(name for name in hashes if name.startswith(f"fold-{fold}/outputs-"))}
        found = {name: digest for each in sorted(names) for name, digest in sound(each).items()}
        if trained <= found.keys():
            with suppress(DamagedRunError):
                if not hashes:
                    earlier.network(fold)
                kept |= found
    return kept


def require_same_run(run: Run, earlier: Record) -> None:
    """Saved folds serve again only if they would come out the same. The store's version and the tests may differ."""

    def terms(record: dict[str, Any]) -> dict[str, Any]:
        chosen = {name: record["settings"][name] for name in ("seed", "label")} | {"model": "+".join(record["models"])}
        return chosen | {name: record[name] for name in ("task", "classes", "folds", "models", "tiling", "training")}

    changes = run_folder.differences(terms(earlier), terms(run.record))
    if not changes and earlier["data"] != run.record["data"] and (old := events.Status.of(earlier["settings"])):
        changes = [f"it took {old.column} for the event"] if old.is_contradicted else []
    if not changes and earlier["data"] != run.record["data"]:
        changes = [f"its patients, labels, vectors or splits differ; it read version {earlier['store']['version']}"]
    if changes:
        raise OccupiedError(f"{run.path} holds another run ({listing(changes, 4)}). Give another --out, or delete it.")


def train_fold(run: Run, work: Plan, fold: int, feed: Feed) -> None:
    folder, title = run.weights(fold).parent, f"Fold {fold}"
    train, validation = work.bags(fold, "train"), work.bags(fold, "validation")
    values, seed = targets.encode(work.train.table, work.objective), work.settings.seed << 16 | fold
    fitted = fit(feed, values, train, validation, work.objective, work.preset, seed=seed, title=title)
    for stale in folder.glob("outputs-*.npy"):
        stale.unlink()
    history = pl.DataFrame(fitted.history).with_columns(kept=pl.col("epoch") == fitted.best_epoch)
    folders.write_files(run.path, run.record, {run_folder.history_name(fold): run_folder.csv_bytes(history)})
    run.save(fold, fitted.network)
    stopping = f"; epoch {fitted.best_epoch} did best on {len(validation):,} more" if len(validation) else ""
    log.info(f"{title}: {count(len(history), 'epoch')} on {count(len(train), 'bag')}{stopping}.")


def saved_outputs(run: Run, fold: int, cases: Cases, bags: NDArray, feed: Callable[[], Feed]) -> NDArray:
    """A fold's outputs for these bags, computed once for each state of their vectors."""
    name = f"fold-{fold}/outputs-{cases.digest()}.npy"
    if name in run.record["files"]:
        return np.load(io.BytesIO(run.read(name)))
    outputs, content = predict_outputs(run.network(fold), feed(), bags, run.preset), io.BytesIO()
    np.save(content, outputs)
    folders.write_files(run.path, run.record, {name: content.getvalue()})
    return outputs


def score(rows: pl.DataFrame, objective: Objective) -> dict[str, float]:
    return objective.metrics(targets.encode(rows, objective), run_folder.scores(rows, objective))


def summarise(cases: Cases, predictions: pl.DataFrame, folds: list[dict[str, Any]], objective: Objective) -> list[dict]:
    """Each metric's mean over the folds with its interval, and its value on each bag's mean prediction."""
    pooled = predictions.group_by(cases.table.columns, maintain_order=True).agg(pl.all().mean())
    rows, undefined = [], set()
    for metric, together in score(pooled, objective).items():
        values = np.array([fold[metric] for fold in folds])
        interval = np.clip(mean_interval(values), *LIMITS.get(metric, (0, 1)))
        if len(set(values[~np.isnan(values)])) == 1:  # an interval of no width would claim certainty
            interval[1:] = np.nan
        undefined |= set(np.flatnonzero(np.isnan(values)).tolist())
        row = {"cohort": cases.name, "metric": metric} | dict(zip(("mean", "low", "high"), interval, strict=True))
        counts = {"folds": int((~np.isnan(values)).sum()), "patients": pooled.n_unique(PATIENT)}
        rows.append(row | counts | {"pooled": together})
    if undefined:
        log.warning(f"{cases.name}: metrics are undefined in fold {listing(sorted(undefined))}, and left empty.")
    return rows
