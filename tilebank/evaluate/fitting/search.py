"""Fitting one fold. Where settings have several values, it chooses among them on its own training patients."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.inner_folds import for_search
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Learned
from tilebank.evaluate.presets import Preset
from tilebank.evaluate.settings import candidates, changed
from tilebank.evaluate.trainer import Fitted, fit, predict_outputs


class Chosen(NamedTuple):
    fitted: Fitted
    tried: list[dict[str, Any]]  # each candidate's settings and `validation_loss`, and whether it was `chosen`


@dataclass(frozen=True)
class Lesson:
    """All that a fold's network is made from, but for the bags. It holds no store, and no test row is used."""

    targets: NDArray
    objective: Learned
    fold: FoldRows
    inner: list[FoldRows]  # where a search has no validation patients to judge by
    preset: Preset
    seed: int
    title: str

    @classmethod
    def of(cls, experiment: Experiment[Learned], fold: FoldRows, preset: Preset, purpose: str = "") -> Self:
        inner = for_search(experiment, fold) if preset.search else []
        seed, title = experiment.options.seed << 16 | fold.number, f"Fold {fold.number}{purpose}"
        return cls(experiment.targets, experiment.objective, fold, inner, preset, seed, title)

    def fit(self, feed: Feed) -> Chosen:
        if not self.preset.search:
            return Chosen(self._fit(feed, self.fold, self.preset), [])
        tried, losses, best = candidates(self.preset), list[float](), None
        for settings in tried:
            preset = changed(self.preset, settings)
            if self.inner:
                held = (self._loss(feed, self._fit(feed, each, preset), each.test, preset) for each in self.inner)
                losses.append(sum(held) / len(self.fold.train))
                continue
            fitted = self._fit(feed, self.fold, preset)
            # Of whole bags: the history's loss is of a sample, which may depend on the settings.
            losses.append(self._loss(feed, fitted, self.fold.validation, preset) / len(self.fold.validation))
            best = fitted if np.argmin(losses) == len(losses) - 1 else best
        chosen = int(np.argmin(losses))
        rows = [each | {"validation_loss": losses[n], "chosen": n == chosen} for n, each in enumerate(tried)]
        return Chosen(best or self._fit(feed, self.fold, changed(self.preset, tried[chosen])), rows)

    def _fit(self, feed: Feed, fold: FoldRows, preset: Preset) -> Fitted:
        parts = self.targets, fold.train, fold.validation
        return fit(feed, *parts, self.objective, preset, seed=self.seed, title=self.title)

    def _loss(self, feed: Feed, fitted: Fitted, rows: NDArray, preset: Preset) -> float:
        """The summed loss of held-out bags."""
        outputs = predict_outputs(fitted.network, feed, rows, preset)
        losses = self.objective.losses(feed.tensor(outputs), feed.tensor(self.targets[rows].astype(np.float32)))
        weights = self.objective.weights(self.targets, self.fold.train, preset.balance_classes)
        return float((losses.cpu().numpy() * weights[rows]).sum())
