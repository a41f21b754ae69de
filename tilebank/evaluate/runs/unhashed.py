"""What can be checked in a run folder of tilebank 0.2.0, which has no hashes: mostly, that nothing is cut or zeroed."""

from collections.abc import Callable

import numpy as np
import polars as pl

from tilebank.evaluate.runs.folders import RunRecord

MAX_ZEROS = 16  # in a matrix that started from random numbers
Tables = Callable[[str], pl.DataFrame]


def files_of(record: RunRecord) -> list[str]:
    """The files that a finished run has, and that later results rest on."""
    if record["kind"] == "probe":
        return ["summary.csv", "metrics.csv", "folds.csv", "predictions.csv" if "classes" in record else "genes.csv"]
    tables = [f"{name}.csv" for name in ("splits", "slides", "left_out", "predictions", "metrics", "summary")]
    return tables + [f"fold-{fold}/weights.safetensors" for fold in range(record["folds"])]


def has_its_keys(record: RunRecord) -> bool:
    """Whether a `train` record has the entries that are read from it, but for its preset's settings."""
    try:
        parts = [
            (record, "task classes folds training data origins"),
            (record["training"]["architecture"], "kind"),
            (record["store"], "location uuid version"),
            (record["tiling"], "name rule"),
            (record["settings"], "cohort label model where test test_where patients event group split seed"),
            *((model, "dim dtype recipe origin") for model in record["models"].values()),
            *((c, "role members patients slides per left_out slides_left_out") for c in record["cohorts"].values()),
        ]
        known_class = record["positive"] is None or record["positive"] in record["classes"]
        return known_class and all(key in part for part, keys in parts for key in keys.split())
    except (KeyError, TypeError, AttributeError):
        return False


def looks_whole(name: str, content: bytes) -> bool:
    """Whether a table ends with a line, or a network's numbers are such as training leaves."""
    if name.endswith(".csv"):
        return content.endswith(b"\n") and bytes(4) not in content
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        tensors = load(content)
    except SafetensorError:
        return False
    zeroed = any(each.ndim == 2 and (each == 0).sum() > MAX_ZEROS for each in tensors.values())
    finite = all(np.isfinite(each).all() for each in tensors.values())
    return finite and not zeroed and bool(tensors.get("spread"))  # the file's last number, and never 0


def has_its_rows(name: str, frame: pl.DataFrame, record: RunRecord, tables: Tables) -> bool:
    """Whether a table has as many rows as the record, or another of the run's `tables`, calls for."""
    try:
        if record["kind"] == "probe":
            return _probe_has_rows(name, frame, record, tables)
        return _training_has_rows(name, frame, record, tables)
    except pl.exceptions.PolarsError:  # it is some other table
        return False
    except KeyError:  # the record has nothing to count by
        return True


def _training_has_rows(name: str, frame: pl.DataFrame, record: RunRecord, tables: Tables) -> bool:
    cohorts, folds = record["cohorts"], record["folds"]
    trained, *tested = cohorts.values()
    match name:
        case "splits.csv":
            return frame.n_unique(["cohort", "patient_id", "fold", "part"]) == folds * trained["patients"]
        case "slides.csv":
            return frame.n_unique(["cohort", "slide_id", "model"]) == trained["slides"] * len(record["models"])
        case "left_out.csv":
            counts = (
                n for each in cohorts.values() for key in ("left_out", "slides_left_out") for n in each[key].values()
            )
            return frame["reason"].len() >= sum(counts)
        case "metrics.csv":
            return "patient_id" not in frame and frame.n_unique(["cohort", "fold"]) == folds * len(cohorts)
        case "summary.csv":
            return len(frame) == frame["metric"].n_unique() * len(cohorts) > 0
    own = frame.filter(pl.col("cohort").is_in(trained["members"]))
    if folds == 1:  # a supplied split tests only some of the training cohort
        whole = own.n_unique(["cohort", "patient_id"]) == len(tables("splits.csv").filter(part="test"))
    else:
        whole = own["label"].len() == _bag_count(trained)
    return whole and len(frame) - len(own) == folds * sum(map(_bag_count, tested))


def _bag_count(cohort: RunRecord) -> int:
    return cohort["slides" if cohort["per"] == "slide" else "patients"]


def _probe_has_rows(name: str, frame: pl.DataFrame, record: RunRecord, tables: Tables) -> bool:
    settings = record["settings"]
    fits = len(settings["models"]) * (1 + len(settings["shots"]))
    match name:
        case "summary.csv":
            return frame.n_unique(["model", "shots", "metric"]) == fits
        case "metrics.csv":
            each_seed = frame.n_unique(["model", "shots", "seed"]) == fits * len(settings["seeds"])
            details = "predictions.csv" if "classes" in record else "genes.csv"
            return each_seed and frame["test"].len() >= tables(details).n_unique(["model", "shots", "seed", "fold"])
        case "folds.csv":
            return frame.n_unique(["shots", "seed", "fold"]) * len(settings["models"]) >= len(tables("metrics.csv"))
        case "genes.csv":
            return frame.n_unique(["model", "shots", "seed", "fold"]) >= len(tables("metrics.csv"))
    return frame["label"].len() >= tables("metrics.csv")["test"].sum()
