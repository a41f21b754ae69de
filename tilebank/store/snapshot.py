"""One version of a store, read-only."""

import hashlib
import json
import secrets
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tilebank.errors import QueryError, listing
from tilebank.names import model_name, person
from tilebank.store.io import files, flat_arrays
from tilebank.store.io.flat_arrays import ArrayRef
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.events import COLUMNS, SCHEMA, decode
from tilebank.store.ledger.rows import SHARE, Events
from tilebank.store.records import (
    UNVERSIONED_KINDS,
    Attachment,
    CohortOrigin,
    Column,
    Damaged,
    Forgotten,
    Grid,
    Inherited,
    Lifted,
    Lost,
    Model,
    R,
    Record,
    Setting,
    Slide,
    SourceKeys,
    TileColumns,
    Vectors,
    field_types,
)

if TYPE_CHECKING:
    import polars as pl

_EMPTY = SCHEMA.empty_table()


def keyed_hash(secret: str, name: str, value: Any, origin: str | None = None) -> str:
    """A hash of a named value, which only those can make or test who have the secret."""
    message = json.dumps([name, value, origin]).encode()
    return hashlib.blake2b(message, key=secret.encode(), digest_size=16).hexdigest()


def marks(keys: Iterable[str], origin: str, **ids: str | None) -> set[str]:
    """Every hash that `forget` could have left, under these secrets, of a `patient_id`, `slide_id` or `fingerprint`."""
    parts: list[tuple[str, str, str | None]] = []
    for name, value in ids.items():
        if value and name == "fingerprint":  # a slide's content is the same in any cohort
            parts.append((name, value, None))
        elif value:
            parts.append((name, value, origin))
            if who := person(value):
                parts.append(("person", who, None))
    return {keyed_hash(secret, *part) for secret in keys for part in parts}


class Snapshot:
    """One version of a store, read from its ledger's rows.

    `find` and `get` give records, and suit a few lookups; `table` gives all of one kind as a polars frame.
    """

    def __init__(self, folder: Folder, events: Events, version: int, label_rules: tuple[Column, ...] = ()) -> None:
        self.folder = folder
        self.events = events
        self.version = version
        self.label_rules = label_rules  # derived labels that only this object has, such as a study's
        self.scratch: list[str] = []  # files that a change to this version wrote, which go if it does not land
        self._tables: dict[type[Record], pl.DataFrame] = {}

    def at(self, version: int) -> "Snapshot":
        """Another version of the same ledger."""
        return Snapshot(self.folder, self.events, version, self.label_rules)

    def with_label_rules(self, rules: Iterable[Column]) -> "Snapshot":
        """This version with further derived labels, which are not stored. It shares the tables built so far."""
        ruled = copy(self)
        ruled.label_rules = tuple(rules)
        return ruled

    def labels(self) -> list[Column]:
        """Every cohort's labels, stored or given by a rule."""
        return list({column.key: column for column in (*self.find(Column), *self.label_rules)}.values())

    def history(self, kind: type[Record]) -> pa.Table:
        """Every event of a kind up to this version, oldest first."""
        rows = self.events.get(kind.KIND, _EMPTY)
        if kind in UNVERSIONED_KINDS or not len(rows) or rows["version"][-1].as_py() <= self.version:
            return rows
        return rows.filter(pc.less_equal(rows["version"], self.version))

    def find(self, kind: type[R], **keys: str | Collection[str]) -> list[R]:
        """The records whose key fields have these values, or one of them: `find(Slide, cohort="a", slide_id=ids)`."""
        assert keys.keys() <= set(kind.KEY), "other fields change between versions, so filter the result"
        rows = self.history(kind)
        for name in sorted(keys, key=lambda name: name != "slide_id"):  # the most selective first
            if not len(rows):
                return []
            wanted = pa.array([keys[name]] if isinstance(keys[name], str) else list(keys[name]), pa.string())
            rows = rows.filter(pc.equal(rows[name], wanted[0]) if len(wanted) == 1 else pc.is_in(rows[name], wanted))
        latest = {record.key: (record, deleted) for record, deleted in decode(kind, rows)} if len(rows) else {}
        return [record for record, deleted in latest.values() if not deleted]

    def get(self, kind: type[R], *key: str) -> R | None:
        """The record with this key, if there is one."""
        return next(iter(self.find(kind, **dict(zip(kind.KEY, key, strict=True)))), None)

    def table(self, kind: type[Record]) -> "pl.DataFrame":
        """A row per record: its plain fields, the `version` that wrote it, and `data`, the JSON of the other fields."""
        import polars as pl

        if kind not in self._tables:
            fields = field_types(kind)
            rows = self.history(kind).select([*(n for n in fields if n in COLUMNS), "version", "data", "deleted"])
            frame = pl.DataFrame(rows).unique(kind.KEY, keep="last", maintain_order=True)
            dtypes = {str: pl.String, int: pl.Int64, float: pl.Float64, bool: pl.Boolean}
            plain = {
                name: dtype
                for name, declared in fields.items()
                for python_type, dtype in dtypes.items()
                if declared in (python_type, python_type | None) and name not in COLUMNS
            }
            if plain:
                frame = frame.with_columns(pl.col("data").str.json_decode(pl.Struct(plain)).struct.unnest())
            self._tables[kind] = frame.filter(~pl.col("deleted")).drop("deleted")
        return self._tables[kind]

    @cached_property
    def settings(self) -> dict[str, str]:
        return {setting.name: setting.value for setting in self.find(Setting)}

    @property
    def uuid(self) -> str:
        return self.settings.get("uuid", "")  # a store that is not started has none

    @cached_property
    def models(self) -> dict[str, Model]:
        return {model.model: model for model in self.find(Model)}

    def model(self, name: str) -> Model:
        """A model, by either spelling of its name."""
        if model_name(name) not in self.models:
            raise QueryError(f"The store has no model {name!r}. It has: {listing(sorted(self.models), 30)}.")
        return self.models[model_name(name)]

    @cached_property
    def origins(self) -> dict[str, str]:
        """Where each cohort was made."""
        return {record.cohort: record.origin for record in self.find(CohortOrigin)}

    def require_cohorts(self, *names: str) -> None:
        if unknown := sorted(set(names) - self.origins.keys()):
            raise QueryError(f"The store has no cohort {unknown[0]!r}. It has: {listing(sorted(self.origins), 30)}.")

    @cached_property
    def damaged(self) -> frozenset[str]:
        """The files in which `verify` found damage."""
        return frozenset(record.file for record in self.find(Damaged))

    @property
    def secret(self) -> str:
        return self.settings.get("secret", "")

    @property
    def is_share(self) -> bool:
        return SHARE in self.settings

    @cached_property
    def forgotten(self) -> frozenset[str]:
        """The hashes that `forget` left, here or in a store that was pulled whole."""
        return frozenset(record.name for record in self.erasures)

    @cached_property
    def erasures(self) -> list[Forgotten | Inherited]:
        return [*self.find(Forgotten), *self.find(Inherited)]

    @cached_property
    def lifted(self) -> dict[str, int]:
        """How often each hash was lifted."""
        return {record.name: record.times for record in self.find(Lifted)}

    @cached_property
    def source_keys(self) -> dict[str, list[str]]:
        return {record.name: record.secrets for record in self.find(SourceKeys)}

    def secrets_of(self, origin: str) -> list[str]:
        """The secrets under which a cohort's patients may have been forgotten, this store's first."""
        return [self.secret, *self.source_keys.get(origin, ())]

    def digests(self, cohort: str, **ids: str | None) -> list[str]:
        """The keyed hashes that `forget` leaves of a `patient_id`, `slide_id` or `fingerprint`."""
        origin = self.origins.get(cohort, "")
        return [
            keyed_hash(self.secret, name, value, None if name == "fingerprint" else origin)
            for name, value in ids.items()
            if value is not None
        ]

    def is_forgotten(self, cohort: str, **ids: str | None) -> bool:
        """Whether any of `patient_id`, `slide_id` and `fingerprint` belongs to a forgotten patient."""
        return self.is_forgotten_in(self.origins.get(cohort, ""), **ids)

    def is_forgotten_in(self, origin: str, **ids: str | None) -> bool:
        """Whether any of these ids is forgotten in the cohort of this origin, whatever it is called here."""
        return bool(self.forgotten) and not self.forgotten.isdisjoint(marks(self.secrets_of(origin), origin, **ids))

    def has_forgotten(self, slide: Slide, origin: str) -> bool:
        """Whether a slide from another store belongs to a forgotten patient, under any pseudonym."""
        ids = {name: getattr(slide, name) for name in ("patient_id", "slide_id", "fingerprint")}
        return bool(self.forgotten) and (bool(slide.withdrawn(self.forgotten)) or self.is_forgotten_in(origin, **ids))

    def is_lost(self, version: int) -> bool:
        """Whether `repair` could not save a version."""
        return any(lost.first <= version <= lost.last for lost in self.find(Lost))

    def is_copy_of(self, other: "Snapshot") -> bool:
        """Whether both go back to one folder. The UUID would not tell, since every share names its source's."""
        return bool(self.secret) and self.secret == other.secret

    def new_origin(self) -> str:
        """An origin for a cohort or model that is made in this store.

        Random, since copies of a store share its UUID, and may each make a cohort of one name.
        """
        return f"{self.uuid}/{secrets.token_hex(8)}"

    def is_home(self, origin: str | None) -> bool:
        """Whether a cohort or model of this origin was made in this store, or in a copy of it."""
        return bool(origin and origin.startswith(f"{self.uuid}/"))

    def locate(self, record: Mapping[str, Any], model: str | None = None) -> ArrayRef:
        """Where a model's vectors lie, or without a model a grid's (x, y), from the `LOCATION` fields of its record."""
        uri = self.folder.file(record["file"])
        slide = f"{record['cohort']}/{record['slide_id']}"
        if record["file"] in self.damaged:
            raise flat_arrays.damaged(uri, slide)
        dim, dtype = (self.models[model].dim, self.models[model].dtype) if model else (2, "float64")
        return ArrayRef(uri, record["size"], record["offset"], record["rows"], dim, dtype, record["checksum"], slide)

    def read(self, record: Grid | Vectors) -> NDArray[Any]:
        """A grid's coordinates in µm (NaN where it is unplaced), or a model's vectors. The file's hash is checked."""
        return self.array_in(files.read_checked(self.folder, record), record)

    def array_in(self, content: pa.Buffer, record: Grid | Vectors) -> NDArray[Any]:
        """A record's array within the bytes of its file, without a copy."""
        model = record.model if isinstance(record, Vectors) else None
        page = self.locate(vars(record), model)
        if not 0 <= page.offset < page.offset + page.nbytes <= len(content):
            raise flat_arrays.damaged(page.uri, page.slide)
        return np.frombuffer(content, page.dtype, page.rows * page.dim, page.offset).reshape(page.rows, page.dim)

    def read_side(self, group: TileColumns) -> pa.Table:
        """Read a group of tile columns, after checking its file's hash."""
        files.read_checked(self.folder, group)
        return files.reader(self.folder.file(group.file)).read_all().to_table()

    def read_attachment(self, attachment: Attachment) -> bytes:
        return bytes(files.read_checked(self.folder, attachment))
