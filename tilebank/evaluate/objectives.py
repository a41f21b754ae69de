"""What a network learns: a loss, the scores that its outputs stand for, and their metrics."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Classes(Scored):
    """Classification. Targets are positions in `names`. Binary metrics are for the class at `positive`."""

    names: tuple[str, ...]
    positive: int = 1
    task: ClassVar = "classification"
    headline: ClassVar = "auroc"

    @property
    def columns(self) -> list[str]:
        return [f"p_{name}" for name in self.names]

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(1).gather(1, targets[:, None].long())[:, 0]

    def scores(self, outputs: NDArray) -> NDArray:
        return softmax(outputs.astype(np.float64), axis=1)


class OneNumber(Scored):
    """An objective whose one output is its score."""

    def scores(self, outputs: NDArray) -> NDArray:
        return outputs.astype(np.float64)


@dataclass(frozen=True)
class Regression(OneNumber):
    """Regression of one number. The loss is the absolute error."""

    task: ClassVar = "regression"
    headline: ClassVar = "pearson"
    columns: ClassVar = ["prediction"]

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
