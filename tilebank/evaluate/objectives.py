"""What a network learns: a loss, the scores that its outputs stand for, and their metrics."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from tilebank.evaluate.metrics import METRICS, Score, metrics_of

if TYPE_CHECKING:  # reading a run folder needs no torch
    from torch import Tensor


class Scored:
    """What every objective has: the metrics of its `task`."""

    task: ClassVar[str]
    headline: ClassVar[str]  # the metric that stands for the task

    def score(self, metric: str, targets: NDArray, scores: NDArray) -> Score:
        return METRICS[metric].score(targets, scores, getattr(self, "positive", 1))

    def metrics(self, targets: NDArray, scores: NDArray) -> dict[str, float]:
        return {metric: self.score(metric, targets, scores).value for metric in metrics_of(self.task)}


class Trained(Scored):
    """An objective of a network."""

    def weights(self, targets: NDArray, train: NDArray, balance: bool) -> NDArray:
        """What each of `losses` is multiplied by, for every bag. It is learned from the `train` rows alone."""
        return np.ones(len(targets), np.float32)

    def scale(self, targets: NDArray) -> tuple[NDArray, NDArray]:
        """The offset and the spread of the network's outputs, given its training targets."""
        return np.zeros((), np.float32), np.ones((), np.float32)


@dataclass(frozen=True)
class Classes(Trained):
    """Classification. Targets are positions in `names`. Binary metrics are for the class at `positive`."""

    names: tuple[str, ...]
    positive: int = 1
    task: ClassVar = "classification"
    headline: ClassVar = "auroc"

    @property
    def columns(self) -> list[str]:
        return [f"p_{name}" for name in self.names]

    def weights(self, targets: NDArray, train: NDArray, balance: bool) -> NDArray:
        if not balance:
            return super().weights(targets, train, balance)
        counts = np.bincount(targets[train], minlength=len(self.names))
        inverse = (counts > 0) / np.maximum(counts, 1)
        return (inverse / inverse.sum())[targets].astype(np.float32)

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(1).gather(1, targets[:, None].long())[:, 0]

    def scores(self, outputs: NDArray) -> NDArray:
        return softmax(outputs.astype(np.float64), axis=1)


class OneNumber(Trained):
    """An objective whose one output is its score."""

    def scores(self, outputs: NDArray) -> NDArray:
        return outputs.astype(np.float64)


@dataclass(frozen=True)
class Regression(OneNumber):
    """Regression of one number. The loss is the absolute error."""

    task: ClassVar = "regression"
    headline: ClassVar = "pearson"
    columns: ClassVar = ["prediction"]

    def scale(self, targets: NDArray) -> tuple[NDArray, NDArray]:
        return np.array(np.median(targets), np.float32), np.array(targets.std() or 1, np.float32)

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs[:, 0] - targets).abs()


@dataclass(frozen=True)
class Survival(OneNumber):
    """Prediction of risk from censored times.

    Targets are (time, event) rows. The loss is Cox's partial likelihood in a batch, with Breslow's rule for ties.
    """

    task: ClassVar = "survival"
    headline: ClassVar = "c_index"
    columns: ClassVar = ["risk"]

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        risk, time, event = outputs[:, 0], targets[:, 0], targets[:, 1]
        at_risk = risk.expand(len(risk), -1).masked_fill(time < time[:, None], -np.inf)
        return event * (at_risk.logsumexp(1) - risk)


@dataclass(frozen=True)
class SeveralNumbers(Scored):
    """What ridge regression predicts: a column of targets for each of `names`, which are labels or genes."""

    names: tuple[str, ...]
    choose_most_variable: bool = False  # each fold takes only the genes that vary most in its training spots
    task: ClassVar = "ridge"
    headline: ClassVar = "pearson"

    @property
    def roles(self) -> list[str]:
        """The columns that hold the targets in a table of samples."""
        return [f"label {name}" for name in self.names]


Objective = Classes | Regression | Survival


@dataclass(frozen=True)
class SeveralLabels(Trained):
    """Labels that share one network, whose outputs are theirs side by side.

    Targets have a column for each, which is NaN where a value is missing. That has no loss.
    """

    names: tuple[str, ...]
    parts: tuple[Classes | Regression, ...]
    task: ClassVar = "labels"

    @property
    def roles(self) -> list[str]:
        """The columns that hold the labels in a table of samples."""
        return [f"label {name}" for name in self.names]

    @property
    def columns(self) -> list[str]:
        return [
            f"{name}_{column}" for name, part in zip(self.names, self.parts, strict=True) for column in part.columns
        ]

    @property
    def places(self) -> list[slice]:
        """Where each label's outputs are."""
        ends = list(accumulate(len(part.columns) for part in self.parts))
        return [slice(start, end) for start, end in pairwise([0, *ends])]

    def weights(self, targets: NDArray, train: NDArray, balance: bool) -> NDArray:
        """Each label weighs the same in training, whatever its unit and however often it is missing."""
        weights = np.zeros(targets.shape, np.float32)
        for part, values, own in zip(self.parts, targets.T, weights.T, strict=True):
            known = ~np.isnan(values)
            seen, filled = (
                train[known[train]],
                np.nan_to_num(values).astype(int if isinstance(part, Classes) else float),
            )
            own[known] = part.weights(filled, seen, balance)[known]
            own *= len(train) / len(self.parts) / own[train].sum() / part.scale(values[seen])[1]
        return weights

    def scale(self, targets: NDArray) -> tuple[NDArray, NDArray]:
        scales = [part.scale(values[~np.isnan(values)]) for part, values in zip(self.parts, targets.T, strict=True)]
        offsets, spreads = np.repeat(scales, [len(part.columns) for part in self.parts], axis=0).T
        return offsets, spreads

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        losses = outputs.new_empty(targets.shape)
        for number, (part, place) in enumerate(zip(self.parts, self.places, strict=True)):
            losses[:, number] = part.losses(outputs[:, place], targets[:, number].nan_to_num())
        return losses

    def scores(self, outputs: NDArray) -> NDArray:
        return np.hstack([part.scores(outputs[:, place]) for part, place in zip(self.parts, self.places, strict=True)])


Learned = Objective | SeveralLabels
