"""What DataFusion lacks for vectors. `cosine_distance` and `array_concat` are its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import Accumulator, udaf

from tilebank.query.bags.gather import Array
from tilebank.query.engine.session import MemoryLimitError, SqlEngine

# What DataFusion makes of a returned array. A list scalar it would convert value by value, 4 ms for a vector.
MEAN, SUMS = (pa.list_(pa.field("item", dtype, nullable=False)) for dtype in (pa.float32(), pa.float64()))
COPIES = 4  # of each group's sum, while DataFusion passes the sums on


def register_mean_vector(engine: SqlEngine) -> None:
    """Give an engine the aggregate `mean_vector`.

    DataFusion does not count what a Python function holds, so the groups' sums are counted here.
    """
    held, memory, failures = 0, engine.memory, engine.failures

    def hold(nbytes: int) -> None:
        nonlocal held
        held += nbytes
        if nbytes > 0 and held * COPIES > memory:
            failures.append(MemoryLimitError.of(memory))
            raise MemoryError

    states = [SUMS, pa.int64()]
    function = udaf(lambda: _MeanVector(hold), [pa.list_(pa.float32())], MEAN, states, "immutable", name="mean_vector")
    engine.context.register_udaf(function)


class _NoMean:
    """A NULL list in a form that DataFusion takes. It fails on Arrow's own scalar."""

    def __arrow_c_array__(self, requested_schema: object = None) -> Any:
        return pa.nulls(1, MEAN).__arrow_c_array__()


class _MeanVector(Accumulator):
    def __init__(self, hold: Callable[[int], None]) -> None:
        self.total: Array | None = None
        self.rows = 0
        self.hold = hold

    def __del__(self) -> None:
        if self.total is not None:
            self.hold(-self.total.nbytes)

    def update(self, vectors: pa.Array) -> None:
        self._add(vectors, len(vectors) - vectors.null_count)

    def merge(self, states: list[pa.Array]) -> None:
        self._add(states[0], pc.sum(states[1], min_count=0).as_py())

    def _add(self, vectors: pa.Array, rows: int) -> None:
        if rows:
            lengths = set(pc.unique(vectors.value_lengths()).to_pylist()) - {None, 0}
            if len(lengths if self.total is None else lengths | {len(self.total)}) > 1:
                raise ValueError("mean_vector needs vectors of one length")
            total = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, *lengths).sum(0, np.float64)
            self.rows += rows
            if self.total is None:
                self.total = total
                self.hold(total.nbytes)
            else:
                self.total += total

    def state(self) -> list[Any]:
        return [pa.array([] if self.total is None else self.total.copy(), pa.float64()), pa.scalar(self.rows)]

    def evaluate(self) -> Any:
        if self.total is None:
            return _NoMean()
        return pa.array((self.total / self.rows).astype(np.float32), pa.float32())
