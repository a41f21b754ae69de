"""The files that hold the ledger's rows. Lance keeps no checksums, so each is named after a hash of its rows."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tilebank.store.io.clients import lance_files
from tilebank.store.io.folder import LANCE_FORMAT, Folder
from tilebank.store.io.permissions import permit
from tilebank.store.ledger.events import SCHEMA, sound_rows

DATA, SPARE = "data", "spare"  # a generation's folders for the files that its manifests name, and for second copies


class DamagedRowsError(ValueError):
    """Raised when a file of the ledger does not give what was written."""


class UndecodableError(DamagedRowsError):
    """Raised when Lance panics on a file. It prints that each time, so it is not worth trying often."""


def new_name(rows: pa.Table) -> str:
    return f"{uuid.uuid4().hex}-{_digest(rows)}.lance"


def has_digest(name: str) -> bool:
    """Whether a file's name holds a hash of its rows. Those of tilebank 0.2.0 have none, and no spare."""
    return "-" in name


def write_rows(folder: Folder, path: str, rows: pa.Table) -> tuple[int, bool]:
    """Write a file. Returns its size, and whether this process's umask differs from the store's."""
    with lance_files(folder.root).open_writer(path, schema=SCHEMA, version=LANCE_FORMAT) as file:
        file.write_batch(rows)
    assert file.size_bytes is not None
    return file.size_bytes, permit(folder, folder.uri(path))


def read_rows(folder: Folder, path: str) -> pa.Table:
    """A file's rows as they decode, unchecked."""
    with panics_as_errors():
        rows = lance_files(folder.root).open_reader(path).read_all(batch_size=1 << 20).to_table()
    if not rows.schema.equals(SCHEMA):
        raise DamagedRowsError(f"{path} has other columns")
    return rows


def highest_version(folder: Folder, paths: Iterable[str]) -> int:
    """The highest version in the sound rows of these files."""
    highest = 0
    for path in paths:
        with suppress(OSError, ValueError, RuntimeError):
            rows = read_rows(folder, path)
            rows = rows.filter(pc.greater(rows["version"], highest))
            highest = pc.max(rows.filter(sound_rows(rows))["version"]).as_py() or highest
    return highest


def as_named(rows: pa.Table, name: str) -> bool:
    """Whether rows have the hash in a file's name. This is far quicker than checking each row's own."""
    return has_digest(name) and name.endswith(f"-{_digest(rows)}.lance")


def require_sound(folder: Folder, path: str, rows: pa.Table) -> None:
    """Refuse `rows` unless they are all of that file's, as they were written."""
    if as_named(rows, path):
        return
    if damaged := len(rows) - int(sound_rows(rows).sum()):
        raise DamagedRowsError(f"{damaged:,} of the {len(rows):,} rows in {path} fail their hash")
    if lance_files(folder.root).open_reader(path).num_rows() != len(rows):
        raise DamagedRowsError(f"{path} has another number of rows than its manifest says")


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Raise `UndecodableError` where Lance breaks down on a damaged file.

    On some damaged files Lance lacks a field, or panics, which is no `Exception` and has no class to import.
    """
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException" and not isinstance(error, AttributeError | LookupError):
            raise
        raise UndecodableError("Lance cannot decode one of its files") from error


def _digest(rows: pa.Table) -> str:
    """A hash of the values, however they are cut into chunks. It follows no offset, as those may be damaged."""
    digest = xxhash.xxh3_64()
    for column in rows.columns:
        nulls = xxhash.xxh3_64()
        values = xxhash.xxh3_64()
        text = xxhash.xxh3_64()
        for chunk in filter(len, column.chunks):
            if column.null_count:
                nulls.update(chunk.is_null().to_numpy(zero_copy_only=False))
            if chunk.type == pa.string():
                _, offsets, content = chunk.buffers()
                ends = np.frombuffer(offsets, np.int32, len(chunk) + 1, 4 * chunk.offset)
                values.update((ends[1:] - ends[:-1]).data)
                text.update(memoryview(content or b"")[ends[0] : ends[-1]])
            else:
                values.update((chunk.drop_null() if chunk.null_count else chunk).to_numpy(zero_copy_only=False))
        digest.update(nulls.digest() + values.digest() + text.digest())
    return digest.hexdigest()
