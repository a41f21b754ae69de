"""What all sections share, and the ranking of the models over all tasks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.evaluate.estimates import Estimate
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.report import figures
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.report.results import Results
from tilebank.evaluate.report.tables import Table
from tilebank.names import identifier

TOKENS = {"cls": "the class token alone", "cls+mean": "CLS+mean"}
ALL_TASKS = "all tasks"
EASY_AUROC = 0.75  # a task with a higher mean counts as easier
BANDS = {"over 0.7": (0.7, 2), "0.6 to 0.7": (0.6, 0.7), "up to 0.6": (-np.inf, 0.6)}
Groups = dict[str, list[str]]


def means(scores: pl.DataFrame, groups: Groups, *by: str, value: str = "score") -> pl.DataFrame:
    """Each model's mean over each group of tasks. It is missing if a task is, since the rest would not compare."""
    pairs = [(group, len(tasks), task) for group, tasks in groups.items() for task in tasks]
    rows = pl.DataFrame(pairs, ["group", "tasks", "task"], orient="row").join(scores, "task", maintain_order="left")
    mean = pl.when(pl.col(value).count() == pl.first("tasks")).then(pl.mean(value))
    return rows.group_by("group", "tasks", "model", *by, maintain_order=True).agg(value=mean)


def matrix(cells: pl.DataFrame, rows: Sequence[str], columns: Sequence[str]) -> NDArray:
    """Lay out (row name, column name, value) cells as a matrix. Missing cells are NaN."""
    found = {(row, column): value for row, column, value in cells.rows()}
    return np.array([[found.get((row, column)) for column in columns] for row in rows], float)


@dataclass(frozen=True)
class Overview:
    """The scores that every section starts from, and the page that it writes on."""

    results: Results
    page: Page

    @cached_property
    def main(self) -> pl.DataFrame:
        """A row for each task and model."""
        if (main := self.results.main(self.results.better)).is_empty():
            return self.results.better.unique(["task", "model"], keep="first", maintain_order=True)
        return main

    @cached_property
    def models(self) -> list[str]:
        """The models, best first. Each is measured from each task's mean, so one that lacks tasks has a place too."""
        lead = self.main.with_columns(lead=pl.col("score") - pl.mean("score").over("task"))
        ranked = lead.group_by("model").agg(pl.mean("lead").round(12))
        return ranked.sort("lead", "model", descending=[True, False], nulls_last=True)["model"].to_list()

    @cached_property
    def singles(self) -> list[str]:
        """The models that join no others, best first. One that lacks tasks cannot lead those that have them."""
        names = [name for name in self.models if "+" not in name] or self.models
        return sorted(names, key=lambda name: -self.main.filter(model=name)["score"].count())

    @cached_property
    def metric(self) -> str:
        """The label of the tasks' metric, or "score" if they differ."""
        return METRICS[self.main["metric"][0]].label if self.main["metric"].n_unique() == 1 else "score"

    def metric_of(self, task: str) -> str:
        return METRICS[self.main.filter(task=task)["metric"][0]].label

    @cached_property
    def everything(self) -> Groups:
        """The tasks that could be scored."""
        return {ALL_TASKS: self.main.drop_nulls("score")["task"].unique(maintain_order=True).to_list()}

    @cached_property
    def overall(self) -> dict[str, float | None]:
        """Each model's mean over the tasks that could be scored."""
        return dict(means(self.main, self.everything)["model", "value"].rows()) if self.everything[ALL_TASKS] else {}

    def slug(self, task: str) -> str:
        """A task's part of a file name."""
        return f"{list(self.results.tasks).index(task) + 1:02}-{identifier(task)[:40].strip('_')}"

    def anchor(self, task: str) -> str:
        """What links to a task's section."""
        return f"task-{self.slug(task)}"

    @cached_property
    def _links(self) -> dict[str, str]:
        return {task: self.anchor(task) for task in self.main["task"].unique()}

    @cached_property
    def figures(self) -> dict[str, dict[str, Estimate]]:
        """Each task's figures, by model. Those of sections that are written are known already."""
        found: dict[str, dict[str, Estimate]] = defaultdict(dict)
        for row in self.main.drop_nulls("score").to_dicts():
            found[row["task"]][row["model"]] = self.results.estimate(row)
        return found

    def figures_over(self, tasks: Sequence[str]) -> dict[str, Estimate]:
        """The mean over some tasks of each model that has them all, the highest first."""
        having = [model for model in self.models if tasks and all(model in self.figures[task] for task in tasks)]
        found = {model: Estimate.average([self.figures[task][model] for task in tasks]) for model in having}
        return dict(sorted(found.items(), key=lambda each: -round(each[1].mean, 12)))

    @cached_property
    def overall_figures(self) -> dict[str, Estimate]:
        return self.figures_over(self.everything[ALL_TASKS])

    def groups(self, column: str) -> Groups:
        """The scored tasks for each value of `column`, leaving out a group that holds them all."""
        found = self.main.filter(pl.col(column) != "", pl.col("task").is_in(self.everything[ALL_TASKS]))
        groups = found.group_by(column, maintain_order=True).agg(pl.col("task").unique(maintain_order=True))
        return {name: tasks for name, tasks in groups.rows() if tasks != self.everything[ALL_TASKS]}

    def wide(self, long: pl.DataFrame, caption: str, name: str) -> None:
        """Add a table with a row for each group and a column for each model."""
        found = {(group, model): value for group, model, value in long["group", "model", "value"].rows()}
        rows = long.unique("group", maintain_order=True)
        models = [m for m in self.models if m in long["model"]]
        columns = {"Over": rows["group"], "Tasks": rows["tasks"]}
        columns |= {m: pl.Series([found.get((g, m)) for g in rows["group"]], dtype=long["value"].dtype) for m in models}
        self.page.table(pl.DataFrame(columns), caption, name, models, self._links)

    def _tasks_of_one_model(self) -> None:
        """Add each task's figure, in a chart for each metric."""
        [model], tasks = self.models, self.everything[ALL_TASKS]
        found = [(task, self.metric_of(task), self.figures[task][model]) for task in tasks]
        points = [(model, task, metric, figure.mean, *figure.interval) for task, metric, figure in found]
        frame = pl.DataFrame(points, ["model", "row", "metric", "value", "low", "high"], orient="row")
        for (metric,), own in frame.partition_by("metric", as_dict=True).items():
            figure = figures.dots(own.with_columns(panel=pl.lit("")), metric, own["row"].to_list())
            caption = f"The {metric} of {model} in each task, with its 95% interval over patients."
            self.page.figure(figure, caption, f"ranking-{identifier(metric)}" if self.metric == "score" else "ranking")

    def ranking(self, rare: list[str]) -> None:
        """Add the figures and tables that rank the models. `rare` are the tasks of low prevalence."""
        page, main = self.page, self.main
        tasks = self.everything[ALL_TASKS]
        kinds = self.groups("kind")
        points = [
            (model, tasks[0] if len(tasks) == 1 else f"{group} ({len(own)})", figure.mean, *figure.interval)
            for group, own in (self.everything | kinds).items()
            for model, figure in self.figures_over(own).items()
        ]
        schema = {"model": str, "panel": str, "value": float, "low": float, "high": float}
        frame = pl.DataFrame(points or [(self.models[0], ALL_TASKS, None, None, None)], schema, orient="row")
        over = "the folds" if len(tasks) == 1 else "the tasks, whose number is in brackets"
        caption = f"Mean {self.metric} over {over}, with its 95% interval over patients. The best model is at the top."
        page.save("ranking", frame.rename({"panel": "tasks", "value": "score"}))
        if len(self.models) == 1 and len(tasks) > 1:
            self._tasks_of_one_model()
        else:
            page.figure(figures.dots(frame, self.metric, self.models), caption, "ranking")
        if len(self.models) == 1 and self.metric == "score":  # a mean of unlike metrics serves only to rank models
            return
        level = dict(main.filter(pl.col("model").is_in(self.singles)).group_by("task").agg(pl.mean("score")).rows())
        strata = {"low prevalence": rare}
        strata[f"easier (over {EASY_AUROC})"] = [task for task in tasks if (level.get(task) or 0) > EASY_AUROC]
        strata[f"harder (up to {EASY_AUROC})"] = [task for task in tasks if (level.get(task) or 0) <= EASY_AUROC]
        strata = {name: own for name, own in strata.items() if 0 < len(own) < len(tasks) and self.metric == "AUROC"}
        rows = [means(main, self.everything | kinds | self.groups("cancer") | strata)]
        for name, other in METRICS.items():
            if name in main and other.higher_is_better and other.label != self.metric:
                rows.append(means(main, {f"{ALL_TASKS}: {other.label}": tasks}, value=name).drop_nulls())
        caption = f"Mean {self.metric}, and other metrics. The best is bold and the second underlined."
        if rows[0]["value"].has_nulls():
            caption += " A dash marks a model that lacks one of the tasks."
        self.wide(pl.concat(rows), caption, "means")
        if len(tasks) > 1:
            self._each_task(sorted(tasks, key=lambda task: -(level.get(task) or 0)), kinds)
        self._table(kinds)

    def _each_task(self, tasks: list[str], kinds: Groups) -> None:
        """Add the grid of every task's scores, and how many tasks each model solves."""
        tasks = list(dict.fromkeys([task for own in kinds.values() for task in tasks if task in own] + tasks))
        values = matrix(self.main["task", "model", "score"], tasks, self.models)
        low, high = np.nanmin(values, 1, keepdims=True), np.nanmax(values, 1, keepdims=True)
        shade = 0.5 + (values - (low + high) / 2) / np.maximum(high - low, figures.MIN_SPAN)
        figure = figures.grid(values, tasks, self.models, "{:.2f}".format, shade)
        self.page.keep_figure("tasks", figure)
        frame = pl.DataFrame({"Task": tasks} | dict(zip(self.models, values.T, strict=True))).fill_nan(None)
        caption = f"The {self.metric} of each task, by kind and then from easy to hard. Darker is better within a row."
        self.page.laid_out(Table.of(frame, self.models, self._links, digits=2).tinted(shade), caption, "tasks")
        if self.metric == "AUROC":
            bands = []
            for (kind, own), (band, limits) in product((kinds or self.everything).items(), BANDS.items()):
                solved = pl.col("score").is_between(*limits, "right").sum()
                by_model = self.main.filter(pl.col("task").is_in(own)).group_by("model")
                bands.append(by_model.agg(group=pl.lit(f"{kind}: {band}"), tasks=len(own), value=solved))
            with self.page.folded("How many tasks each model solves"):
                self.wide(pl.concat(bands), "The number of tasks in each range of AUROC.", "bands")

    def _table(self, kinds: Groups) -> None:
        """Add the Atlas paper's table: each task, the mean of each kind, and the mean of all."""
        groups: Groups = {}
        for kind, tasks in (kinds | self.everything).items():
            groups |= {task: [task] for task in tasks}
            if len(tasks) > 1:
                groups[f"MEAN of {kind}"] = tasks
        both = self.results.main(self.results.scores)
        if "cls+mean" in both["tokens"]:
            with self.page.folded("Every task, with the better of the class token and CLS+mean", shown=True):
                self.wide(means(self.main, groups), "Choosing the better on the test set flatters a little.", "table")
            for tokens, name in TOKENS.items():
                with self.page.folded(f"Every task, with {name}"):
                    self.wide(means(both.filter(tokens=tokens), groups), "", f"table-{tokens.replace('+', '-')}")
        elif len(groups) > 1:
            with self.page.folded("Every task, as a table"):
                self.wide(means(self.main, groups), "", "table")
