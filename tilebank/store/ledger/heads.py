"""Signs of how far the ledger has got, by which a ledger that went back in time is noticed.

After each commit its writer names it in the file `head`. That may lag, and is never ahead. Lance leaves signs of its
own in a generation, also in stores of tilebank 0.2.0.
"""

import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from tilebank.store.io.clients import filesystem
from tilebank.store.io.folder import Folder
from tilebank.store.io.permissions import permit

HEAD = "head"


class Head(NamedTuple):
    """A commit's version and id."""

    version: int
    commit: str

    def encode(self) -> bytes:
        text = f"{self.version} {self.commit}".encode()
        return text + f" {xxhash.xxh3_64_hexdigest(text)}\n".encode()


def read_head(folder: Folder) -> Head | None:
    """The commit that `head` names, unless it is missing or damaged. A ledger that is read afterwards must hold it."""
    system, path = filesystem(folder.uri(HEAD))
    try:
        with system.open_input_stream(path, compression=None) if folder.remote else Path(path).open("rb") as file:
            content = file.read(100)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    match = re.match(rb"(\d{1,12}) ([0-9a-f]{32}) ", content)
    head = Head(int(match[1]), match[2].decode()) if match else None
    return head if head and head.encode() == content else None


def write_head(folder: Folder, head: Head) -> None:
    """Name the newest commit in the file `head`, atomically."""
    if folder.remote:
        folder.write(HEAD, content=head.encode())
        return
    staged = Path(folder.uri("ledger", f".{uuid.uuid4().hex}"))
    try:
        staged.write_bytes(head.encode())
        permit(folder, str(staged))
        staged.replace(folder.uri(HEAD))
    finally:
        staged.unlink(missing_ok=True)


def manifests_written(folder: Folder, generation: int) -> int:
    """The least number of manifests that a generation has had, going by Lance's other files."""
    # A transaction is named after the manifest that its writer had read.
    transactions = (name.partition("-")[0] for name in folder.names("ledger", generation, "_transactions"))
    numbers = [int(number) for number in transactions if number.isdecimal()]
    if not folder.remote:  # Lance keeps no hint on S3
        with suppress(OSError):
            hint = Path(folder.uri("ledger", generation, "_versions", "latest_version_hint.json")).read_bytes()
            numbers += map(int, re.findall(rb'^\{"version":(\d{1,4})\}$', hint))
    return max(numbers, default=0)
