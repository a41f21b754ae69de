"""Records as rows of the ledger, and back. Fields without a column of their own travel as JSON in `data`."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from tilebank.store.records import Deleted, Event, R, field_types

FORMAT = 1
SEAL = "seal"  # the kind of a generation's last row
ARGUMENTS = "commit arguments"  # in a seal: commits that keep their row, as each version has one, and lose a tag's name

_TEXT = (
    "kind",
    "cohort",
    "patient_id",
    "slide_id",
    "tiling",
    "model",
    "name",
    "grid",
    "file",
    "checksum",
    "content",
    "data",
)
_NUMBERS = ("version", "rows", "size", "offset", "row_hash")
SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in _NUMBERS), ("deleted", pa.bool_()), *((name, pa.string()) for name in _TEXT)],
    metadata={"tilebank_format": str(FORMAT)},
)
COLUMNS = frozenset(SCHEMA.names)
_HASHED = sorted(COLUMNS - {"row_hash"})
_to_json = json.JSONEncoder(default=int).encode


def encode(events: Iterable[Event], version: int) -> pa.Table:
    """Events as the ledger's rows of one version."""
    rows = []
    for event in events:
        record = event.record if isinstance(event, Deleted) else event
        values = vars(record)
        data = json.dumps({name: value for name, value in values.items() if name not in COLUMNS})
        row = values | {"version": version, "kind": record.KIND, "deleted": record is not event, "data": data}
        rows.append(row | {"row_hash": row_hash(row)})
    return pa.Table.from_pylist(rows, SCHEMA)


def encode_seal(drop: dict[str, list[int]]) -> pa.Table:
    """The row that ends a generation, and lists the rows to leave out of the next."""
    row: dict[str, Any] = {"kind": SEAL, "data": json.dumps(drop)}
    return pa.Table.from_pylist([row | {"row_hash": row_hash(row)}], SCHEMA)


def without_argument(commits: pa.Table, positions: list[int]) -> pa.Table:
    """Rows of commits, with the last word taken off the action of those at `positions`: `tag P1` becomes `tag`."""
    rows = commits.to_pylist()
    for position in positions:
        row = rows[position]
        data = json.loads(row["data"])
        row["data"] = json.dumps(data | {"action": data["action"].rpartition(" ")[0]})
        row["row_hash"] = row_hash(row)
    return pa.Table.from_pylist(rows, SCHEMA)


def sound_rows(rows: pa.Table) -> NDArray[np.bool_]:
    """For each row, whether it is as it was written."""
    return np.array([sound for batch in rows.to_batches(16384) for sound in _sound(batch)], bool)


def _sound(batch: pa.RecordBatch) -> list[bool]:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:  # text that is no UTF-8 must cost only its own row
        half = len(batch) // 2
        return _sound(batch.slice(0, half)) + _sound(batch.slice(half)) if half else [False]
    sound = _plain_hashes(batch) == batch["row_hash"].fill_null(-1).to_numpy()
    others = np.flatnonzero(~sound)
    for position, row in zip(others, batch.take(others).to_pylist(), strict=True):
        # The seals of tilebank 0.2.0 have no hash.
        sound[position] = row["row_hash"] == row_hash(row) or (row["kind"], row["row_hash"]) == (SEAL, None)
    return list(sound.tolist())


def _plain_hashes(batch: pa.RecordBatch) -> NDArray[np.int64]:
    """`row_hash` by whole columns, for the rows whose text needs no escapes outside `data`. That is nearly all."""
    texts = []
    for name in _HASHED:
        text = batch[name].cast(pa.string())
        if name == "data":
            text = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
        texts.append(pc.binary_join_element_wise('"', text, '"', "") if name in _TEXT else text)
    joined = pc.binary_join_element_wise(*texts, ", ", null_handling="replace", null_replacement="null")
    rows = pc.binary_join_element_wise("[", joined, "]", "").cast(pa.binary()).to_numpy(zero_copy_only=False)
    return (np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows)) >> np.uint64(1)).astype(np.int64)


def row_hash(row: dict[str, Any]) -> int:
    """The hash that a ledger row carries of its other columns."""
    return xxhash.xxh3_64_intdigest(_to_json(list(map(row.get, _HASHED))).encode()) >> 1


def decode(kind: type[R], rows: pa.Table) -> Iterator[tuple[R, bool]]:
    """Each row's record, and whether the row deletes it."""
    fields = field_types(kind)
    row: dict[str, Any]
    for row in rows.select(["deleted", "data", *COLUMNS.intersection(fields)]).to_pylist():
        deleted = row.pop("deleted")
        data = row.pop("data")
        yield kind(**row, **json.loads(data)), deleted
