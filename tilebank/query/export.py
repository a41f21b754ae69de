"""Any selection, written as the folder of features and tables that another tool reads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl

from tilebank.errors import InputError, QueryError, count, listing
from tilebank.names import as_list, file_name
from tilebank.options import takes
from tilebank.output.files import LOCK, PARTIAL, remove_unlocked, scratch_in
from tilebank.output.progress import log, progress
from tilebank.output.spreadsheets import escape_formulas
from tilebank.query.bags import pairing
from tilebank.query.cohort import Cohort, select, version_to_read
from tilebank.query.export_formats import FORMATS, ExportedSlide
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.labels.tile_filter import NO_TILE
from tilebank.query.options import ExportOptions
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.records import Slide, TilingRule


@takes(ExportOptions)
def export(bank: Bank, options: ExportOptions) -> pl.DataFrame:
    """Write a file per slide, with a slide table and a clinical table, into a new folder. Returns the files.

    `patients` draws a subsample. Only the `labels` named are written, and
    a patient's label leaves out normal tissue. `mpp` and `tile_um` serve slides that were stored without.
    """
    folder = Path(options.folder)
    format = options.format
    labels = as_list(options.labels or ())
    if folder.exists():
        remove_unlocked(folder)
        _require_empty(folder)
    chosen = select(version_to_read(bank, options.cohort), options.cohort, options.where).described_by(labels)
    if options.patients is not None:
        chosen = chosen.subsample(options.patients, options.stratify, options.seed)
    snapshot = chosen.snapshot
    choice = pairing.choose(snapshot, chosen.ids, options.model, options.tiling)
    pieces, read_labels = pairing.pair(
        chosen.catalog, choice, None, None, options.shared_tiles, any_scale=True, tiles=chosen.tile_filter
    )
    slides = _with_names(
        pl.DataFrame([slide_tiles[:3] for slide_tiles in pieces], dict.fromkeys(IDS, str), orient="row")
        .join(choice.files.unique(SLIDE).select(*SLIDE, "layout", "tile_um"), on=SLIDE, maintain_order="left")
        .join(snapshot.table(Slide).select(*SLIDE, "mpp", "width", "height"), on=SLIDE, maintain_order="left")
        .with_columns(
            pl.col("mpp").fill_null(pl.lit(options.mpp)), pl.col("tile_um").fill_null(pl.lit(options.tile_um))
        )
    )
    _require_geometry(slides, format)
    levels = _labels_named(chosen, labels, format)
    tiling = TilingRule(choice.tiling, tilings.rule_of(snapshot, choice.tiling))
    if chosen.tile_filter:
        tiling = chosen.tile_filter.tiling_of(tiling)
        if emptied := choice.files.n_unique(SLIDE) - len(pieces):
            log.info(f"Left out {count(emptied, 'slide')} in which {NO_TILE} under the tiling {choice.tiling}.")
    dim = sum(snapshot.models[name].dim for name in choice.models)
    dtype = np.result_type(*(snapshot.models[name].dtype for name in choice.models))

    with _whole_or_nothing(folder) as staging:
        files = []
        for slide_tiles, slide in zip(progress(pieces, unit="slide"), slides.iter_rows(named=True), strict=True):
            vectors = np.empty((slide_tiles.tiles, dim), dtype)
            slide_tiles.read_into(vectors, None)
            tiles = read_labels(slide_tiles, levels["tile"])
            own = {"tiling": tiling.tiling, "rule": tiling.rule, "tile_um": slide["tile_um"]}
            own |= {"mpp": slide["mpp"], "name": slide["name"] if slide["name"] != slide["file_name"] else None}
            tiles = tiles.select(*(pl.lit(slide[name]).alias(name) for name in IDS), pl.all())
            size = (slide["width"], slide["height"])
            item = ExportedSlide(
                slide["file_name"], "_".join(choice.models), vectors, tiles, slide["layout"], own, size
            )
            files.append(FORMATS[format].write(staging, item))
        _write_tables(staging, format, chosen, slides, levels)
    log.info(f"Exported {count(len(files), 'slide')} of {count(slides.n_unique(PATIENT), 'patient')} to {folder}.")
    written = [name for names in levels.values() for name in names]
    log.info(f"Labels: {listing(written, 1000)}." if written else "It holds no label. Name each with --label COLUMN.")
    return slides.select(*IDS, tiles=pl.Series([slide_tiles.tiles for slide_tiles in pieces]), file=pl.Series(files))


def _labels_named(chosen: Cohort, labels: list[str], format: str) -> dict[str, list[str]]:
    """The labels to write, by level: patient, slide and tile."""
    wanted = {chosen.catalog.label(name) for name in labels}
    levels = {
        level: [name for name in chosen.catalog.names(level) if name in wanted]
        for level in ("patient", "slide", "tile")
    }
    if format != "parquet" and levels["tile"]:
        log.warning(f"Only parquet has a place for tile labels, so these are left out: {listing(levels['tile'])}.")
        levels["tile"] = []
    return levels


def _require_empty(folder: Path, but: str = "") -> None:
    if old := sorted(child.name for child in folder.iterdir() if child.name != but):
        if all(map(PARTIAL.fullmatch, old)):
            raise InputError(f"Another command is writing to {folder} ({listing(old, 3)}). Give a new folder.")
        raise InputError(f"{folder} is not empty ({listing(old, 3)}): old files would mix in. Give a new folder.")


@contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[Path]:
    """Yield a staging folder, whose files move into `folder` when the block ends.

    Another tool takes whatever files it finds, so none appears until all are whole.
    """
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with scratch_in(folder) as staging:
            _require_empty(folder, but=staging.name)  # a rival may have begun meanwhile
            yield staging
            written = [name for name in os.listdir(staging) if name != LOCK]
            try:
                for name in written:
                    (staging / name).rename(folder / name)
            except BaseException:  # half an export would pass for a whole one, and bar the next
                for name in written:
                    with suppress(OSError):
                        (folder / name).rename(staging / name)
                raise
    finally:
        if new:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


def _with_names(slides: pl.DataFrame) -> pl.DataFrame:
    """Add the `patient`, `name` and `file_name` under which each slide is written.

    Other tools know no cohorts, so where two share an id, every id of that kind gets its cohort in front.
    """

    def distinct(column: str) -> pl.Expr:
        if slides.n_unique(column) == slides.n_unique(["cohort", column]):
            return pl.col(column)
        log.warning(f"Some cohorts share a {column}, so each is written as COHORT+ID.")
        return pl.format("{}+{}", "cohort", column)

    slides = slides.with_columns(patient=distinct("patient_id"), name=distinct("slide_id"))
    slides = slides.with_columns(name=pl.when(layout="patient").then("patient").otherwise("name"))
    taken: set[str] = set()
    return slides.with_columns(
        file_name=pl.Series([file_name(name, taken) for name in slides["name"]], dtype=pl.String)
    )


def _require_geometry(slides: pl.DataFrame, format: str) -> None:
    """Refuse slides that lack the coordinates or the scale that a format needs."""
    if slides.is_empty():
        raise QueryError("The models share no tile in the selected slides. Export one model at a time.")
    if format in ("stamp", "trident") and len(unplaced := slides.filter(layout="unplaced")):
        raise QueryError(
            f"{format} needs coordinates, and the rows of {listing(unplaced['slide_id'])} have none. "
            "Import them with their scale, or export to clam or parquet."
        )
    for need in FORMATS[format].needs:
        if len(lacking := slides.filter(pl.col(need).is_null(), layout="tiles")):
            raise QueryError(
                f"{format} needs the {need} of each slide, and the store has none for {listing(lacking['slide_id'])}. "
                f"Give it with --{need.replace('_', '-')}."
            )


def _write_tables(
    folder: Path, format: str, chosen: Cohort, slides: pl.DataFrame, levels: dict[str, list[str]]
) -> None:
    spec = FORMATS[format]
    names = levels["patient"] + levels["slide"]
    rows = slides.select(*IDS, "mpp", pl.col("patient").alias(" patient"), pl.col("file_name").alias(" file"))
    rows = rows.join(chosen.labels(*names, text=format != "parquet"), on=IDS, maintain_order="left")
    patients = rows.unique(PATIENT, keep="first", maintain_order=True)
    if format == "parquet":
        patients.select(*PATIENT, *levels["patient"]).write_parquet(folder / "patients.parquet")
        rows.select(*IDS, "mpp", *levels["slide"]).write_parquet(folder / "slides.parquet")
        return

    def write(name: str, frame: pl.DataFrame, ids: list[pl.Expr], labels: list[str]) -> None:
        own = frame.select(ids)
        renamed = [pl.col(n).alias(f"{n}_label" if n in map(str.lower, own.columns) else n) for n in labels]
        escape_formulas(own.hstack(frame.select("cohort", *renamed))).write_csv(folder / name)

    patient = pl.col(" patient").alias(spec.patient_column)
    slide = (pl.col(" file") + spec.slide_suffix).alias(spec.slide_column)
    if format == "stamp":
        write("clini_table.csv", patients, [patient], levels["patient"])
        write("slide_table.csv", rows, [patient, slide], levels["slide"])
    else:  # CLAM reads the column `label`
        target = [pl.col(names[0]).alias("label")] if len(names) == 1 and format == "clam" else []
        write("slides.csv", rows, [patient, slide, *target], [] if target else names)
