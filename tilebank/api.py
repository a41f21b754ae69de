"""`Store`, the handle that `tilebank.open` returns. It only delegates, and imports each part when it is first used."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal

from tilebank.store.bank import Bank
from tilebank.store.records import Slide
from tilebank.store.write.batch import Batch
from tilebank.store.write.entries import Embedding
from tilebank.store.write.own_arrays import add_arrays

if TYPE_CHECKING:
    import polars as pl

    from tilebank.query.cohort import Cohort


class _Delegate:
    """A method that is a library function with the open store as its first argument, so `help()` shows its options."""

    def __init__(self, target: str, checked: bool = True) -> None:
        self.module, _, self.function = target.rpartition(".")
        self.checked = checked

    def __get__(self, store: Store | None, owner: type) -> Callable[..., Any]:
        function = getattr(import_module(f"tilebank.{self.module}"), self.function)
        if store is None:
            return function

        @wraps(function)
        def method(bank: Bank, *arguments: Any, **options: Any) -> Any:
            if self.checked:
                bank.current()
            return function(bank, *arguments, **options)

        return MethodType(method, store.bank)


class Store:
    """Holds no lock. `version` advances on this handle's own writes and on `refresh()`."""

    def __init__(self, location: str | os.PathLike[str], create: bool | Literal["later"] = False) -> None:
        self.bank = Bank(location, create)
        self._batch: Batch | None = None

    @property
    def version(self) -> int:
        return self.bank.snapshot.version

    def refresh(self) -> Store:
        """See what others have committed."""
        self.bank.refresh()
        return self

    def add(
        self,
        *,
        cohort: str,
        patient_id: str,
        slide_id: str,
        model: str,
        vectors: Any,
        xy: Any = None,
        tile_um: float | None = None,
        recipe: Mapping[str, Any] | None = None,
        tiling: str | None = None,
        tile_labels: Mapping[str, Any] | None = None,
        replace: bool = False,
    ) -> None:
        """Store one slide's (tiles, dim) vectors. `xy` is each tile's top-left corner in µm.

        Adding the same again changes nothing; other vectors for that slide and model need `replace`.
        """
        slide, embedding = Slide(cohort, slide_id, patient_id), Embedding(model, vectors, recipe or {})
        with nullcontext(self._batch) if self._batch else Batch(self.bank) as batch:
            add_arrays(
                batch, slide, embedding, xy=xy, tile_um=tile_um, tiling=tiling, tile_labels=tile_labels, replace=replace
            )

    @contextmanager
    def batch(self) -> Iterator[Store]:
        """Make the `add` calls inside one version. If the block raises, none of them is stored."""
        outer = self._batch
        with nullcontext(outer) if outer else Batch(self.bank) as self._batch:
            try:
                yield self
            finally:
                self._batch = outer

    def cohort(self, names: str | Iterable[str] | None = None) -> Cohort:
        """One cohort, several pooled (`"luad+lusc"`), or everyone, pinned to this version."""
        from tilebank.query.cohort import select

        return dataclasses.replace(select(self.bank.current(), names), bank=self.bank)

    def sql(self, query: str, params: Any = None, **options: Any) -> pl.DataFrame:
        """A read-only query over `patients`, `slides`, `features`, `tiles` and `models`."""
        from tilebank.query.sql.run import sql

        return sql(self.bank.current(), query, params, **options)

    ingest = _Delegate("ingest.service.ingest.ingest")
    ingest_patches = _Delegate("ingest.patches.ingest.ingest_patches")
    ingest_spots = _Delegate("ingest.spots.ingest.ingest_spots")
    import_features = _Delegate("ingest.importers.importing.import_features")
    add_labels = labels = _Delegate("ingest.labels.add.add_labels")
    derive_label = derive = _Delegate("query.derived.derive_label")

    preview = _Delegate("ingest.preview.preview")
    export = _Delegate("query.export.export")
    similar = _Delegate("search.similar.similar")
    train = _Delegate("evaluate.train.train")
    predict = _Delegate("evaluate.predict.predict")
    heatmap = _Delegate("evaluate.heatmaps.heatmap.heatmap")
    probe = _Delegate("evaluate.probes.probing.probe")
    benchmark = _Delegate("evaluate.study.running.benchmark")

    status = _Delegate("store.maintain.status.status")
    publish = _Delegate("store.published.table.publish")
    table = _Delegate("store.published.table.lancedb_table")
    log = _Delegate("store.maintain.history.log")
    tag = _Delegate("store.maintain.history.tag")
    diff = _Delegate("store.maintain.history.diff")
    restore = _Delegate("store.maintain.history.restore")
    remove = _Delegate("store.maintain.editing.remove")
    reassign = _Delegate("store.maintain.editing.reassign")
    verify = _Delegate("store.recovery.verify.verify")
    repair = _Delegate("store.recovery.repair.repair_open", checked=False)
    backup = _Delegate("store.recovery.backup.backup")
    gc = _Delegate("store.maintain.gc.gc")
    forget = _Delegate("evaluate.runs.withdrawal.forget")
    share = _Delegate("exchange.share.share")
    pull = _Delegate("exchange.pull.pull")

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        return Store, (self.bank.location,)

    def __repr__(self) -> str:
        return self.status().headline
