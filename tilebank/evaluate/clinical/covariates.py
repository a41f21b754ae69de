"""What the slides add to clinical columns: those alone, the slides alone and both, on an experiment's folds.

A model's scores for its own training patients are too good, and those of the other folds' models have seen this fold's
test patients. So the method is fitted again on inner folds of each fold's training patients, and "both" is learned from
the scores of those whom an inner fit held out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError
from tilebank.evaluate.clinical.columns import ClinicalColumns, standardised
from tilebank.evaluate.estimates import estimate, figure_text, p_value, with_people
from tilebank.evaluate.experiment import events
from tilebank.evaluate.experiment.experiment import Experiment, short_hash
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.inner_folds import inner_folds
from tilebank.evaluate.metrics import METRICS, metrics_of
from tilebank.evaluate.objectives import Classes, Objective, Regression, SeveralNumbers, Survival
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.evaluate.statistics import p_text
from tilebank.evaluate.survival.cox import fit_cox
from tilebank.output.progress import log

LEAST_PROBABILITY = 1e-3  # added before the logarithm, so that no one sure call outweighs the rest
INPUTS = {"clinical": "clinical columns alone", "slides": "slides alone", "both": "both"}
FIGURES, PREDICTIONS = "covariates.csv", "covariate_predictions.csv"


@dataclass(frozen=True)
class SlideScores:
    """One model's scores: of each fold's fit for its tested rows, and of each inner fit for all rows."""

    alone: Sequence[NDArray]
    inner: Sequence[NDArray]


@dataclass(frozen=True)
class Comparison:
    """The plan of the comparison. Its rows are the experiment's samples, and then those of its `external` cohorts."""

    experiment: Experiment
    columns: ClinicalColumns
    objective: Objective
    folds: list[FoldRows]
    inner: list[list[FoldRows]]  # of each fold

    @classmethod
    def of(cls, experiment: Experiment) -> Self | None:
        """Check the covariates before anything is fitted. None, if there are none."""
        if not experiment.options.covariate:
            return None
        columns, objective = ClinicalColumns.of(experiment), experiment.objective
        if isinstance(objective, SeveralNumbers):
            if len(objective.names) > 1:
                raise InputError("--covariate goes with one label. Probe each of them in a run of its own.")
            objective = Regression()
        external = np.arange(len(experiment.samples.table), len(columns.text))
        folds = [replace(fold, test=np.r_[fold.test, external]) for fold in experiment.folds if not fold.shots]
        return cls(experiment, columns, objective, folds, list(inner_folds(experiment, folds, "--covariate")))

    @property
    def inner_fits(self) -> list[FoldRows]:
        """What the method is to be fitted on. Each fit scores every row."""
        everyone = np.arange(len(self.columns.text))
        return [replace(each, test=everyone) for inner in self.inner for each in inner]

    @property
    def digest(self) -> str:
        return short_hash(self.columns.text.write_csv(), self.experiment.options.group)

    def write(self, run: RunFolder, models: Mapping[str, SlideScores], headline: str) -> None:
        """Add the figures and the predictions to a run, and say the figures of the `headline` metric."""
        log.info(f"The clinical columns are {self.columns}.")
        clinical = self._table([self._fitted(self.columns.coded(fold.learning), fold) for fold in self.folds])
        figures, predictions = [], []
        for model, scores in models.items():
            both = self._table(list(self._both(scores.inner)))
            tables = {"clinical": clinical, "slides": self._table(scores.alone), "both": both}
            predictions += [
                table.select(pl.lit(model).alias("model"), pl.lit(inputs).alias("inputs"), pl.all())
                for inputs, table in tables.items()
            ]
            for cohort in run.scored_cohorts:
                own = {inputs: table.filter(scored=cohort) for inputs, table in tables.items()}
                rows = pl.DataFrame({"model": model, "scored": cohort} | row for row in self._figures(own))
                log.info(f"{cohort}, {model}: {describe(rows.filter(metric=headline).fill_nan(None))}")
                figures.append(rows)
        run.write_tables(covariates=pl.concat(figures), covariate_predictions=pl.concat(predictions))

    def _figures(self, tables: Mapping[str, pl.DataFrame]) -> Iterator[dict[str, Any]]:
        """A row for each metric and kind of input. That of both has the P against the clinical columns alone."""
        for metric in metrics_of(self.objective.task):
            found = {inputs: estimate(table, self.objective, metric) for inputs, table in tables.items()}
            for inputs, figure in found.items():
                p = p_value(figure, found["clinical"]) if inputs == "both" else np.nan
                values = {"mean": figure.mean, "low": figure.low, "high": figure.high, "p_against_clinical": p}
                yield {"metric": metric, "inputs": inputs} | values

    def _both(self, inner_scores: Sequence[NDArray]) -> Iterator[NDArray]:
        """Each fold's scores from the clinical columns and the slides' scores."""
        remaining = iter(inner_scores)
        for fold, inner in zip(self.folds, self.inner, strict=True):
            learning = fold.learning
            # Each fit's scores have an offset and a scale of their own.
            evidence = [standardised(self._evidence(next(remaining)), learning) for _ in inner]
            slides = np.mean(evidence, axis=0)
            for each, own in zip(inner, evidence, strict=True):
                slides[each.test] = own[each.test]
            yield self._fitted(np.c_[self.columns.coded(learning), slides], fold)

    def _evidence(self, scores: NDArray) -> NDArray:
        """Scores on the scale on which they add up: for classes, log odds."""
        if not isinstance(self.objective, Classes):
            return scores
        logarithms = np.log(scores + LEAST_PROBABILITY)
        return logarithms - logarithms.mean(1, keepdims=True)

    def _fitted(self, x: NDArray, fold: FoldRows) -> NDArray:
        """A linear model's scores for the fold's tested rows. Each weight has the same weak prior, of variance 1."""
        from sklearn.linear_model import LogisticRegression, Ridge

        rows = fold.learning
        y, tested = self.experiment.targets[rows], x[fold.test]
        if isinstance(self.objective, Survival):
            return fit_cox(x[rows], y, 1 / len(rows), standardise=False).risk(tested)[:, None]
        if isinstance(self.objective, Regression):
            return Ridge().fit(x[rows], y).predict(tested).reshape(-1, 1)
        model = LogisticRegression(class_weight="balanced", solver="newton-cholesky").fit(x[rows], y)
        scores = np.zeros((len(tested), len(self.objective.names)))
        scores[:, model.classes_] = model.predict_proba(tested)
        return scores

    @cached_property
    def _rows(self) -> pl.DataFrame:
        """Each row's ids and labels, and the cohort in whose figures it counts."""
        own, external = self.experiment.samples, self.experiment.external
        names = ["+".join(each.name for each in own.participants[1:] or own.participants)]
        names += [samples.participants[0].name for samples in external]
        tables = (with_people(s).with_columns(scored=pl.lit(n)) for s, n in zip((own, *external), names, strict=True))
        rows = events.as_numbers(pl.concat(tables, how="diagonal"))
        is_ridge = isinstance(self.experiment.objective, SeveralNumbers)
        return rows.rename({self.experiment.objective.roles[0]: "label"}) if is_ridge else rows

    def _table(self, scores: Sequence[NDArray]) -> pl.DataFrame:
        """A row for each tested sample of each fold."""
        return pl.concat(
            self._rows[fold.test]
            .with_columns(seed=pl.lit(fold.seed, pl.Int64), fold=pl.lit(fold.number, pl.Int64))
            .hstack(pl.DataFrame(own.astype(float), self.objective.columns, orient="row"))
            for fold, own in zip(self.folds, scores, strict=True)
        )


def describe(figures: pl.DataFrame) -> str:
    """The rows of `covariates.csv` for one model, cohort and metric, in words."""
    rows = {row["inputs"]: row for row in figures.to_dicts()}
    parts = [f"{INPUTS[name]} {figure_text(row['mean'], row['low'], row['high'])}" for name, row in rows.items()]
    text = f"{METRICS[figures['metric'][0]].label} of the {', '.join(parts)}."
    return f"{text} Paired P of both against the clinical columns alone: {p_with_direction(figures) or 'undefined'}."


def p_with_direction(figures: pl.DataFrame) -> str | None:
    """The P of those rows. It is two-sided, so a small one must not pass for a gain where there is a loss."""
    clinical, both = (figures.filter(inputs=name).row(0, named=True) for name in ("clinical", "both"))
    if (p := both["p_against_clinical"]) is None:
        return None
    is_worse = (both["mean"] < clinical["mean"]) == METRICS[both["metric"]].higher_is_better
    return p_text(p) + (" (both is worse)" if is_worse and p < 1 else "")
