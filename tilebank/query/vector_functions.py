"""What DataFusion lacks for vectors. `cosine_distance` and `array_concat` are its own."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datafusion import Accumulator, udaf

from tilebank.query.pages import Array

# What DataFusion makes of a returned array. A list scalar it would convert value by value, 4 ms for a vector.
MEAN, SUMS = (pa.list_(pa.field("item", dtype, nullable=False)) for dtype in (pa.float32(), pa.float64()))


class _Mean(Accumulator):
    def __init__(self) -> None:
        self.total: Array | None = None
        self.rows = 0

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
            self.total, self.rows = total if self.total is None else self.total + total, self.rows + rows

    def state(self) -> list[Any]:
        return [pa.array([] if self.total is None else self.total, pa.float64()), pa.scalar(self.rows)]

    def evaluate(self) -> Any:
        return pa.array([] if self.total is None else (self.total / self.rows).astype(np.float32), pa.float32())


MEAN_VECTOR = udaf(_Mean, [pa.list_(pa.float32())], MEAN, [SUMS, pa.int64()], "immutable", name="mean_vector")
