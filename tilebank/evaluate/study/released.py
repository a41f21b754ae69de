"""Finding the probes that release 0.2.0 finished in a study, which it named by a hash of its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from tilebank.errors import TilebankError
from tilebank.evaluate.experiment.experiment import features, short_hash
from tilebank.evaluate.options import ProbeOptions
from tilebank.evaluate.probes.logistic import STRENGTHS
from tilebank.evaluate.probes.protocols import PROTOCOLS
from tilebank.evaluate.runs.folders import read_record
from tilebank.evaluate.study.cells import Cell
from tilebank.evaluate.study.task import SHARED_OPTIONS, Task
from tilebank.names import identifier, split_names
from tilebank.query.cohort import Cohort, select
from tilebank.query.engine.sql_text import words
from tilebank.query.labels.catalog import SLIDE
from tilebank.store import tilings
from tilebank.store.records import TileColumns, Vectors
from tilebank.store.snapshot import Snapshot

# It computed the strengths, and on a processor with AVX-512 one differed in its last digit.
STRENGTHS_WITH_AVX_512 = (*STRENGTHS[:13], 1389.495494373136, *STRENGTHS[14:])


def as_released(cell: Cell, task: Task, snapshot: Snapshot, out: Path) -> Cell | None:
    """The cell in the folder where that release finished it, if there is one and its result still holds."""
    place = (out / cell.folder).parent
    if cell.finished(out) or "covariate" in cell.options or not any(place.glob(f"{cell.method}-*/finished-*")):
        return None
    settings = PROTOCOLS[cell.method].settings(ProbeOptions(**cell.options, out=""))
    spellings = [settings, settings | {"strengths": STRENGTHS_WITH_AVX_512}]
    # Its probes took nothing from the table `train`.
    of_train = set(SHARED_OPTIONS) - {"splits" if name == "split" else name for name in task.probe}
    options = {name: value for name, value in cell.options.items() if name not in {*of_train, "metric"}}
    try:
        cohort = select(snapshot, [task.cohort, *cell.options["test"]])
        data = _probed_data(task, cohort, cell.stored)
        for name in (short_hash(options, each, data) for each in spellings):
            folder = place / f"{cell.method}-{name}"
            found = replace(cell, folder=folder.relative_to(out).as_posix(), marker=f"finished-{name}")
            if found.finished(out) and not _tile_labels_changed(cohort, read_record(folder)["store"]["version"]):
                return None if found.damage(out) else found
    except TilebankError:  # that release could not have run it, or its record is damaged
        pass
    return None


def _tile_labels_changed(cohort: Cohort, since: int) -> bool:
    """Its hash missed most labels of tiles."""
    later = cohort.snapshot.table(TileColumns).filter(pl.col("version") > since)
    return not later.join(cohort.ids, on=SLIDE, how="semi").is_empty()


def _probed_data(task: Task, cohort: Cohort, model: str) -> list[Any]:
    """What that release took a probe's result to rest on."""
    snapshot, splits = cohort.snapshot, task.probe.get("splits", "split")
    if task.where and not words(task.where) & {*cohort.catalog.names("tile"), "x", "y"}:
        cohort = cohort.where(task.where)
    coarse = {*cohort.catalog.names("patient"), *cohort.catalog.names("slide")}
    named = {*map(identifier, split_names([task.label, splits])), *words(task.where)}
    cohort = cohort.described_by(name for name in split_names(task.label) if identifier(name) in {*coarse, "cohort"})
    labels = cohort.labels(*sorted(named & coarse), text=True)
    if identifier(task.label) in coarse:
        cohort = cohort.keep(labels := labels.drop_nulls(identifier(task.label)))
    bags = cohort.bags(model, per="slide", tiling=task.tiling or None)
    models = [*bags.models, *(name for name, each in snapshot.models.items() if "genes" in each.recipe)]
    data: list[Any] = [features(snapshot, bags.models, bags.tiling), labels.write_csv()]
    own, first = tilings.names_in(bags.tiling), tilings.first_twins(snapshot)
    twins = [name for name in first if first[name] == first[own[0]]]
    for kind, wanted, column in (
        (Vectors, pl.col("model").is_in(models) & pl.col("tiling").is_in(own), "content"),
        (TileColumns, (pl.col("name") == "labels") & pl.col("tiling").is_in(twins), "checksum"),
    ):
        files = snapshot.table(kind).filter(wanted).join(cohort.ids, on=SLIDE, how="semi")
        data.append(files[*SLIDE, column].sort(pl.all()).write_csv())
    tables = [path for path in task.files.values() if Path(path).is_file()]  # it read no folders
    data += [xxhash.xxh3_64_hexdigest(Path(path).read_bytes()) for path in tables]
    return data
