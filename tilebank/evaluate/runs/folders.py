"""A run folder's record, and the hashes by which each of its files is checked when it is read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from tilebank.errors import InputError
from tilebank.output.files import write_file

FORMAT = 1
RECORD = "run.json"
RunRecord = dict[str, Any]


class DamagedRunError(InputError):
    """A file of a run folder is missing, or is not the one that was written."""

    @property
    def finding(self) -> str:
        """The message without its next step."""
        return str(self).partition(" Restore it from a copy")[0]

    @classmethod
    def of(cls, path: Path, cause: str) -> "DamagedRunError":
        """The error for one file, with its cause and the remedy that suits it."""
        remedy = "Restore it from a copy, or repeat the command that made the folder, which makes it again."
        if path.name == RECORD:
            remedy = "Restore it from a copy, or repeat the command that made the folder: `benchmark` mends it, and "
            remedy += "`train` or `probe` needs a new --out."
        return cls(f"{path} cannot be loaded: {cause}. {remedy}")


class OccupiedError(InputError):
    """A folder holds another run than the one that is asked for."""


def content_hash(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def is_hashed(record: Mapping[str, Any]) -> bool:
    """Whether a run's record has hashes.

    Those of 0.2.0 have none. Either key tells, so that damage to the name of one hides nothing.
    """
    return "files" in record or "checksum" in record


def _checksum(record: Mapping[str, Any]) -> str:
    """The hash of a record's values, not of its text, so that a copy with other line endings is still sound."""
    values = {key: value for key, value in record.items() if key != "checksum"}
    return content_hash(json.dumps(values, separators=(",", ":")).encode())


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    """Write `run.json`, with a checksum of its own."""
    plain = json.loads(json.dumps(record, default=str))
    plain["checksum"] = _checksum(plain)
    write_file(folder / RECORD, json.dumps(plain, indent=2, ensure_ascii=False).encode() + b"\n")


def read_record(folder: Path) -> RunRecord:
    """Read and check a folder's `run.json`."""
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
        newer = record["format"] > FORMAT
        _ = record["kind"]  # another program's run.json lacks it
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedRunError(
            f"{folder} is no run folder: it has no {RECORD}. Give the --out folder of a run, or restore that file."
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedRunError.of(path, "it is damaged, or not tilebank's") from None
    if newer:
        # Its checksum may fit once the number is put right, and then only that number is damaged.
        only_the_number = record.get("checksum") == _checksum(record | {"format": FORMAT})
        found = f"{path} has run format {record['format']}, and this tilebank reads {FORMAT}."
        if only_the_number:
            raise DamagedRunError(f"{found} Upgrade it, or restore the file from a copy.")
        raise InputError(f"{found} Upgrade it.")
    if is_hashed(record) and record.get("checksum") != _checksum(record):
        raise DamagedRunError.of(path, "it is damaged, or was edited")
    return record


def read_file(folder: Path, record: Mapping[str, Any], name: str) -> bytes:
    """The content of one of a run's files, checked against its hash if the record has hashes."""
    path = folder / name
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedRunError.of(path, "it is missing") from None
    if is_hashed(record) and content_hash(content) != record.get("files", {}).get(name):
        raise DamagedRunError.of(path, f"it is damaged, or belongs to another run than the {RECORD} beside it")
    return content


def write_files(folder: Path, record: RunRecord, contents: Mapping[str, bytes]) -> None:
    """Write files of an unfinished run, and add their hashes to `record`.

    The record goes first, so that a kill never leaves a whole file that it does not know.
    """
    record["files"] |= {name: content_hash(content) for name, content in contents.items()}
    write_record(folder, record | {"complete": False})
    for name, content in contents.items():
        write_file(folder / name, content)


def claim(out: str | os.PathLike[str], kind: str) -> tuple[Path, RunRecord | None]:
    """The folder for a run, and the record of an earlier run of that kind in it. Anything else there is refused."""
    folder = Path(out).expanduser()
    if (folder / RECORD).exists():
        record = read_record(folder)
        if record["kind"] != kind:
            raise OccupiedError(f"{folder} holds the results of `{record['kind']}`. Give another --out.")
        return folder, record
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
        raise OccupiedError(
            f"{folder} exists and is no run folder: it has no {RECORD}. Give a new or empty folder as --out."
        )
    return folder, None
