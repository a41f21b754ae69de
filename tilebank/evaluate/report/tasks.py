"""The sections about each task: who took part, how well it went, and which patients to look at."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tilebank.errors import count, listing
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.participants import describe, tally
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Classes, Survival
from tilebank.evaluate.report import covariates, figures, survival
from tilebank.evaluate.report.findings import MIN_AT_A_SITE, Findings
from tilebank.evaluate.report.overview import Overview
from tilebank.evaluate.report.results import Predictions
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.names import identifier, split_names
from tilebank.output.progress import log
from tilebank.query.cohort import select
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.snapshot import Snapshot

SITES = ("site", "scanner", "centre", "center", "hospital", "institution", "tissue_source_site")
FEW_CASES = 10  # a smaller class gets a warning
RARE = 0.155  # a task has low prevalence if a class has a smaller share
MAX_CURVES = 5
SHOWN_ERRORS = 8
TELLING_SITE = (pl.col("p") < 0.01) & (pl.col("cramers v") > 0.3)


@dataclass
class TaskSections:
    """Writes each task's section, and gathers what the summary needs. `snapshot` is the store, if it is at hand."""

    overview: Overview
    findings: Findings
    snapshot: Snapshot | None
    people: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    left_out: list[pl.DataFrame] = field(default_factory=list)
    who: dict[str, str] = field(default_factory=dict)  # for each task, who is scored, in words
    warnings: list[str] = field(default_factory=list)
    rare: list[str] = field(default_factory=list)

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
        who = self._people(task, entry, run, first)
        if first:
            self.findings.add(task, best["metric"], models, self._sites(first, run))
            self._warn(task, best["model"], models)
        self.who[task] = who
        if flaw := run.flaw:
            log.warning(f"{task}: {flaw}")
            self.warnings.insert(0, f"{task}: {flaw}")
        score = "undefined" if best["score"] is None else f"{best['score']:.3f}"
        title = f"{task}: {METRICS[best['metric']].label} {score} with {best['model']}, on {who}"
        with page.folded(title, shown, self.overview.anchor(task)):
            outside = entry["scored"] != entry["cohort"]
            page.text(
                f"The label is {entry['label']}. The {best['method']} learned from {entry['cohort']}, and is scored on "
                + (f"{entry['scored']}, which it never saw." if outside else "the part that each fold held out.")
            )
            counts = run.cohorts.get(entry["scored"], {})
            if "events" in counts:
                page.text(f"In {entry['scored']}, {events.describe(counts)}.")
            if flaw:
                page.items([flaw], "warnings")
            with page.box("beside"):
                if first and not isinstance(first.objective, Survival):
                    figure = figures.fit(dict(list(models.items())[:MAX_CURVES]))
                    page.figure(figure, "Predictions averaged over the folds.", f"fit-{self.overview.slug(task)}")
                self._scores(task, scores)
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
            sites = self.findings.table("sites", task).drop("task", "cramers v", "p", strict=False)
            page.table(sites, f"{best['model']} at each site with {MIN_AT_A_SITE} patients or more.")

    def _scores(self, task: str, scores: pl.DataFrame) -> None:
        """Add the table of each model's scores, and that of the best model's recall of each class."""
        calls = self.findings.table("calls", task).to_dicts()
        binary_calls = sorted((call for call in calls if call["role"] != "recall"), key=lambda call: call["role"])

        def interval(call: dict[str, Any], name: str) -> str | None:
            value, low, high = call[name], call[f"{name} low"], call[f"{name} high"]
            if value is None:
                return None
            return f"{value:.2f}" if low is None else f"{value:.2f} ({low:.2f} to {high:.2f})"

        rows = []
        for model, metric, score, sd in scores["model", "metric", "score", "sd"].rows():
            row = {"model": model, METRICS[metric].label: score, "± sd": sd}
            for call in (call for call in binary_calls if call["model"] == model):
                row |= {"AUROC, averaged": interval(call, "auroc"), call["role"]: interval(call, "share")}
            rows.append(row)
        caption = "The mean and standard deviation over the folds."
        if len(rows[0]) > 3:
            caption += " Then the averaged prediction, called at 0.5, with 95% intervals over patients."
        self.overview.page.table(pl.DataFrame(rows), caption)
        recalls = [
            {"class": c["class"], "cases": c["cases"], "called right": c["right"], "share": interval(c, "share")}
            for c in calls
            if c["role"] == "recall" and c["model"] == scores["model"][0]
        ]
        self.overview.page.table(pl.DataFrame(recalls), f"Each class, by {scores['model'][0]}.")

    def _people(self, task: str, entry: dict[str, Any], run: RunFolder, scored: Predictions | None) -> str:
        """Count the task's cohorts, and say in words who is scored."""
        record, name = run.record, entry["name"]
        classes = tally(scored.samples["label"]) if scored and isinstance(scored.objective, Classes) else {}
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
                "classes": describe(own.get("classes") or {}),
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
        if not scored:
            return f"{count(record['samples'], 'sample')} of {count(record['patients'], 'patient')}"
        if min(classes.values(), default=FEW_CASES) < FEW_CASES:
            self.warnings.append(
                f"{task} has under {FEW_CASES} cases of a class ({describe(classes)}), which proves little."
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
        return who + (f" ({describe(classes)})" if 0 < len(classes) <= 4 else "")

    def _warn(self, task: str, best: str, models: dict[str, Predictions]) -> None:
        """Note unequal samples, constant calls, results at chance, and sites that give the label away."""
        if len(sizes := sorted({len(each.samples) for each in models.values()})) > 1:
            self.warnings.append(
                f"{task}: the models have features for {sizes[0]:,} to {sizes[-1]:,} cases, so their scores do not "
                "fully compare. Tests, agreement and ensembles use the cases that all have."
            )
        if len(calls := self.findings.table("calls", task)):
            if len(stuck := calls.filter(called=len(models[best].samples))["model"]):
                self.warnings.append(f"{task}: {listing(stuck)} gave everyone the same class.")
            lowest = calls.filter(model=best).select(pl.coalesce("auroc low", "auroc", 1)).to_series()
            if (lowest <= 0.5).all():
                self.warnings.append(f"{task}: even the best model, {best}, cannot be told from chance.")
        if len(sites := self.findings.table("sites", task)):
            for by, strength in sites.filter(TELLING_SITE).unique("by")["by", "cramers v"].sort("by").rows():
                self.warnings.append(
                    f"{task}: the {by} alone says much about the label (Cramér's V {strength:.2f}), so a model may "
                    "have learned the site's stain or scanner. Compare the sites, or train with folds by site."
                )

    def _sites(self, scored: Predictions, run: RunFolder) -> dict[str, pl.DataFrame]:
        """Each patient's site, by each label that tells one."""
        patients = scored.samples.select(PATIENT).unique()
        sites = {"TCGA source site": patients.with_columns(site=pl.col("patient_id").str.extract(r"^TCGA-(\w\w)-"))}
        if self.snapshot and (stored := set(patients["cohort"]) & self.snapshot.origins.keys()):
            cohort = select(self.snapshot, stored)
            group = identifier(run.settings.get("group") or "site")
            for name in (*cohort.catalog.names("patient"), *cohort.catalog.names("slide")):
                if name in (*SITES, group) and name != identifier(run.label):
                    values = cohort.labels(name, text=True).select(*PATIENT, site=name).drop_nulls().unique()
                    sites[name] = values.filter(pl.len().over(PATIENT) == 1)
        return {name: frame.drop_nulls() for name, frame in sites.items()}
