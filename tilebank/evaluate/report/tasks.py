"""The sections about each task: who took part, how well it went, and which patients to look at."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tilebank.errors import count, listing
from tilebank.evaluate.estimates import ALONE, Estimate, figure_text, p_value
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.participants import describe, tally
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Classes, Survival
from tilebank.evaluate.report import covariates, figures, sites, survival
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import Overview
from tilebank.evaluate.report.results import Predictions
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.sites import check
from tilebank.evaluate.statistics import p_text
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.snapshot import Snapshot

FEW_CASES = 10  # a smaller class gets a warning
RARE = 0.155  # a task has low prevalence if a class has a smaller share
MAX_CURVES = 5
SHOWN_ERRORS = 8


def _about_folds(run: RunFolder, entry: dict[str, Any]) -> str:
    """What a reader must know of the folds: that groups were held out, or leaks dropped."""
    if entry["scored"] != entry["cohort"]:
        return ""
    text = f" No {group} is on two sides of a fold." if (group := run.settings.get("group")) else ""
    if leaks := sum(run.record.get("leaks", {}).get("test", ())):
        text += f" Left out {count(leaks, 'leaking test slide')}, summed over the folds."
    return text


@dataclass
class TaskSections:
    """Writes each task's section, and gathers what the summary needs. `snapshot` is the store, if it is at hand."""

    overview: Overview
    findings: Findings
    snapshot: Snapshot | None
    people: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    left_out: list[pl.DataFrame] = field(default_factory=list)
    who: dict[str, str] = field(default_factory=dict)  # for each task, who is scored, in words
    site_checks: dict[str, pl.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    rare: list[str] = field(default_factory=list)
    confounded: list[str] = field(default_factory=list)  # the tasks whose site check warns

    def ranked(self, task: str) -> pl.DataFrame:
        """A task's scores, the best model first."""
        return self.overview.main.filter(task=task).sort("score", descending=True, nulls_last=True, maintain_order=True)

    def add(self, task: str, shown: bool) -> None:
        """Analyse and show one task. Only one task's predictions are in memory at a time."""
        page, results, scores = self.overview.page, self.overview.results, self.ranked(task)
        entry = results.tasks[task]
        best = scores.row(0, named=True)
        found = {model: results.predictions(cell, entry["scored"]) for model, cell in scores["model", "cell"].rows()}
        models = {name: each for name, each in found.items() if each}
        first = next(iter(models.values()), None)
        run = results.run(best["cell"])
        estimates = {row["model"]: results.estimate(row, found[row["model"]]) for row in scores.to_dicts()}
        self._people(task, entry, run)
        who = self._who(task, run, first, estimates[best["model"]])
        if first:
            self.findings.add(task, best["metric"], models)
            self.findings.keep("sites", task, sites.at_each_site(first, sites.of_samples(first, run, self.snapshot)))
            self._warn(task, best["model"], models)
        if doubt := estimates[best["model"]].doubt:
            who_scores = f"even the best model, {best['model']}," if len(scores) > 1 else best["model"]
            self.warnings.append(f"{task}: {who_scores} {doubt}, at {estimates[best['model']]}.")
        if lacking := results.folds.filter(pl.col("size").is_null(), task=task, cell=best["cell"])[
            "score"
        ].null_count():
            self.warnings.append(
                f"{task}: the {METRICS[best['metric']].label} leaves out {count(lacking, 'fold')}, in which a class "
                "is missing or no two samples can be compared."
            )
        self._check_sites(task, scores, models, run)
        self.who[task] = who
        if flaw := run.flaw:
            log.warning(f"{task}: {flaw}")
            self.warnings.insert(0, f"{task}: {flaw}")
        title = f"{task}: {METRICS[best['metric']].label} {estimates[best['model']]} with {best['model']}, on {who}"
        with page.folded(title, shown, self.overview.anchor(task)):
            tested = entry["scored"] if entry["scored"] != entry["cohort"] else "those whom each fold held out"
            page.text(
                f"The label is {entry['label']}, and the method is {best['method']}. "
                f"It was trained on {entry['cohort']}, and tested on {tested}.{_about_folds(run, entry)}"
            )
            counts = run.cohorts.get(entry["scored"], {})
            if "events" in counts:
                page.text(f"In {entry['scored']}, {events.describe(counts)}.")
            if flaw:
                page.items([flaw], "warnings")
            with page.box("beside"):
                if first and not isinstance(first.objective, Survival):
                    is_roc = isinstance(first.objective, Classes)
                    caption = "The mean of the folds' ROC curves." if is_roc else "Each case's mean prediction."
                    figure = figures.fit(dict(list(models.items())[:MAX_CURVES]))
                    page.figure(figure, caption, f"fit-{self.overview.slug(task)}")
                self._scores(task, scores, estimates)
            runs = {m: (results.run(cell), results.cells[cell]["stored"]) for m, cell in scores["model", "cell"].rows()}
            if first and isinstance(first.objective, Survival):
                survival.add(page, runs, entry["scored"], self.overview.slug(task))
            covariates.add(page, runs, entry["scored"], best["metric"], self.overview.slug(task))
            errors = self.findings.table("errors", task).head(SHOWN_ERRORS)
            hidden = ["task"]
            if len(scores) == 1:
                hidden += ["lowest", "highest", "models wrong"]
            caption = "The most confident errors. Check these labels and slides first."
            page.table(errors.drop(hidden, strict=False), caption)
            sites.show(page, self.site_checks[task])
            if len(each_site := self.findings.table("sites", task)):
                each_site = each_site.drop("task").rename(lambda name: METRICS[name].label if name in METRICS else name)
                with page.folded(f"{best['model']} at each site with {sites.MIN_AT_A_SITE} patients or more"):
                    page.table(each_site, "The predictions of all folds are taken together here.")

    def _scores(self, task: str, scores: pl.DataFrame, estimates: dict[str, Estimate]) -> None:
        """Add the table of each model's figure, and that of the best model's recall of each class."""
        calls = self.findings.table("calls", task).to_dicts()
        binary_calls = sorted((call for call in calls if call["role"] != "recall"), key=lambda call: call["role"])

        def share(call: dict[str, Any]) -> str:
            return figure_text(call["share"], call["share low"], call["share high"], digits=2)

        rows: list[dict[str, Any]] = []
        best = next(iter(estimates.values()))
        for model, metric in scores["model", "metric"].rows():
            row: dict[str, Any] = {"model": model, METRICS[metric].label: str(estimates[model])}
            if len(estimates) > 1:
                row["P against the best"] = p_text(p_value(best, estimates[model])) if rows else None
            rows.append(row | {call["role"]: share(call) for call in binary_calls if call["model"] == model})
        caption = "The mean over the folds, with its 95% interval over patients."
        if binary_calls:
            caption += " Sensitivity and specificity are of each case's mean prediction, called at 0.5."
        self.overview.page.table(pl.DataFrame(rows), caption)
        recalls = [
            {"class": c["class"], "cases": c["cases"], "called right": c["right"], "share": share(c)}
            for c in calls
            if c["role"] == "recall" and c["model"] == scores["model"][0]
        ]
        self.overview.page.table(pl.DataFrame(recalls), f"Each class, by {scores['model'][0]}.")

    def _people(self, task: str, entry: dict[str, Any], run: RunFolder) -> None:
        """Count the task's cohorts."""
        record, name = run.record, entry["name"]
        relevant = {*split_names(entry["cohort"]), *split_names(entry["scored"])}
        cohorts = {cohort: own for cohort, own in run.cohorts.items() if relevant.issuperset(split_names(cohort))}
        self.left_out.append(run.left_out.cast(pl.String).select(pl.lit(name).alias("task"), pl.all()))
        for cohort, own in cohorts.items():
            self.people[name, cohort] = {
                "task": name,
                "cohort": cohort,
                "role": own["role"],
                "patients": own["patients"] if record.get("patients", True) else None,  # patches may have none
                "slides": own["slides"],
                "classes": describe(own["classes"]) if own.get("classes") else None,
                "patients left out": describe(own["left_out"]) if "left_out" in own else None,
            }
            if "events" in own:
                self.people[name, cohort]["classes"] = describe({key: own[key] for key in ("events", "censored")})
        trained = list((next(iter(cohorts.values())).get("classes") or {}).values())
        rare = len(trained) == 2 and min(trained) < RARE * sum(trained)
        if any(each["low_prevalence"] for each in self.overview.results.tasks.values()):
            rare = entry["scored"] in entry["low_prevalence"]
        if rare:
            self.rare.append(task)

    def _who(self, task: str, run: RunFolder, scored: Predictions | None, figure: Estimate) -> str:
        """Who is scored, in words. Too few get a warning."""
        record = run.record
        if not scored and len(figure.people):
            return count(len(figure.people), "patient" if record["patients"] else "sample")
        if not scored:
            return f"{count(record['samples'], 'sample')} of {count(record['patients'], 'patient')}"
        classes = tally(scored.samples["label"]) if isinstance(scored.objective, Classes) else {}
        if min(classes.values(), default=FEW_CASES) < FEW_CASES:
            self.warnings.append(
                f"{task} has under {FEW_CASES} cases of a class ({describe(classes)}), which proves little."
            )
        if ALONE in scored.samples and (alone := scored.samples[ALONE].sum()):
            self.warnings.append(
                f"{task}: {alone:,} of the patches have no patient, and each counts as one. If several are of one "
                "patient, the interval is too narrow, and drawn folds flatter the score."
            )
        if scored.keys == PATIENT:
            unit = "patient"
        elif scored.keys[-1] == "slide_id":
            unit = "slide"
        else:
            unit = "tile"
        who = count(len(scored.samples), unit)
        if unit != "patient" and record.get("patients", True):
            who += f" of {count(scored.samples.n_unique(PATIENT), 'patient')}"
        if isinstance(scored.objective, Survival):
            classes = events.patient_counts(scored.samples)
            if classes["events"] < FEW_CASES:
                self.warnings.append(f"{task} has only {count(classes['events'], 'event')}, which proves little.")
        who += f" ({describe(classes)})" if 0 < len(classes) <= 4 else ""
        people = len(set(scored.people))
        return f"{who}, who are {people:,} different people" if people < scored.samples.n_unique(PATIENT) else who

    def _warn(self, task: str, best: str, models: dict[str, Predictions]) -> None:
        """Note unequal samples, and constant calls."""
        if len(sizes := sorted({len(each.samples) for each in models.values()})) > 1:
            self.warnings.append(
                f"{task}: the models have features for {sizes[0]:,} to {sizes[-1]:,} cases, so their scores do not "
                "fully compare. DeLong's test, agreement and ensembles use the cases that all have."
            )
        calls = self.findings.table("calls", task)
        if len(calls) and len(stuck := calls.filter(called=len(models[best].samples))["model"]):
            self.warnings.append(f"{task}: {listing(stuck)} gave everyone the same class.")

    def _check_sites(self, task: str, scores: pl.DataFrame, models: dict[str, Predictions], run: RunFolder) -> None:
        """Gather each model's site check, and warn of what the best one's shows, in its training cohort too."""
        results, entry = self.overview.results, self.overview.results.tasks[task]
        found = []
        for model, cell in scores["model", "cell"].rows():
            if (rows := results.sites(cell, entry["scored"])) is None:
                rows = sites.checked_now(models.get(model), run, self.snapshot)
            found.append(rows.with_columns(model=pl.lit(model), cohort=pl.lit(entry["scored"])))
        self.site_checks[task] = pl.concat(found)
        self.findings.keep("site-check", task, self.site_checks[task].to_dicts())
        of_best = found[0].to_dicts()
        if entry["cohort"] != entry["scored"]:
            trained = results.sites(scores["cell"][0], entry["cohort"])
            of_best += [] if trained is None else trained.to_dicts()
        for row in of_best:
            if warning := check.warning_of(row):
                self.warnings.append(f"{task}, in {row['cohort']}: {warning}")
                self.confounded.append(task)
