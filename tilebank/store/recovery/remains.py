"""Reading what is left of one generation of a damaged ledger, row by row."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilebank.store.io.clients import lance_files, lance_options, require_reachable
from tilebank.store.io.files import LANCE_ERRORS
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.events import SCHEMA, SEAL, row_hash, sound_rows
from tilebank.store.ledger.heads import manifests_written
from tilebank.store.ledger.row_files import DATA, SPARE, UndecodableError, as_named, panics_as_errors
from tilebank.store.ledger.table import files_of, is_damage, unreadable
from tilebank.store.records import Commit

FIRST_MANIFEST = 2**64 - 1  # Lance names each after this less its number
MAX_READS = 400  # that fail, of the parts of one damaged file

Manifests = dict[int, dict[str, int]]  # newest first: the files that each names, with their rows; none if it is damaged


class DamagedRow(NamedTuple):
    """A ledger row that fails its hash."""

    values: dict[str, Any]  # as they read now: most are right, as a rule. None are known of a row that does not decode.
    earliest: int  # it belongs to this version or a later one, going by its neighbours

    @property
    def hashes(self) -> set[int]:
        """The hash that it carries and the one that it has. Unless both kinds of value are damaged, one is right."""
        return {self.values["row_hash"], row_hash(self.values)} - {None} if self.values else set()


class RowFile(NamedTuple):
    """The sound rows of one file, by version."""

    name: str
    versions: dict[int, pa.Table]
    commits: dict[int, str]  # their ids, where that row is sound
    seal: pa.Table
    damaged: list[DamagedRow]

    @property
    def last(self) -> int:
        return max(self.versions)

    @property
    def size(self) -> int:
        """The number of its rows, sound or not, without the seal."""
        return sum(map(len, self.versions.values())) + len(self.damaged)


def read_manifests(folder: Folder, generation: int) -> Manifests:
    """The files that each manifest of a generation names, newest first."""
    written = manifests_written(folder, generation)
    stems = (name.removesuffix(".manifest") for name in folder.names("ledger", generation, "_versions"))
    numbers = [FIRST_MANIFEST - int(stem) for stem in stems if stem.isdecimal()]
    manifests: Manifests = {number: {} for number in sorted({*numbers, written}, reverse=True) if number}
    uri = folder.uri("ledger", generation)
    session = lance.Session(0, 0)
    for number in numbers:
        try:
            with panics_as_errors():
                dataset = lance.dataset(uri, number, storage_options=lance_options(folder.root), session=session)
                manifests[number] = dict(files_of(dataset))
        except LANCE_ERRORS as error:  # it holds no rows, so none is given up
            require_reachable(folder.root, error)
    return manifests


def read_files(folder: Folder, generation: int, manifests: Manifests, backup: pa.Table) -> Iterator[RowFile]:
    """Each file that has a sound row. A damaged row that stands among the rows of `backup` is taken from there."""
    sizes = {name: rows for files in manifests.values() for name, rows in files.items()}
    for part in DATA, SPARE:
        for name in folder.names("ledger", generation, part):
            try:
                parts = _read_parts(folder, f"ledger/{generation}/{part}/{name}")
            except LANCE_ERRORS as error:
                require_reachable(folder.root, error)
                if name.endswith(".lance") and not is_damage(error):  # what cannot be read now is not lost
                    raise unreadable(folder, error) from None
                continue
            rows = pa.concat_tables(parts)
            damaged = list[DamagedRow]()
            if not as_named(rows, name):
                rows, damaged = _sort_out(pa.concat_tables([rows, _blank(sizes.get(name, 0) - len(rows))]), backup)
            seal, ids = (rows.filter(pc.equal(rows["kind"], kind)) for kind in (SEAL, Commit.KIND))
            if versions := _by_version(rows.filter(pc.not_equal(rows["kind"], SEAL))):
                commits = dict(zip(ids["version"].to_pylist(), ids["name"].to_pylist(), strict=True))
                yield RowFile(name, versions, commits, seal, damaged)


def _read_parts(folder: Folder, path: str) -> list[pa.Table]:
    """A file's rows, with blank ones in place of those that do not decode."""
    with panics_as_errors():
        reader = lance_files(folder.root).open_reader(path)
        schema = reader.metadata().schema
        total = reader.num_rows()
    if not schema.equals(SCHEMA, check_metadata=True):  # in a newer format, rows may mean something else
        raise ValueError(f"{path} has other columns")
    tries = MAX_READS

    def read(start: int, rows: int) -> list[pa.Table]:
        nonlocal tries
        try:
            with panics_as_errors():
                return [reader.read_range(start, rows, batch_size=1 << 20).to_table()]
        except LANCE_ERRORS as error:
            require_reachable(folder.root, error)
            if not is_damage(error):
                raise
            tries -= MAX_READS // 10 if isinstance(error, UndecodableError) else 1
        if rows == 1 or tries <= 0:
            return [_blank(rows)]
        return read(start, rows // 2) + read(start + rows // 2, rows - rows // 2)

    if not 0 < total < 1 << 28:
        raise ValueError(f"{path} states {total} rows")
    return read(0, total)


def _blank(rows: int) -> pa.Table:
    return pa.table([pa.nulls(max(rows, 0), field.type) for field in SCHEMA], SCHEMA)


def _sort_out(rows: pa.Table, backup: pa.Table) -> tuple[pa.Table, list[DamagedRow]]:
    """The sound rows in their order, and the others."""
    sound = sound_rows(rows)
    versions = rows["version"].fill_null(0).to_numpy()
    good = np.flatnonzero(sound)
    order = np.where(sound, np.arange(len(rows)), -1)
    damaged = []
    elsewhere = {} if sound.all() else {value: at for at, value in enumerate(backup["row_hash"].to_pylist())}
    for position in np.flatnonzero(~sound):
        values: dict[str, Any] = {}
        with suppress(ValueError):  # text that is no UTF-8
            one = rows.slice(position, 1)
            one.validate(full=True)
            values = one.to_pylist()[0] if one["kind"].null_count + one["row_hash"].null_count < 2 else {}
        after = int(good.searchsorted(position))
        neighbours = [*versions[good[max(after - 1, 0) : after + 1]], versions[position]] if values else [0]
        row = DamagedRow(values, max(int(min(neighbours)), 0))
        if found := row.hashes & elsewhere.keys():
            order[position] = len(good) + elsewhere[found.pop()]
        else:
            damaged.append(row)
    order[good] = np.arange(len(good))
    return pa.concat_tables([rows.filter(sound), backup]).take(order[order >= 0]), damaged


def _by_version(rows: pa.Table) -> dict[int, pa.Table]:
    rows, found, start = rows.sort_by("version"), {}, 0  # a stable sort
    for item in pc.value_counts(rows["version"]).to_pylist():
        found[item["values"]] = rows.slice(start, item["counts"])
        start += item["counts"]
    return found
