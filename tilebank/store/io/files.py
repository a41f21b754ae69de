"""Writing and reading the immutable files in `files/`."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from lance.commit import CommitConflictError
from lance.file import LanceFileReader
from numpy.typing import NDArray

from tilebank.errors import StoreError
from tilebank.store.io import flat_arrays
from tilebank.store.io.clients import cause, filesystem, is_remote, lance_files, require_reachable
from tilebank.store.io.folder import LANCE_FORMAT, Folder
from tilebank.store.io.hashing import hash_blocks
from tilebank.store.io.permissions import make_folder, permit
from tilebank.store.records import StoredFile

COPY_THREADS = 10  # enough to keep a disk or a network busy while some wait for a sync
# How Lance reports a lost race or a generation that vanished, but also a full disk.
LANCE_ERRORS = (CommitConflictError, OSError, ValueError, RuntimeError)
GRID_COLUMNS = ("cohort", "patient_id", "slide_id", "tiling", "x", "y")

Written = dict[str, Any]  # the fields of a record that describe its file


def flat_column(name: str, array: NDArray[Any]) -> pa.Table:
    """A column that Lance writes as the array's own bytes, however narrow it is."""
    column = pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array.shape[1])
    field = pa.field(name, column.type, metadata={"lance-encoding:structural-encoding": "fullzip"})
    return pa.table([column], schema=pa.schema([field]))


def write_vectors(folder: Folder, vectors: NDArray[Any], file: pa.Buffer | None = None) -> Written:
    """Write one model's vectors as a data file.

    `file` is another store's file of these vectors. Copying it takes half the time of encoding them again.
    """
    table = flat_column("vector", vectors)

    def copy(uri: str) -> None:
        _write_plain(folder, file, uri)
        if not _is_flat(uri, table, vectors.nbytes):
            _write_lance(table, uri)

    return _write_flat(folder, partial(_write_lance, table) if file is None else copy, vectors)


def write_grid(folder: Folder, xy: NDArray[np.float64], ids: tuple[str, str, str, str]) -> Written:
    """Write a grid's file: a flat copy of the coordinates for bags, then the table's fixed columns.

    Unplaced rows are NaN in the copy.
    """
    table = flat_column("xy", xy)
    columns = [*(pa.repeat(text, len(xy)) for text in ids), *(pa.array(axis, mask=np.isnan(axis)) for axis in xy.T)]
    for name, column in zip(GRID_COLUMNS, columns, strict=True):
        table = table.append_column(name, column)
    written = _write_flat(folder, partial(_write_lance, table), xy)
    return {name: value for name, value in written.items() if name != "content"}


def write_table(folder: Folder, table: pa.Table) -> Written:
    return _create(folder, "lance", partial(_write_lance, table), _measured)


def write_bytes(folder: Folder, content: bytes) -> Written:
    return _create(folder, "bin", partial(_write_plain, folder, content), _measured)


def copy_checked(source: Folder, target: Folder, name: str, size: int, checksum: str) -> bool:
    """Copy a data file under its own name, durably. Returns False, and leaves nothing, if it is missing or damaged."""
    if source.sizes([name]) != [size]:
        return False
    make_folder(target, "files")
    # An upload appears whole or not at all. On a disk, a reader may have the file that this one replaces.
    staged = name if target.remote else new_name("lance")
    sound = False
    try:
        with open_input(source.file(name)) as given, create_output(target.file(staged)) as copy:
            _, found = hash_blocks(given.read_buffer, _block_bytes(source.root), copy.write)
        sound = found == checksum
    except FileNotFoundError:
        if source.sizes([name]) == [size]:
            raise
        return False
    finally:
        if not sound:
            target.delete("files", staged)
    if sound and not target.remote:
        permit(target, target.file(staged))
        sync(target, target.file(staged))
        Path(target.file(staged)).replace(target.file(name))
    return sound


def create_output(uri: str) -> Any:
    system, path = filesystem(uri)
    return system.open_output_stream(path, compression=None)


def open_input(uri: str) -> Any:
    system, path = filesystem(uri)
    return system.open_input_stream(path, compression=None)


def sync(folder: Folder, uri: str) -> None:
    """Flush a local file or folder to the disk."""
    if not folder.remote:
        descriptor = os.open(uri, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def measure(uri: str) -> tuple[int, str]:
    """The size and checksum of a file."""
    with open_input(uri) if is_remote(uri) else Path(uri).open("rb", buffering=0) as stream:
        return hash_blocks(stream.read, _block_bytes(uri))


def _block_bytes(uri: str) -> int:
    """How much of a file to read at once: more on S3, where each read is a request."""
    return 16 * flat_arrays.BLOCK if is_remote(uri) else flat_arrays.BLOCK


def read_checked(folder: Folder, record: StoredFile) -> pa.Buffer:
    """A file's bytes, if each is as it was written."""
    uri = folder.file(record.file)
    [size] = folder.sizes([record.file])
    slide = "/".join(record.key[:2])
    if size != record.size:
        raise (flat_arrays.missing if size is None else flat_arrays.damaged)(uri, slide)
    with open_input(uri) as stream:
        content = stream.read_buffer(size)
    if xxhash.xxh3_128_hexdigest(content) != record.checksum:
        raise flat_arrays.damaged(uri, slide)
    return content


def reader(uri: str) -> LanceFileReader:
    """Open a data file with Lance."""
    root, _, name = uri.rpartition("/files/")
    return lance_files(root).open_reader(f"files/{name}")


def new_name(extension: str) -> str:
    return f"{uuid.uuid4().hex}.{extension}"


def _write_lance(table: pa.Table, uri: str) -> None:
    one_page: dict[str, Any] = {"data_cache_bytes": 1 << 40, "max_page_bytes": 1 << 40}
    root, _, name = uri.rpartition("/files/")
    with lance_files(root).open_writer(f"files/{name}", schema=table.schema, version=LANCE_FORMAT, **one_page) as file:
        file.write_batch(table)


def _write_plain(folder: Folder, content: Any, uri: str) -> None:
    with create_output(uri) as stream:
        stream.write(content)
    sync(folder, uri)
    sync(folder, folder.uri("files"))


def _is_flat(uri: str, table: pa.Table, nbytes: int) -> bool:
    """Whether Lance takes the file for this one column, lying at its start."""
    with suppress(*LANCE_ERRORS):
        held = reader(uri).metadata()
        pages = [(page.encoding, buffer) for column in held.columns for page in column.pages for buffer in page.buffers]
        places = [("FullZip" in encoding, buffer.position, buffer.size) for encoding, buffer in pages]
        return (held.schema.types, held.num_rows, places) == (table.schema.types, len(table), [(True, 0, nbytes)])
    return False


def _measured(uri: str) -> Written:
    size, checksum = measure(uri)
    return {"size": size, "checksum": checksum}


def _write_flat(folder: Folder, write: Callable[[str], None], array: NDArray[Any]) -> Written:
    """Create a data file that holds `array` as a flat page, and describe it.

    The file starts with the array's own bytes, so only their two ends and the rest are read back.
    """
    page = array.reshape(-1).view(np.uint8)
    edge = min(len(page), 4096)

    def describe(uri: str) -> Written:
        system, path = filesystem(uri)
        with system.open_input_file(path) as file:
            size = file.size()
            start = min(len(page) - edge, size)
            tail = file.read_at(size - start, start)
            head = file.read_at(edge, 0) if start else tail[:edge]
        if head != page[:edge].tobytes() or tail[:edge] != page[-edge:].tobytes():
            raise StoreError("Lance did not write the vectors as one flat page. Install a tested version of pylance.")
        digest = xxhash.xxh3_128(page.data)
        content = digest.hexdigest()
        digest.update(tail[edge:])
        return {"size": size, "checksum": digest.hexdigest(), "content": content, "offset": 0}

    return _create(folder, "lance", write, describe)


def _create(
    folder: Folder, extension: str, write: Callable[[str], None], describe: Callable[[str], Written]
) -> Written:
    """Write a data file under a new name, and return its record's fields."""
    # `forget` deletes files in flight, so one failure proves nothing.
    for _ in range(4):
        name = new_name(extension)
        try:
            make_folder(folder, "files")
            write(folder.file(name))
            permit(folder, folder.file(name))
            return {"file": name} | describe(folder.file(name))
        except LANCE_ERRORS as error:
            require_reachable(folder.root, error)
            problem = cause(error)
    raise StoreError(f"Cannot write to {folder.root} ({problem}). Check its permissions and the free space.")
