"""The linear classifiers that a probe fitted, and their joint probabilities for new vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def layer(weight: Array, bias: Array, learned: Array, classes: int) -> Array:
    """One classifier as (classes, width + 1), the bias last, from its logits for the classes that it `learned`.

    Two classes may share one logit. A class that it never saw has a bias of minus infinity.
    """
    rows = np.zeros((classes, weight.shape[1] + 1), np.float32)
    rows[:, -1] = -np.inf
    rows[learned] = 0
    rows[learned[-len(weight) :]] = np.column_stack([weight, bias])
    return rows


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Classifiers that vote. `layers` is (classifiers, classes, width + 1), and each has its `shares` of the vote."""

    layers: Array
    shares: Array

    @classmethod
    def of(cls, layers: Array, chosen: Sequence[int]) -> Self:
        """An equal vote for each of the `chosen` layers. Equal ones, as on a given split, are computed once."""
        equals: dict[bytes, list[int]] = {}
        for number in chosen:
            equals.setdefault(layers[number].tobytes(), []).append(number)
        shares = np.array([len(numbers) / len(chosen) for numbers in equals.values()], np.float32)
        return cls(layers[[numbers[0] for numbers in equals.values()]], shares)

    @cached_property
    def _against_first(self) -> Array:
        """The weights of the other classes less those of the first, which saves computing its logit."""
        weights = self.layers[:, :, :-1].swapaxes(0, 1)
        return np.ascontiguousarray((weights[1:] - weights[0]).reshape(-1, weights.shape[2]).T)

    def probabilities(self, vectors: Array) -> Array:
        """The mean of the classifiers' probabilities for float32 vectors, as (rows, classes)."""
        classifiers, classes, _ = self.layers.shape
        logits = np.zeros((classes, classifiers, len(vectors)), np.float32)
        logits[1:] = (vectors @ self._against_first).T.reshape(classes - 1, classifiers, -1)
        logits += self.layers[:, :, -1].T[:, :, None]
        logits -= logits.max(0)
        np.exp(logits, out=logits)
        logits /= logits.sum(0)
        return np.minimum(self.shares @ logits, 1).T
