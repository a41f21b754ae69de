"""The sections on what moves the scores: training data, the method, slide encoding and pretraining."""

import tomllib
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import stats

from tilebank.errors import count, listing
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.overview import ALL_TASKS, Groups, Overview, means
from tilebank.evaluate.statistics import p_text
from tilebank.names import identifier

SIZES = {"slides": "pretraining slides", "patients": "pretraining patients", "sites": "tissue sites"}
SIZES |= {"pairs": "image-caption pairs"}
FACTS = SIZES | {"parameters": "parameters"}
MAX_ROWS_SHOWN = 24  # more are folded


def scarce_data(overview: Overview) -> None:
    """Add the section with each model's score by the amount of training data."""
    page, scores = overview.page, overview.results.better
    for method in scores.drop_nulls("size")["method"].unique(maintain_order=True):
        page.heading("With less training data")
        part = scores.filter(method=method).sort("size", nulls_last=True, maintain_order=True)
        part = part.with_columns(pl.col("size").cast(str).fill_null("all"))
        sizes, having, tasks = _fullest_curves(part.drop_nulls("score"))
        if not tasks:
            page.text(f"{method}: no model has a score at two sizes of one task, so there is no curve.")
            continue
        name = identifier(method)
        caption = f"{method}: the mean {overview.metric} of {count(len(tasks), 'task')}."
        if others := sorted({*part["task"], *part["model"]} - {*tasks, *having}):
            caption += f" Left out for lacking a point: {listing(others)}. report/tables/scores.csv has every score."
        models = [model for model in overview.models if model in having]
        part = part.filter(pl.col("task").is_in(tasks), pl.col("model").is_in(models))
        unit = "training samples of each class" if "probe" in method else "patients in the training cohort"
        page.figure(figures.curves(part, models, sizes, overview.metric, unit), caption, f"sizes-{name}")
        by_size = pl.concat(means(part.filter(size=size), {size: tasks}) for size in sizes)
        led = part.with_columns(led=pl.col("score") == pl.max("score").over("task", "size"))
        led = led.group_by("model", group="size", maintain_order=True).agg(value=pl.sum("led"), tasks=pl.len())
        with page.folded(f"{method}: the numbers"):
            overview.wide(by_size, f"Mean {overview.metric}, by {unit}.", f"sizes-{name}")
            overview.wide(led, "The tasks that each model leads.", f"led-{name}")


def _fullest_curves(scores: pl.DataFrame) -> tuple[tuple[str, ...], frozenset[str], list[str]]:
    """The sizes, models and tasks that give the most points, since a curve needs the same tasks at every point."""
    shapes = defaultdict(list)
    for (task,), own in scores.partition_by("task", as_dict=True).items():
        sizes = tuple(own["size"].unique(maintain_order=True))
        if len(sizes) > 1 and (models := frozenset(own.filter(pl.len().over("model") == len(sizes))["model"])):
            shapes[sizes, models].append(task)
    found = [(sizes, models, tasks) for (sizes, models), tasks in shapes.items()]
    return max(found, key=lambda each: (len(each[0]) * len(each[1]), len(each[2])), default=((), frozenset(), []))


def methods(overview: Overview) -> None:
    """Add the section that compares aggregators and probes, on the tasks that have several."""
    full = overview.results.better.filter(pl.col("size").is_null()).drop_nulls("score")
    full = full.filter(pl.col("method").n_unique().over("task") > 1)
    if full.is_empty():
        return
    overview.page.heading("Methods")
    tasks = full["task"].unique().to_list()
    frame = means(full, {ALL_TASKS: tasks}, "method")
    figure = figures.dots(frame.with_columns(series="method", panel=pl.lit("")), overview.metric, overview.models)
    caption = f"The mean {overview.metric} of {count(len(tasks), 'task')}, by the method that reads the features."
    overview.page.figure(figure, caption, "methods")
    overview.wide(frame.with_columns(group="method"), "", "methods")
    rows = [
        {"task": row["task"], "model": row["model"], "method": row["method"], "metric": METRICS[row["metric"]].label}
        | {"score": str(overview.results.estimate(row))}
        for row in full.to_dicts()
    ]
    with overview.page.folded("Each task by each method", shown=len(rows) <= MAX_ROWS_SHOWN):
        overview.page.table(pl.DataFrame(rows), "The mean over the folds, with its 95% interval over patients.")


def slide_encoders(overview: Overview) -> None:
    """Add the section that sets each slide encoder against the tile model that it read."""
    overall = overview.overall
    sources = {model: facts.get("encodes") for model, facts in _facts(overview).items()}
    if rows := [(model, of, overall.get(model), overall[of]) for model, of in sources.items() if of in overall]:
        overview.page.heading("Slide encoders")
        schema = {"model": str, "from": str, "slide-encoded tiles": float, "original tiles": float}
        frame = pl.DataFrame(rows, schema, orient="row")
        overview.page.save("slide-encoders", frame)
        frame = frame.with_columns(model=pl.format("{} / {}", "model", "from")).drop("from")
        long = frame.unpivot(index="model", variable_name="series").with_columns(panel=pl.lit(""))
        figure = figures.dots(long, overview.metric, frame["model"].to_list())
        overview.page.figure(figure, "A slide encoder's tiles against the tiles that it was given.", "slide-encoders")


def pretraining(overview: Overview) -> None:
    """Add the section that plots scores against the size of each model and of its pretraining data."""
    page, everything = overview.page, overview.everything
    cancers = overview.groups("cancer") or {name: everything[ALL_TASKS] for name in overview.main["cancer"] if name}
    first = [
        *_correlations(overview, everything, FACTS),
        *_correlations(overview, cancers, {"share": "share of pretraining"}),
    ]
    if not first:
        return
    page.heading("Size of the models and their pretraining")
    caption = "A mark for each model whose figure is known. r is Pearson's, and P is uncorrected."
    page.figure(figures.scatters(first, overview.metric), caption, "pretraining")
    with page.folded("By kind of task, and the numbers"):
        if rest := list(_correlations(overview, overview.groups("kind"), SIZES)):
            page.figure(figures.scatters(rest, overview.metric), "", "pretraining-by-kind")
        page.save("pretraining", frame := pl.DataFrame([row for row, _ in first + rest]).fill_nan(None))
        as_text = pl.col("p", "p of log").map_elements(p_text, pl.String)
        page.table(frame.with_columns(as_text).rename({"p": "P", "p of log": "P of log"}))


def _facts(overview: Overview) -> dict[str, dict[str, Any]]:
    """What ships with tilebank about each model, and what the study adds."""
    known = tomllib.loads(Path(__file__).with_name("pretraining.toml").read_text("utf-8"))
    return {model: known.get(model, {}) | overview.results.record["facts"].get(model, {}) for model in overview.models}


def _correlations(overview: Overview, groups: Groups, names: dict[str, str]) -> Iterator[figures.Scatter]:
    """The correlation of each group's mean score with each fact, and its points."""
    facts = _facts(overview)
    for (group, tasks), fact in product(groups.items(), names):
        frame = means(overview.main, {group: tasks}).select("model", score="value")
        known = [facts[model].get(fact) for model in frame["model"]]
        known = [each.get(group) if isinstance(each, dict) else each for each in known]
        frame = frame.with_columns(x=pl.Series(known, dtype=pl.Float64)).drop_nulls()
        if len(frame) > 1:
            x, score = frame["x"].to_numpy(), frame["score"].to_numpy()
            row = {"against": names[fact], "tasks": group, "models": len(frame)}
            for suffix, values in ("", x), (" of log", np.log(x) if x.min() > 0 else x * 0):
                defined = len(x) > 2 and np.ptp(values) and np.ptp(score)
                row[f"r{suffix}"], row[f"p{suffix}"] = stats.pearsonr(values, score) if defined else [np.nan] * 2
            yield row, frame
