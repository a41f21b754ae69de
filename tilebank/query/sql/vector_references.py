"""A query rewritten so that its rows carry a vector's place instead of the vector.

Sorts, windows, groups and joins then hold 8 bytes for each vector, which is read where it is calculated with, or
returned. A reference has a type that no other function takes, so a rewriting that went wrong is refused by DataFusion.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from datafusion import udf

from tilebank.query.bags.gather import Array, ArrayRows
from tilebank.query.engine.session import MemoryLimitError, SqlEngine
from tilebank.query.engine.sql_text import Edit, closing, edited, qualified_start, tokens
from tilebank.query.sql.vector_functions import MEAN
from tilebank.store.io.flat_arrays import ArrayRef, damaged

STEP_BYTES = 1 << 22
MAX_REWRITINGS = 200
_CLAUSES = {"select", "from", "where", "group", "having", "order", "on", "using", "join", "partition", "qualify"}
_ITEM_ENDS = {",", ")", "from", "as", "union", "intersect", "except", "having", "order", "limit", "qualify", ""}
_PICKING = {"first_value", "last_value", "nth_value", "any_value", "lag", "lead"}
_OPERATOR_WORDS = {"is", "in", "not", "and", "or", "between", "like"}
_BEFORE_TABLE = {"from", "join", "as", "union", "all", "intersect", "except", "lateral", ""}
_KEYWORDS = _CLAUSES | _ITEM_ENDS | _OPERATOR_WORDS | _BEFORE_TABLE | {"distinct", "by", "end", "with", "exclude"}


class References:
    """One model's vectors, numbered through the rows of the grids that a query reads."""

    def __init__(self, model: str, vector: pa.DataType, files: list[ArrayRows | None], rows: Array) -> None:
        self.model, self.vector, self.files = model, vector, files
        self.type = pa.struct({f"#{model}": pa.int64()})
        self.starts = np.r_[0, np.cumsum(rows, dtype=np.int64)]
        self.dtype = np.dtype(vector.value_type.to_pandas_dtype())
        self.step = max(1, STEP_BYTES // (vector.list_size * self.dtype.itemsize))
        self.by_value = False  # whether equal vectors must have equal references

    def register(self, engine: SqlEngine) -> None:
        """Give an engine the functions that turn references into vectors and into means."""
        memory = engine.memory

        def within_limit(function: Callable[[pa.Array], pa.Array]) -> Callable[[pa.Array], pa.Array]:
            def call(rows: pa.Array) -> pa.Array:
                # Some steps give all their rows in one batch, and DataFusion calculates in float64.
                if len(rows) * self.vector.list_size * 8 > max(memory // 2, 8 * STEP_BYTES):
                    raise MemoryLimitError.of(memory)
                return function(rows)

            return call

        read = udf(engine.watched(within_limit(self.read)), [self.type], self.vector, "stable", f"#{self.model}")
        means = udf(
            engine.watched(within_limit(self.means)), [pa.list_(self.type)], MEAN, "stable", f"#mean {self.model}"
        )
        engine.context.register_udf(read)
        engine.context.register_udf(means)

    def of(self, grid: int, start: int, rows: int) -> pa.Array:
        """The references to some rows of a grid."""
        if self.files[grid] is None:
            return pa.nulls(rows, self.type)
        numbers = self.starts[grid] + np.arange(start, start + rows)
        return pa.StructArray.from_arrays([self._firsts[numbers] if self.by_value else numbers], fields=list(self.type))

    def read(self, references: pa.Array) -> pa.Array:
        """The vectors that references stand for."""
        values = self._gather(references.drop_null().field(0).to_numpy())
        vectors = pa.FixedSizeListArray.from_arrays(values.reshape(-1), type=self.vector)
        if not references.null_count:
            return vectors
        valid = references.is_valid().to_numpy(zero_copy_only=False)
        return vectors.take(pa.array(np.cumsum(valid) - 1, mask=~valid))

    def means(self, groups: pa.Array) -> pa.Array:
        """The mean vector of each list of references."""
        references = groups.flatten()
        owners = np.repeat(np.arange(len(groups)), groups.value_lengths().fill_null(0).to_numpy())
        owners = owners[references.is_valid().to_numpy(zero_copy_only=False)]
        numbers = references.drop_null().field(0).to_numpy()
        totals = np.zeros((len(groups), self.vector.list_size))
        for start in range(0, len(numbers), self.step):
            own, values = owners[start : start + self.step], self._gather(numbers[start : start + self.step])
            for first, end in _runs(np.diff(own) != 0):
                totals[own[first]] += values[first:end].sum(0, np.float64)
        counts = np.bincount(owners, minlength=len(groups))
        means = (totals[counts > 0] / counts[counts > 0, None]).astype(np.float32)
        offsets = np.r_[0, np.cumsum(counts > 0)] * self.vector.list_size
        return pa.ListArray.from_arrays(offsets.astype(np.int32), means.reshape(-1), MEAN, mask=pa.array(counts == 0))

    def _gather(self, numbers: Array) -> Array:
        wanted, places = np.unique(numbers, return_inverse=True)
        values = np.empty((len(wanted), self.vector.list_size), self.dtype)
        if not len(wanted):
            return values
        grids = np.searchsorted(self.starts, wanted, "right") - 1
        for first, end in _runs(np.diff(grids) != 0):
            file = self.files[grids[first]]
            assert file is not None, "a grid without a file has no references"
            rows = wanted[first:end] - self.starts[grids[first]]
            _read_rows(file.ref, rows if file.rows is None else file.rows[rows], values[first:end])
        return values if np.array_equal(wanted, numbers) else values[places]

    @cached_property
    def _firsts(self) -> Array:
        """For each vector, the number of the first that is equal to it."""
        hashes = np.zeros(self.starts[-1], "V16")
        for file, (first, end) in zip(self.files, pairwise(self.starts), strict=True):
            if file is None:
                continue
            for start in range(first, end, self.step):
                values = self._gather(np.arange(start, min(start + self.step, end)))
                digests = b"".join(map(xxhash.xxh3_128_digest, values))
                hashes[start : start + len(values)] = np.frombuffer(digests, "V16")
        _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
        return firsts[places]


def _runs(breaks: Array) -> Iterator[tuple[int, int]]:
    """The spans of a sequence, given whether it breaks after each item but the last."""
    return pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1])


def _read_rows(ref: ArrayRef, rows: Array, out: Array) -> None:
    ref.check()
    width = ref.width
    target = out.view(np.uint8).reshape(-1).data
    offsets = (ref.offset + rows * width).tolist()
    with ref.open() as file:
        descriptor = file.fileno()
        for first, end in _runs(np.diff(rows) != 1):
            if os.preadv(descriptor, [target[first * width : end * width]], offsets[first]) != (end - first) * width:
                raise damaged(ref.uri, ref.slide)


def rewritings(sql: str, models: Collection[str]) -> tuple[dict[str, str], Iterator[str]]:
    """The names that may stand for references, each with its model, and queries for a `tiles` that holds them.

    Such a name may also be given to a real vector, as in `mean_vector(a) as a`, and only DataFusion knows which is
    meant where. So the queries read fewer and fewer of the names' uses, and the first whose types fit is right.
    """
    found = tokens(sql)
    texts = [_plain(token[0]) for token in found] + [""] * 3
    mentions = list(_mentions(texts))
    names = {_plain(f'"{model}"'): model for model in models}
    while aliases := {
        alias: names[name]
        for name, _, last, carried in mentions
        if carried and name in names and (alias := _alias(texts, last)) and alias not in names
    }:
        names |= aliases
    uses: list[list[Edit]] = []
    for name, first, last, carried in mentions:
        if carried or name not in names or last >= len(found) or _only_counted(texts, first, last):
            continue
        model, start, end = names[name], found[first].start(), found[last].end()
        whole_call = texts[last + 1] == ")" and texts[last + 2] not in ("over", "filter")
        if whole_call and texts[first - 2 : first] == ["mean_vector", "("]:
            uses.append([(found[first - 2].span(), f'"#mean {model}"(array_agg'), ((end, end), ")")])
        else:
            uses.append([((start, start), f' "#{model}"('), ((end, end), ")")])
    choices = (chosen for number in range(len(uses), -1, -1) for chosen in combinations(uses, number))
    queries = (edited(sql, chain(*chosen)) for chosen in islice(choices, MAX_REWRITINGS))
    return {name.strip('"'): model for name, model in names.items()}, queries


def _plain(token: str) -> str:
    """A token in lower case. A name keeps its quotes only if it would be something else without them."""
    bare = token.lower().strip('"')
    return bare if re.fullmatch(r"\w+", bare) and bare not in _KEYWORDS else token.lower()


class _Mention(NamedTuple):
    """A word that may be a column. Its tokens include its table's name, and a call that picks one of its values."""

    name: str
    first: int
    last: int
    carried: bool  # merely passed on, or grouped by


@dataclass
class _Bracket:
    is_table: bool  # and not a value
    clause: str = ""


def _mentions(texts: list[str]) -> Iterator[_Mention]:
    """Find the words among a query's tokens that may be columns."""
    brackets = [_Bracket(is_table=True)]
    distinct_on_ends = None
    for place, text in enumerate(texts):
        before, bracket = texts[place - 1], brackets[-1]
        if text in ("(", "["):
            if texts[place - 2 : place] == ["distinct", "on"]:
                distinct_on_ends = closing(texts, place)
            is_table = before in _BEFORE_TABLE or (before in (",", "(") and bracket.clause in ("from", "join", ""))
            lists_names = before in ("exclude", "except", "using") and texts[place + 1] != "select"
            brackets.append(_Bracket(is_table and bracket.is_table, "names" if lists_names else ""))
        elif text in (")", "]") and len(brackets) > 1:
            brackets.pop()
        elif text in _CLAUSES and before != "distinct":
            bracket.clause = text
        elif _is_name(text):
            first, last = qualified_start(texts, place), place
            follows_value = texts[first - 1] in (")", "]", "end") and first - 1 != distinct_on_ends
            is_table_name = bracket.clause in ("from", "join") or texts[place + 1] in (".", "(")
            if is_table_name or follows_value or texts[first - 1] in ("as", "with", "exclude"):
                continue
            if texts[first - 1] == "(" and texts[first - 2] in _PICKING and texts[place + 1] in (")", ",", "order"):
                first, last, bracket = first - 2, _end_of_call(texts, first - 1), brackets[-2]
            after = texts[last + 1]
            starts_item = texts[first - 1] in ("select", "distinct", "by", ",", ")")
            ends_item = after in _ITEM_ENDS or (_is_name(after) and after not in _OPERATOR_WORDS)
            passes_on = (bracket.clause == "select" and bracket.is_table) or bracket.clause == "group"
            yield _Mention(text, first, last, bracket.clause == "names" or (passes_on and starts_item and ends_item))


def _is_name(text: str) -> bool:
    return bool(re.match(r'[\w"]', text))


def _end_of_call(texts: list[str], opening: int) -> int:
    last = closing(texts, opening)
    while texts[last + 1] in ("filter", "over", "ignore", "respect"):
        last = closing(texts, last + 2)
    return last


def _alias(texts: list[str], last: int) -> str | None:
    after = texts[last + 1]
    alias = texts[last + 2] if after == "as" else after
    return None if alias in _KEYWORDS else alias


def _only_counted(texts: list[str], first: int, last: int) -> bool:
    """Whether a reference does as well as its vector: in `count`, or before `is null`."""
    counted = texts[first - 2 : first] == ["count", "("] or texts[first - 3 : first] == ["count", "(", "distinct"]
    tested = texts[last + 1] == "is" and "null" in texts[last + 2 : last + 4]
    return tested or (counted and texts[last + 1] == ")")
