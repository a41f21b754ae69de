"""Where a store lives: a local folder or an `s3://` prefix."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tilebank.errors import StoreError
from tilebank.store.io.clients import filesystem, is_remote, lance_files, require_reachable

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo

LANCE_FORMAT = "2.2"
CLOCK_DRIFT = 300  # seconds, by which sound clocks may differ
LISTED_FROM = 2000  # files on S3; a listing gives a thousand sizes in a request, but of all the store's files
FILE_NAME = re.compile(r"[0-9a-f]{32}\.(lance|bin)")


@dataclass(frozen=True)
class Folder:
    """A store's folder or S3 prefix, with the same file operations on both."""

    root: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        """The folder at a path or an `s3://` address. Any other address is refused."""
        text = os.fspath(location)
        if "://" in text and not is_remote(text):
            raise StoreError(f"{text} cannot hold a store. Give a folder or an s3:// prefix.")
        if not is_remote(text):
            return cls(str(Path(text).expanduser().resolve()))
        # Lance reads it as a URL and Arrow as a key, so these would name two different places.
        if re.search(r"[%#?\\]", text) or {"", ".", ".."} & set(text.removeprefix("s3://").rstrip("/").split("/")):
            raise StoreError(f"{text} cannot hold a store. Give s3://bucket/prefix, without %, #, ?, \\, // or /../.")
        return cls(text.rstrip("/"))

    @property
    def remote(self) -> bool:
        return is_remote(self.root)

    def uri(self, *parts: object) -> str:
        return "/".join([self.root, *map(str, parts)])

    def file(self, name: str) -> str:
        """The URI of a data file. A ledger may come from anyone, so its names must not lead out of `files/`."""
        if not FILE_NAME.fullmatch(name):
            raise StoreError(f"The ledger of {self.root} names {name!r}, which is no data file. Get a fresh copy.")
        return f"{self.root}/files/{name}"

    def entries(self, *parts: object, recursive: bool = False) -> "list[FileInfo]":
        from pyarrow.fs import FileSelector

        system, path = filesystem(self.uri(*parts))
        return list(system.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive)))

    def names(self, *parts: object) -> list[str]:
        if self.remote:
            return [entry.base_name for entry in self.entries(*parts)]
        try:
            return os.listdir(self.uri(*parts))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, names: Iterable[str]) -> list[int | None]:
        """The size of each data file, or None for one that is missing."""
        system, path = filesystem(self.uri("files"))
        paths = [f"{path}/{name}" for name in names]
        if self.remote and len(paths) > LISTED_FROM:
            listed = {entry.path: entry.size for entry in self.entries("files")}
            return [listed.get(path) for path in paths]
        if self.remote:  # in threads, unless the main thread has ended, after which no pool starts
            with suppress(RuntimeError), ThreadPoolExecutor(32) as pool:
                return [entry.size for entry in pool.map(system.get_file_info, paths)]
        return [entry.size for entry in system.get_file_info(paths)]

    def stat(self, *parts: object) -> "FileInfo":
        system, path = filesystem(self.uri(*parts))
        return system.get_file_info(path)

    def holds_files(self, *parts: object) -> bool:
        """Whether any file lies below a folder. Some servers go on listing a folder that has been emptied."""
        return any(entry.is_file for entry in self.entries(*parts, recursive=True))

    def write(self, *parts: object, content: bytes = b"") -> None:
        """Create a small file, which need not outlast a power cut."""
        system, path = filesystem(self.uri(*parts))
        with system.open_output_stream(path, compression=None) as file:
            file.write(content)

    def clock(self) -> float | None:
        """The time by the storage's own clock, or None where we may not write."""
        note = f"clock-{uuid.uuid4().hex}"
        try:
            self.write("ledger", note)
            written = self.stat("ledger", note).mtime_ns
            self.delete("ledger", note)
        except OSError:
            return None
        return None if written is None else written / 1e9

    def data_files(self) -> "dict[str, FileInfo]":
        """Everything in `files/`, by name."""
        return {entry.base_name: entry for entry in self.entries("files") if entry.is_file}

    def delete(self, *parts: object) -> None:
        """Delete a file, if it is there."""
        try:
            if self.remote:
                lance_files(self.root).delete_file("/".join(map(str, parts)))  # Arrow would make three requests
            else:
                Path(self.uri(*parts)).unlink(missing_ok=True)
        except OSError as error:
            require_reachable(self.root, error)
            if self.stat(*parts).is_file:
                raise

    def delete_tree(self, *parts: object) -> None:
        """Delete a folder and all below it, as far as possible.

        Others may be deleting it too, or still writing to it: callers that need it gone look again.
        """
        system, path = filesystem(self.uri(*parts))
        if self.remote:
            with suppress(FileNotFoundError):
                system.delete_dir(path)
        else:
            shutil.rmtree(path, ignore_errors=True)
