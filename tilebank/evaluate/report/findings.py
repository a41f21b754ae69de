"""What the predictions of one task show: tests, agreement, ensembles and errors, as rows of tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from tilebank.evaluate import statistics
from tilebank.evaluate.objectives import Classes, Survival
from tilebank.evaluate.report.results import Predictions, paired

MAX_ERRORS = 50  # listed for a task
Row = dict[str, Any]


def mean(values: Any) -> float:
    """The mean of the values that are defined, or NaN if none is."""
    values = np.asarray(values, np.float64)
    return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan


@dataclass
class Findings:
    """The rows of the report's tables, gathered task by task.

    `averages` names each ensemble's members, and `leader` is the best single model of the whole study.
    """

    averages: dict[str, list[str]]
    leader: str
    rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))

    def table(self, name: str, task: str | None = None) -> pl.DataFrame:
        """One table, for one task or for all."""
        rows = [row for row in self.rows[name] if task in (None, row["task"])]
        return pl.DataFrame(rows, infer_schema_length=None).fill_nan(None)

    def add(self, task: str, metric: str, models: dict[str, Predictions]) -> None:
        """Add a task's rows to each table. `models` has the best first."""
        best = next(iter(models.values()))
        shared = paired(models)
        found = {"ensembles": list(self._ensembles(shared, metric))}
        if isinstance(best.objective, Classes):
            found |= {"calls": [row for name, each in models.items() for row in _calls(name, each)]}
            found |= {"fold-kappa": list(_fold_kappas(models))}
        if shared and isinstance(best.objective, Classes):
            found |= {"kappa": list(_kappas(shared)), "delong": list(_delong(shared | self._averaged(shared)))}
            found |= _cases(shared)
        elif shared:
            found["cases"] = _extremes(shared)
        for name, rows in found.items():
            self.keep(name, task, rows)

    def keep(self, name: str, task: str, rows: Iterable[Row]) -> None:
        self.rows[name] += [{"task": task} | row for row in rows]

    def _averaged(self, models: dict[str, Predictions]) -> dict[str, Predictions]:
        usable = {name: members for name, members in self.averages.items() if set(members) <= models.keys()}
        return {name: Predictions.average([models[m] for m in members]) for name, members in usable.items()}

    def _ensembles(self, models: dict[str, Predictions], metric: str) -> Iterator[Row]:
        """Score each ensemble, its members and the leader on the same patients and folds."""
        joined = {name: name.split("+") for name in models if "+" in name and set(name.split("+")) <= models.keys()}
        everyone = models | self._averaged(models)
        known: dict[str, tuple[float, float]] = {}

        def judged(name: str) -> tuple[float, float]:
            """The mean score and the mean number of errors of a fold."""
            if name not in known:
                folds, objective = everyone[name].by_fold(), everyone[name].objective
                errors = [(p.argmax(1) != y).sum() for y, p in folds] if isinstance(objective, Classes) else []
                scores = [objective.score(metric, y, p).value for y, p in folds]
                known[name] = mean(scores), mean(errors)
            return known[name]

        for name, members in (self.averages | joined).items():
            if name in everyone and self.leader in models:
                row = {"ensemble": name, "score": judged(name)[0], "errors": judged(name)[1]}
                row |= {"leader score": judged(self.leader)[0], "leader errors": judged(self.leader)[1]}
                yield from (row | {"member": member, "member score": judged(member)[0]} for member in members)


def independent(predictions: Predictions) -> bool:
    """Whether each patient has one sample, as DeLong's test needs."""
    return predictions.samples.n_unique(["cohort", "patient_id"]) == len(predictions.samples)


def _calls(model: str, predictions: Predictions) -> Iterator[Row]:
    """For each class, how often the averaged prediction finds it."""
    objective = predictions.objective
    assert isinstance(objective, Classes)
    called = predictions.mean.argmax(1)
    for number, name in enumerate(objective.names):
        own = predictions.truth == number
        if total := int(own.sum()):
            right = int((called[own] == number).sum())
            # A patient's samples may all be right or wrong together, so uneven ones count for fewer patients.
            effective = total**2 / (np.unique(predictions.people[own], return_counts=True)[1] ** 2).sum()
            limits = statistics.wilson(right / total * effective, effective)
            if len(objective.names) > 2:
                role = "recall"
            else:
                role = "sensitivity" if number == objective.positive else "specificity"
            row = {"model": model, "class": name, "cases": total, "called": int((called == number).sum())}
            row |= {"right": right, "role": role, "share": right / total}
            yield row | dict(zip(("share low", "share high"), limits, strict=True))


def _kappas(models: dict[str, Predictions]) -> Iterator[Row]:
    """Cohen's kappa of each pair of models."""
    names = list(models)
    kappa = statistics.kappas(np.array([each.votes for each in models.values()]))
    for a, b in combinations(range(len(names)), 2):
        yield {"model a": names[a], "model b": names[b], "kappa": kappa[a, b]}


def _fold_kappas(models: dict[str, Predictions]) -> Iterator[Row]:
    """Each model's mean kappa between its folds or seeds, where several of them each predict every sample."""
    for name, each in models.items():
        repeats = np.diff(each.starts, append=len(each.rows))
        if repeats.min() == repeats.max() > 1:
            kappa = statistics.kappas(each.scores.argmax(1).reshape(-1, repeats[0]).T)
            yield {"model": name, "kappa": mean(kappa[np.triu_indices(len(kappa), 1)])}


def _delong(models: dict[str, Predictions]) -> Iterator[Row]:
    """DeLong's test of each pair of models, for two classes and one sample a patient."""
    names, first = list(models), next(iter(models.values()))
    if len(first.objective.columns) == 2 and independent(first) and len(set(first.truth)) == 2:
        positive = first.objective.positive  # type: ignore[union-attr]
        scores = np.array([each.mean[:, positive] for each in models.values()])
        auc, covariance = statistics.auc_covariance(first.truth == positive, scores)
        pairs = np.triu_indices(len(names), 1)
        z, p, _ = (matrix[pairs] for matrix in statistics.paired_tests(auc, covariance))
        for a, b, *test in zip(*pairs, z, p, statistics.holm(p), strict=True):
            row = {"model a": names[a], "model b": names[b], "auroc a": auc[a], "auroc b": auc[b]}
            yield row | dict(zip(("z", "p", "p holm"), test, strict=True))


def _cases(models: dict[str, Predictions]) -> dict[str, list[Row]]:
    """The worst errors of all models together, and the cases on which they agree and differ most."""
    first = next(iter(models.values()))
    scores = np.array([each.mean for each in models.values()])
    names = first.objective.names  # type: ignore[union-attr]
    of_truth = scores[:, np.arange(len(first.truth)), first.truth]
    together = scores.mean(0)
    wrong = scores.argmax(2) != first.truth
    mistaken = np.flatnonzero(together.argmax(1) != first.truth)

    def row(at: int) -> Row:
        return first.samples[[*first.keys, "label"]].row(at, named=True) | {
            **{"called": names[together[at].argmax()], "probability of the label": of_truth[:, at].mean()},
            **{"lowest": of_truth[:, at].min(), "highest": of_truth[:, at].max(), "models wrong": wrong[:, at].sum()},
        }

    errors = mistaken[np.argsort(of_truth.mean(0)[mistaken], kind="stable")][:MAX_ERRORS].tolist()
    # The positive class is the one whose morphology is of interest.
    interesting = (first.truth == first.objective.positive) | (len(names) > 2)  # type: ignore[union-attr]
    picks = {"most agreed" if len(models) > 1 else "most confident": (of_truth.min(0) + interesting).argmax()}
    if len(models) > 1:
        picks["most disputed"] = of_truth.std(0).argmax()
    picks |= zip(("worst error", "second worst error", "third worst error"), errors, strict=False)
    return {"errors": list(map(row, errors)), "cases": [{"case": why} | row(int(at)) for why, at in picks.items()]}


def _extremes(models: dict[str, Predictions]) -> list[Row]:
    """The cases with the best model's highest and lowest risk or number, and its worst error on a number."""
    best = next(iter(models.values()))
    predicted, is_risk = best.mean[:, 0], isinstance(best.objective, Survival)
    if is_risk:  # each fold's risks have an offset of their own
        centred = best.rows.select(pl.col("risk") - pl.median("risk").over("seed", "fold"))
        predicted = best.averaged(centred.to_numpy())[:, 0]
    what = "risk" if is_risk else "prediction"
    picks = {f"highest {what}": predicted.argmax(), f"lowest {what}": predicted.argmin()}
    if not is_risk:
        picks["worst error"] = np.abs(predicted - best.truth.ravel()).argmax()
    return [
        {"case": why}
        | best.samples[[*best.keys, "label"]].row(int(at), named=True)
        | ({"event": int(best.truth[at, 1])} if is_risk else {})
        for why, at in picks.items()
    ]
