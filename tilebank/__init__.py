"""The embedding feature store for computational pathology."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tilebank.errors import TilebankError

if TYPE_CHECKING:
    import polars as pl

    from tilebank.api import Store
    from tilebank.evaluate.options import AnyRun
    from tilebank.ingest.options import AnyEncoder, Table
    from tilebank.names import FilePath, Names, Paths
    from tilebank.store.recovery.repair import Repair

__all__ = ["TilebankError", "open", "predict", "repair", "report"]


def open(location: str | os.PathLike[str], create: bool = False) -> "Store":
    """Open a folder or an `s3://` prefix. `study.bank@paper` opens a tag or a version number, read-only."""
    from tilebank.api import Store

    return Store(location, create)


def predict(
    run: "AnyRun",
    slides: "Paths",
    *,
    out: "FilePath | None" = None,
    where: str | None = None,
    model: "Names | None" = None,
    device: str | None = None,
    encoders: "AnyEncoder | Iterable[AnyEncoder]" = (),
    aggregator: str | type | None = None,
    slide_table: "Table | None" = None,
    mpp: float | None = None,
) -> "pl.DataFrame":
    """Score slide files, or folders of them, with no store. The run knows its encoders and tiling.

    `encoders` and `aggregator` name those of your own. If a slide gets no score, the error's `predictions` has the
    others' scores.
    """
    from tilebank.evaluate.options import PredictFilesOptions
    from tilebank.evaluate.slide_files.predict import predict_files

    return predict_files(
        PredictFilesOptions(
            run,
            slides,
            out=out,
            where=where,
            model=model,
            device=device,
            encoders=encoders,
            aggregator=aggregator,
            slide_table=slide_table,
            mpp=mpp,
        )
    )


def repair(
    location: str | os.PathLike[str],
    *,
    backup: str | os.PathLike[str] | None = None,
    confirm: Callable[["Repair"], bool] = lambda plan: True,
) -> "Repair":
    """`Store.repair`, for a store that is too damaged to open."""
    from tilebank.store.io.folder import Folder
    from tilebank.store.recovery.repair import repair

    return repair(Folder.at(location), backup, confirm)


def report(
    folder: str | os.PathLike[str],
    *,
    store: "Store | str | os.PathLike[str] | None" = None,
    aggregator: str | type | None = None,
) -> Path:
    """Write `report.html` into the folder of a study or a run, and return its path."""
    from tilebank.evaluate.report.build import report

    return report(folder, store=store, aggregator=aggregator)
