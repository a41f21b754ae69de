"""`Store`, the handle that `tilebank.open` returns. Each method is a library function, imported when first used."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import IO, TYPE_CHECKING, Any, Literal, overload

from tilebank.methods import DottedName, Method
from tilebank.names import FilePath, Frame, Selected, cohort_name
from tilebank.options import plain_errors
from tilebank.store.bank import Bank
from tilebank.store.records import Slide
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding
from tilebank.store.write.own_arrays import add_arrays

# Editors and type checkers follow the real functions. At run time only their names are noted, so start-up is quick.
if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa
    from numpy.typing import ArrayLike

    import tilebank.evaluate.heatmaps.heatmap
    import tilebank.evaluate.predict
    import tilebank.evaluate.probes.probe
    import tilebank.evaluate.probes.teaching
    import tilebank.evaluate.runs.withdrawal
    import tilebank.evaluate.study.running
    import tilebank.evaluate.train
    import tilebank.exchange.pull
    import tilebank.exchange.share
    import tilebank.explore.explore
    import tilebank.ingest.annotations.annotate
    import tilebank.ingest.annotations.tile_labels
    import tilebank.ingest.importers.importing
    import tilebank.ingest.labels.load
    import tilebank.ingest.patches.ingest
    import tilebank.ingest.preview
    import tilebank.ingest.service.ingest
    import tilebank.ingest.spots.ingest
    import tilebank.query.derived
    import tilebank.query.export
    import tilebank.search.cluster
    import tilebank.search.projection
    import tilebank.search.similar
    import tilebank.store.maintain.editing
    import tilebank.store.maintain.gc
    import tilebank.store.maintain.history
    import tilebank.store.maintain.status
    import tilebank.store.published.table
    import tilebank.store.recovery.backup
    import tilebank.store.recovery.repair
    import tilebank.store.recovery.verify
    from tilebank.query.cohort import Cohort, Cohorts
else:
    tilebank = DottedName("tilebank")


class Store:
    """An open store. It holds no lock, and `version` advances on this handle's own writes and on `refresh()`."""

    def __init__(self, location: str | os.PathLike[str], create: bool | Literal["later"] = False) -> None:
        self.bank = Bank(location, create)
        self._batch: WriteBatch | None = None

    @property
    def version(self) -> int:
        return self.bank.snapshot.version

    def refresh(self) -> Store:
        """See what others have committed."""
        self.bank.refresh()
        return self

    @plain_errors
    def add(
        self,
        *,
        cohort: str | Selected,
        patient_id: str,
        slide_id: str,
        model: str,
        vectors: ArrayLike,
        xy: ArrayLike | None = None,
        tile_um: float | None = None,
        recipe: Mapping[str, Any] | None = None,
        tiling: str | None = None,
        tile_labels: Mapping[str, Any] | Frame | None = None,
        replace: bool = False,
    ) -> None:
        """Store one slide's (tiles, dim) vectors. `xy` is each tile's top-left corner in µm.

        Adding the same again changes nothing; other vectors for that slide and model need `replace`.
        """
        slide = Slide(cohort_name(cohort), slide_id, patient_id)
        embedding = Embedding(model, vectors, recipe or {})
        with nullcontext(self._batch) if self._batch else WriteBatch(self.bank) as batch:
            add_arrays(
                batch, slide, embedding, xy=xy, tile_um=tile_um, tiling=tiling, tile_labels=tile_labels, replace=replace
            )

    @contextmanager
    def batch(self) -> Iterator[Store]:
        """Make the `add` calls inside one version. If the block raises, none of them is stored."""
        outer = self._batch
        with nullcontext(outer) if outer else WriteBatch(self.bank) as self._batch:
            try:
                yield self
            finally:
                self._batch = outer

    @plain_errors
    def cohort(self, names: Cohorts | None = None) -> Cohort:
        """Select a cohort, several pooled (`"luad+lusc"`), the ids in a frame, or everyone, at this version."""
        from tilebank.query.cohort import select

        return dataclasses.replace(select(self.bank.current(), names), bank=self.bank)

    @overload
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: Literal["polars"] | None = None,
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> pl.DataFrame: ...
    @overload
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: Literal["arrow"],
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> pa.Table: ...
    @overload
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: Literal["batches"],
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> Iterator[pa.RecordBatch]: ...
    @overload
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: str | None = None,
        output: FilePath | IO[bytes],
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> int: ...
    @overload
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: str,
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> Any: ...
    @plain_errors
    def sql(
        self,
        query: str,
        params: Any = None,
        *,
        format: str | None = None,
        output: FilePath | IO[bytes] | None = None,
        memory_gb: float | None = None,
        cohorts: Collection[str] | None = None,
    ) -> Any:
        """Run a read-only query over `patients`, `slides`, `features`, `tiles` and `models`.

        The result is a polars frame, an Arrow table for `format="arrow"`, or an iterator for "batches". With `output`
        it is streamed there as csv, json, parquet or table, and the number of rows is returned. `params` is a dict for
        `$name` or a list for `$1`. `cohorts` hides the others.
        """
        from tilebank.query.sql.run import sql

        snapshot = self.bank.current()
        return sql(snapshot, query, params, format=format, output=output, memory_gb=memory_gb, cohorts=cohorts)

    ingest = Method(tilebank.ingest.service.ingest.ingest)
    ingest_patches = Method(tilebank.ingest.patches.ingest.ingest_patches)
    ingest_spots = Method(tilebank.ingest.spots.ingest.ingest_spots)
    import_features = Method(tilebank.ingest.importers.importing.import_features)
    add_labels = labels = Method(tilebank.ingest.labels.load.add_labels)
    annotate = Method(tilebank.ingest.annotations.annotate.annotate)
    add_tile_labels = Method(tilebank.ingest.annotations.tile_labels.add_tile_labels)
    derive_label = derive = Method(tilebank.query.derived.derive_label)

    preview = Method(tilebank.ingest.preview.preview)
    export = Method(tilebank.query.export.export)
    similar = Method(tilebank.search.similar.similar)
    cluster = Method(tilebank.search.cluster.cluster)
    project = Method(tilebank.search.projection.project)
    teach = Method(tilebank.evaluate.probes.teaching.teach)
    explore = Method(tilebank.explore.explore.explore)
    train = Method(tilebank.evaluate.train.train)
    predict = Method(tilebank.evaluate.predict.predict)
    heatmap = Method(tilebank.evaluate.heatmaps.heatmap.heatmap)
    probe = Method(tilebank.evaluate.probes.probe.probe)
    benchmark = Method(tilebank.evaluate.study.running.benchmark)

    status = Method(tilebank.store.maintain.status.status)
    publish = Method(tilebank.store.published.table.publish)
    table = Method(tilebank.store.published.table.lancedb_table)
    log = Method(tilebank.store.maintain.history.log)
    tag = Method(tilebank.store.maintain.history.tag)
    diff = Method(tilebank.store.maintain.history.diff)
    restore = Method(tilebank.store.maintain.history.restore)
    remove = Method(tilebank.store.maintain.editing.remove)
    reassign = Method(tilebank.store.maintain.editing.reassign)
    verify = Method(tilebank.store.recovery.verify.verify)
    repair = Method(tilebank.store.recovery.repair.repair_open, on_damaged=True)
    backup = Method(tilebank.store.recovery.backup.backup)
    gc = Method(tilebank.store.maintain.gc.gc)
    forget = Method(tilebank.evaluate.runs.withdrawal.forget)
    share = Method(tilebank.exchange.share.share)
    pull = Method(tilebank.exchange.pull.pull)

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        return Store, (self.bank.location,)

    def __repr__(self) -> str:
        return self.status().headline
