"""The arithmetic of one step of the `sgd` probe, in two forms.

Both take the vectors, the class numbers `y`, the (steps, fits, batch) `rows` with -1 as padding at the end, the
(fits, logits, width + 1) first weights, and the (steps, fits) learning rates.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[Any]

MOMENTUM = 0.9


def table_of(x: Array) -> torch.Tensor:
    """Vectors with a column of ones, which carries the bias, and a last row of zeros: padding, with no gradient."""
    table = np.zeros((len(x) + 1, x.shape[1] + 1), x.dtype)
    table[:-1, :-1], table[:-1, -1] = x, 1
    return torch.from_numpy(table)


class StackedSteps:
    """Several fits in each tensor operation, on a `table_of` the vectors. That suits a GPU, and small batches."""

    def __init__(self, vectors: torch.Tensor, y: Array, rows: Array, starts: Array, rates: Array) -> None:
        _, fits, longest = rows.shape
        self.weights = torch.as_tensor(starts, device=vectors.device)
        tensor = self.weights.new_tensor
        self._vectors, self._velocity = vectors, torch.zeros_like(self.weights)
        self._rates, self._shares = (tensor(each)[..., None, None] for each in (rates, 1 / (rows >= 0).sum(2)))
        self._rows = tensor(np.where(rows < 0, len(y), rows), dtype=torch.int32)
        self._labels = tensor(np.append(y, 0), dtype=torch.float32 if starts.shape[1] == 1 else torch.int64)
        self._batch = self.weights.new_empty(fits, longest, vectors.shape[1])
        self._stored = torch.empty_like(self._batch[0], dtype=vectors.dtype)
        self._minus_one = self.weights.new_full((fits, 1, longest), -1)

    def gradient(self, step: int) -> torch.Tensor:
        return torch.bmm(self._errors(step), self._batch)

    def descend(self, step: int) -> None:
        """A step of SGD with momentum."""
        self._velocity.baddbmm_(self._errors(step), self._batch, beta=MOMENTUM)
        self.weights.addcmul_(self._velocity, self._rates[step], value=-1)

    def _errors(self, step: int) -> torch.Tensor:
        """Read the step's batch, and return the loss's slope at each of its logits."""
        chosen = self._rows[step]
        for part, indices in zip(self._batch, chosen, strict=True):
            if self._vectors.dtype == part.dtype:
                torch.index_select(self._vectors, 0, indices, out=part)
            else:
                part.copy_(torch.index_select(self._vectors, 0, indices, out=self._stored))
        outputs = torch.bmm(self.weights, self._batch.mT)
        truth = self._labels.index_select(0, chosen.view(-1)).view(len(chosen), 1, -1)
        if outputs.shape[1] == 1:
            return outputs.sigmoid_().sub_(truth).mul_(self._shares[step])
        return outputs.softmax(1).scatter_add_(1, truth, self._minus_one).mul_(self._shares[step])


class SingleSteps:
    """One fit on a CPU. Its batch stays in the cache, and NumPy's calls and products are quicker than torch's."""

    def __init__(self, x: Array, y: Array, rows: Array, starts: Array, rates: Array) -> None:
        self._x, self._rows = x, (rows := rows[:, 0])
        self._rates, self._sizes = rates[:, 0].tolist(), (rows >= 0).sum(1).tolist()
        self._binary = starts.shape[1] == 1
        self._truth = y.astype(np.float32)[rows, None] if self._binary else y.astype(np.int32)[rows]
        self._places, self._ones = np.arange(rows.shape[1]), np.ones(rows.shape[1], np.float32)
        self._columns = starts[0].T.copy()  # the products are quickest with the logits last
        self._slopes, self._velocity = np.empty_like(self._columns), np.zeros_like(self._columns)
        self.weights, self._gradient = (torch.from_numpy(each).T[None] for each in (self._columns, self._slopes))
        self._batch = np.zeros((rows.shape[1], x.shape[1]), np.float32)
        self._stored = self._batch.astype(x.dtype, copy=False)
        self._wide, self._narrow = torch.from_numpy(self._batch), torch.from_numpy(self._stored)

    def gradient(self, step: int) -> torch.Tensor:
        self._x.take(self._rows[step], 0, self._stored, "clip")  # any other mode copies twice
        if self._stored is not self._batch:
            self._wide.copy_(self._narrow)  # many times quicker than NumPy's cast
        errors = self._batch.dot(self._columns[:-1])
        errors += self._columns[-1]
        if self._binary:
            expit(errors, errors)
            errors -= self._truth[step]
        else:
            errors = torch.from_numpy(errors).softmax(1).numpy()
            errors[self._places, self._truth[step]] -= 1
        size = self._sizes[step]
        if size < len(errors):
            errors[size:] = 0
        errors /= size
        self._batch.T.dot(errors, self._slopes[:-1])
        self._ones.dot(errors, self._slopes[-1])
        return self._gradient

    def descend(self, step: int) -> None:
        """A step of SGD with momentum."""
        self.gradient(step)
        self._velocity *= MOMENTUM
        self._velocity += self._slopes
        self._columns -= np.multiply(self._velocity, self._rates[step], self._slopes)
