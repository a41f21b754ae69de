"""The embedding feature store for computational pathology."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tilebank.errors import TilebankError

if TYPE_CHECKING:
    from tilebank.api import Store
    from tilebank.store.recovery.repair import Repair

__all__ = ["TilebankError", "open", "repair", "report"]


def open(location: str | os.PathLike[str], create: bool = False) -> "Store":
    """Open a folder or an `s3://` prefix. `study.bank@paper` opens a tag or a version number, read-only."""
    from tilebank.api import Store

    return Store(location, create)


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


def report(folder: str | os.PathLike[str], *, store: "Store | str | os.PathLike[str] | None" = None) -> Path:
    """Write `report.html` into the folder of a study or a run, and return its path."""
    from tilebank.evaluate.report.build import report

    return report(folder, store=store)
