"""`annotate`: from files of outlines to the tile columns `region` and `region_<class>`."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl
import pyarrow.compute as pc

from tilebank.errors import InputError, count, listing
from tilebank.ingest.annotations.drawings import NoAnnotationsError
from tilebank.ingest.annotations.finding import AnnotationFile, SlideIds, find_files
from tilebank.ingest.annotations.placing import SlideGeometry, read_outlines, require_on_tiles
from tilebank.ingest.annotations.positions import placed_grids
from tilebank.ingest.annotations.tile_labels import write_frame
from tilebank.ingest.annotations.tile_tables import read_tile_table
from tilebank.ingest.options import AnnotateOptions
from tilebank.names import as_paths, cohort_name, identifier
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.query.bags.scanning import in_threads
from tilebank.store.bank import Bank
from tilebank.store.outlines.outlines import Outlines, share_column
from tilebank.store.published.table import republish
from tilebank.store.records import EVERY_TILING, Attachment, Computation, Grid, Slide, TileColumns
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.entries import group_of
from tilebank.store.write.tile_columns import ColumnWriter, require_free

MAX_CLASSES = 100
IN_MEMORY = 64 << 20  # bytes of outlines; more wait in a file without a name
BY_HAND = ("annotate", "add_tile_labels", "pull")  # values of any other command never stay beside drawn ones
SUMMARY = {"slide_id": pl.String, "tiling": pl.String, "class": pl.String, "tiles": pl.Int64}


@takes(AnnotateOptions)
def annotate(bank: Bank, options: AnnotateOptions) -> pl.DataFrame:
    """Give tiles the classes of outlines: QuPath GeoJSON, ASAP or Aperio XML, masks, or tables of slide_id, x and y.

    A file belongs to the slide of its name, and replaces that slide's earlier outlines. If one is refused, nothing is
    stored. `rename` maps classes. Returns the number of tiles for each slide, tiling and class.
    """
    return annotate_files(bank, find_files(as_paths(options.paths)), options)


def annotate_files(
    bank: Bank, files: list[AnnotationFile], options: AnnotateOptions, laid_the_tiles: bool = False
) -> pl.DataFrame:
    """`annotate`, for files that were found already. Tiles that they laid tell nothing about their unit."""
    bank.require_writable()
    snapshot = bank.refresh()
    cohort, column = cohort_name(options.cohort), identifier(options.column)
    snapshot.require_cohorts(cohort)
    require_free(snapshot, column, [cohort])
    with tempfile.SpooledTemporaryFile(IN_MEMORY) as spool:
        read = _ReadFiles(snapshot, cohort, column, options, spool)
        read.checks_unit = not (options.mpp or laid_the_tiles)
        for file in progress(files, unit="file"):
            read.add(file)
        read.require_sound()
        if not read.values:
            summary = _write_outlines(bank, read)
            if bank.snapshot.version > snapshot.version + 1:  # another shard may have brought other classes meanwhile
                _write_outlines(bank, _ReadFiles(bank.snapshot, cohort, column, options, spool))
            republish(bank)
            return summary
    frame = pl.concat(read.values, how="diagonal_relaxed").with_columns(pl.col("x", "y") * (options.mpp or 1))
    write_frame(bank, frame, cohort, {"command": "annotate"})
    return frame.group_by("slide_id", maintain_order=True).agg(tiles=pl.len())


class _ReadFiles:
    """The outlines of one command's files, by slide. All are read first, since each slide gets every class's column."""

    def __init__(
        self, snapshot: Snapshot, cohort: str, column: str, options: AnnotateOptions, spool: IO[bytes]
    ) -> None:
        self.snapshot, self.cohort, self.column, self.options = snapshot, cohort, column, options
        self.slides = {slide.slide_id: slide for slide in snapshot.find(Slide, cohort=cohort)}
        self.grids = placed_grids(snapshot, [cohort])
        self.files: dict[str, Path] = {}  # by slide
        self.values: list[pl.DataFrame] = []  # tables without classes
        self.classes: set[str] = set()
        self.companions: set[str] = set()
        self.checks_unit = True
        self._ids = SlideIds(self.slides)
        self._spool = spool
        self._places: dict[str, tuple[int, int]] = {}
        self._found: set[str] = set()  # the classes before they were renamed
        self._refused: list[str] = []
        self._passed_over: list[str] = []

    def add(self, file: AnnotationFile) -> None:
        with self._about(file):
            if not file.is_table:
                self._add_shapes(file.path)
            elif not (table := read_tile_table(file.path, self.column, self._ids, self.cohort)).has_classes:
                self.values.append(table.rows)
            else:
                for name in table.rows["slide_id"].unique(maintain_order=True):
                    grids = self.grids[self.cohort, name]
                    self._keep(
                        name, file.path, table.outlines(self.snapshot, self.slides[name], grids, self.options.mpp)
                    )

    def require_sound(self) -> None:
        """Refuse the command if any file was refused, or none was of use."""
        if problems := self._refused or ([] if self.files or self.values else self._passed_over):
            more = f"\n... and {len(problems) - 20:,} more." if len(problems) > 20 else ""
            lines = "\n".join(problems[:20])
            raise InputError(f"Nothing was stored, as {count(len(problems), 'file')} cannot be used:\n{lines}{more}")
        if self.values and self.files:
            raise InputError("Some of the files have classes, and some only numbers. Annotate with each kind alone.")
        if unknown := sorted(set(self.options.rename or ()) - self._found):
            raise InputError(
                f"No file has a class {listing(unknown)} to rename. They have: {listing(sorted(self._found), 20)}."
            )
        if self._passed_over:
            log.warning(f"Passed over {count(len(self._passed_over), 'file')}, such as {self._passed_over[0]}")

    def outlines(self, slide_id: str) -> Outlines:
        start, size = self._places[slide_id]
        self._spool.seek(start)
        return Outlines.from_bytes(self._spool.read(size))

    @contextmanager
    def _about(self, file: AnnotationFile) -> Iterator[None]:
        """Note under a file's name why it is refused."""
        try:
            yield
        except OSError as error:
            self._refused.append(f"{file.path}: It cannot be read ({error.strerror}). Check its permissions.")
        except InputError as error:
            is_foreign = isinstance(error, NoAnnotationsError) and not file.named
            (self._passed_over if is_foreign else self._refused).append(f"{file.path}: {error}")

    def _add_shapes(self, path: Path) -> None:
        if not (name := self._ids.of_file(path)):
            raise NoAnnotationsError(
                f"Cohort {self.cohort} has no slide of this name. Name it as one of {listing(sorted(self.slides), 3)}."
            )
        slide = self.slides[name]
        if slide.path and Path(slide.path).resolve() == path.resolve():
            raise NoAnnotationsError("It is the slide itself. Give its outlines or its mask.")
        if not (grids := [grid for grid in self.grids[self.cohort, name] if grid.tile_um]):
            raise InputError(f"Slide {name} has no tiles of a known place and size. Store them with xy and tile_um.")
        geometry = SlideGeometry.of(self.snapshot, slide)
        outlines = read_outlines(path, geometry, self.options.mpp)
        if self.checks_unit:
            require_on_tiles(outlines, geometry, [(self.snapshot.read(grid), grid.tile_um or 0) for grid in grids])
        self._keep(name, path, outlines)

    def _keep(self, slide_id: str, path: Path, outlines: Outlines) -> None:
        if self.files.setdefault(slide_id, path) != path:
            raise InputError(f"{self.files[slide_id]} is of slide {slide_id} too. Give each its own --column.")
        if len(outlines.classes) > MAX_CLASSES:
            raise InputError(f"It has {len(outlines.classes):,} classes, past the limit of {MAX_CLASSES}. Join some.")
        self._found.update(outlines.classes)
        outlines = outlines.renamed(self.options.rename or {})
        self.classes.update(outlines.classes)
        self.companions.update(outlines.column_names(self.column))
        self._places[slide_id] = (self._spool.seek(0, os.SEEK_END), self._spool.write(outlines.to_bytes()))


def _write_outlines(bank: Bank, read: _ReadFiles) -> pl.DataFrame:
    """Write the columns of the slides that were read, and of those annotated earlier whose set of classes changes."""
    snapshot, cohort, column = read.snapshot, read.cohort, read.column
    earlier = {
        kept.slide_id: kept
        for kept in snapshot.find(Attachment, cohort=cohort, tiling=EVERY_TILING, name=column)
        if kept.slide_id not in read.files
    }
    stored: set[str] = set()
    companions = set(read.companions)
    for kept in earlier.values():
        outlines = Outlines.from_bytes(snapshot.read_attachment(kept))
        stored.update(outlines.classes)
        companions.update(outlines.column_names(column))
    spelling = _one_spelling(column, [*sorted(stored), *sorted(read.classes, reverse=True)])  # lower case first
    names = [column, *sorted(companions)]
    groups = snapshot.find(TileColumns, cohort=cohort, slide_id=earlier.keys(), name=group_of(column))
    outdated = sorted({group.slide_id for group in groups if group.columns != names})
    held = snapshot.get(Computation, cohort, column)
    keep_others = bool(earlier) or held is None or held.made_by["command"] in BY_HAND
    made_by = {"command": "annotate", "classes": sorted(set(spelling.values()))}
    slides = chain(
        ((slide_id, read.outlines(slide_id).renamed(spelling)) for slide_id in read.files),
        ((slide_id, Outlines.from_bytes(snapshot.read_attachment(earlier[slide_id]))) for slide_id in outdated),
    )
    with ColumnWriter(bank, [column], [cohort], made_by, keep_others=keep_others) as writer:
        counts = in_threads(
            lambda each: list(_write_slide(writer, names, read.grids[cohort, each[0]], each[1])), slides
        )
        done = progress(counts, unit="slide", total=len(read.files) + len(outdated))
        rows = [row for slide in done for row in slide if row[0] in read.files]
    summary = pl.DataFrame(rows, SUMMARY, orient="row").sort(list(SUMMARY), nulls_last=True)
    if bare := sorted(set(read.files) - set(summary.drop_nulls("class")["slide_id"])):
        log.warning(f"No class covers half of any tile of {listing(bare)}, so {column} is NULL there.")
    return summary


def _write_slide(writer: ColumnWriter, names: list[str], grids: list[Grid], outlines: Outlines) -> Iterator[Any]:
    """Write one slide's columns, and yield its rows of the summary."""
    column, *companions = names
    writer.keep_outlines(column, grids[0].cohort, grids[0].slide_id, outlines.to_bytes())
    for grid in grids:
        if outlines.fits(grid.tile_um):
            table = outlines.columns(column, companions, writer.snapshot.read(grid), grid.tile_um)
            writer.add(column, grid, table)
            for each in pc.value_counts(table[column]).to_pylist():
                yield grid.slide_id, grid.tiling, each["values"], each["counts"]


def _one_spelling(column: str, classes: list[str]) -> Mapping[str, str]:
    """Each class under its first spelling: `tumor` and `Tumor` are one. Two that share a column are refused."""
    first: dict[str, str] = {}
    spelling = {name: first.setdefault(name.lower().replace("_", " "), name) for name in classes}
    if len(first) > MAX_CLASSES:
        raise InputError(f"There are {len(first):,} classes, past the limit of {MAX_CLASSES}. Join some with --rename.")
    for name, times in Counter(share_column(column, each) for each in first.values()).items():
        if times > 1:
            alike = listing(each for each in first.values() if share_column(column, each) == name)
            raise InputError(
                f"The classes {alike} would share the column {name}. Tell them apart with --rename OLD=NEW."
            )
    return spelling
