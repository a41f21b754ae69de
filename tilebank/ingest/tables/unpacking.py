"""The bytes of a table, out of whatever it was packed in, and the limits on its size."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from tilebank.errors import InputError, listing
from tilebank.ingest.tables.grid import too_large
from tilebank.output.progress import log

MAX_BYTES = 1_000_000_000
# A packed file may grow to `ALWAYS_UNPACKED` bytes, and beyond that to `MAX_GROWTH` times its size.
ALWAYS_UNPACKED = 100_000_000
MAX_GROWTH = 500
MAX_LAYERS = 3  # as in a zip of a .tar.gz
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET = (".parquet", ".pq")
_TABLES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOKS, *PARQUET)
_NO_TABLES = ("readme", "licen", "manifest.txt")
_PACKED = re.compile(r"(\.(gz|bgz|bz2|xz|zst|zip|tar|tgz))+$", re.IGNORECASE)
_CLINICAL = ("clinical.tsv", "data_clinical_patient.txt")  # in a download of the GDC, and of cBioPortal
_DAMAGED = (OSError, EOFError, ValueError, RuntimeError, OverflowError)
_DAMAGED_ARCHIVE = (*_DAMAGED, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


@dataclass(frozen=True)
class TableFile:
    """A table's unpacked bytes.

    `suffix` is that of the table itself, in lower case. `size` counts a workbook's parts unpacked.
    """

    path: Path
    suffix: str
    data: bytes
    size: int
    most: int  # the bytes that it may unpack to
    sheet: str | None  # the one asked for, unless that was the name of a file in an archive

    @property
    def is_workbook(self) -> bool:
        # Instruments and web sites often call their text `.xls`.
        return self.data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or self.suffix in set(WORKBOOKS) - {".xls"}

    @property
    def is_parquet(self) -> bool:
        return self.suffix in PARQUET or self.data[:4] == self.data[-4:] == b"PAR1"


def most_unpacked(size: int) -> int:
    """The bytes that a file of some size may grow to."""
    return max(ALWAYS_UNPACKED, MAX_GROWTH * size)


def unpack(path: Path, sheet: str | None = None) -> TableFile:
    """Read a file, and take off its compression and archives. `sheet` may name one of an archive's files."""
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Give a CSV, TSV, XLSX or Parquet table.")
    data = b""
    if path.stat().st_size <= MAX_BYTES:
        with path.open("rb") as file:  # a pipe does not tell its size
            data = file.read() if path.is_file() else file.read(MAX_BYTES + 1)
    if max(len(data), path.stat().st_size) > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES // 10**6:,} MB")
    most = min(MAX_BYTES, most_unpacked(len(data)))
    name = path.name
    for _ in range(MAX_LAYERS + 1):
        suffix = PurePosixPath(_PACKED.sub("", name)).suffix.lower()
        if (kind := _packing(data)) is None:
            return TableFile(path, suffix, data, len(data), most, sheet)
        try:
            if kind == "zip":
                archive = zipfile.ZipFile(io.BytesIO(data))
                if not {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}.isdisjoint(archive.namelist()):
                    size = sum(part.file_size for part in archive.infolist())
                    return TableFile(path, suffix, data, require_unpacked_size(path, size, most), most, sheet)
                name, sheet = _choose(path, (part.filename for part in archive.infolist() if part.file_size), sheet)
                if archive.getinfo(name).flag_bits & 1:
                    raise InputError(f"{path} is locked with a password. Unpack it, and give the table itself.")
                require_unpacked_size(path, archive.getinfo(name).file_size, most)
                data = _expand(path, partial(archive.open, name), most)
            elif kind == "tar":
                with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
                    name, sheet = _choose(path, (part.name for part in tar if part.isfile() and part.size), sheet)
                    data = _expand(path, partial(tar.extractfile, name), most)
            else:
                data = _expand(path, partial(_decompressing, kind, data), most)
        except _DAMAGED_ARCHIVE as error:
            what = "readable workbook" if suffix in WORKBOOKS else f"whole {kind} file"
            raise InputError(f"{path} is not a {what} ({error}). Copy it again.") from error
    raise InputError(f"{path} is packed more than {MAX_LAYERS} times over. Unpack it, and give the table itself.")


def _packing(data: bytes) -> str | None:
    """The kind of compression or archive, by the first bytes. Names lie: a browser unpacks `a.csv.gz`."""
    signatures = {
        "gzip": rb"\x1f\x8b",
        "bzip2": rb"BZh\d(1AY&SY|\x17rE8P)",
        "xz": rb"\xfd7zXZ\0",
        "zstd": rb"\x28\xb5\x2f\xfd",
        "zip": rb"PK(\x03\x04|\x05\x06)",
        "tar": rb"(?s).{257}ustar(\0|  \0)",
    }
    return next((kind for kind, signature in signatures.items() if re.match(signature, data)), None)


def _decompressing(kind: str, data: bytes) -> Any:
    if kind == "zstd":
        import pyarrow as pa

        return pa.CompressedInputStream(pa.BufferReader(data), "zstd")
    openers: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return openers[kind](io.BytesIO(data))


def _expand(path: Path, opener: Callable[[], Any], most: int) -> bytes:
    """Read a stream whole. It is measured first, so that one which is too long takes no memory."""
    size = 0
    with opener() as stream:
        while block := stream.read(1 << 20):
            size = require_unpacked_size(path, size + len(block), most)
    with opener() as stream:
        return stream.read(size)


def require_unpacked_size(path: Path, size: int, most: int) -> int:
    """Return an unpacked size, or refuse it."""
    if size > most:
        raise InputError(
            f"{path} unpacks to more than {most // 10**6:,} MB, the limit for a packed table of its size. "
            f"If it is a sound table of up to {MAX_BYTES // 10**6:,} MB, give it as plain CSV."
        )
    return size


def _choose(path: Path, files: Iterable[str], sheet: str | None) -> tuple[str, str | None]:
    """The table among an archive's files, and `sheet` if it is still to be found in that."""
    names = {name: PurePosixPath(name.replace("\\", "/")).name for name in files if "__MACOSX/" not in name}
    names = {name: base for name, base in names.items() if not base.startswith((".", "~$"))}  # macOS's and Excel's
    named = [name for name in names if sheet in (name, names[name])]
    plain = {name: _PACKED.sub("", base).lower() for name, base in names.items()}
    tables = [name for name in names if plain[name].endswith(_TABLES) and not plain[name].startswith(_NO_TABLES)]
    found = named or [name for name in tables if plain[name] in _CLINICAL] or tables or list(names)
    if not found:
        raise InputError(f"{path} holds no table. Copy it again.")
    if sheet and not named and not plain[found[0]].endswith(WORKBOOKS):
        raise InputError(f"{path} holds no file {sheet!r}. It holds {listing(names, 12)}.")
    if len(found) > 1:
        raise InputError(
            f"{path} holds several files: {listing(found, 12)}. Unpack it and give one, or name one with "
            "`labels --sheet`."
        )
    if not named and len(names) > 1:
        log.info(f"Reading {found[0]} of {path.name}; it holds {listing(names.values(), 12)}.")
    return found[0], None if named else sheet
