"""Which tiles of each grid meet a condition. Each grid is tested once, and its answer kept as a bit a tile."""

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray

from tilebank.errors import QueryError, listing
from tilebank.output.progress import log
from tilebank.query.engine.conditions import TileCondition, columns_in
from tilebank.query.engine.sql_text import tokens, words
from tilebank.query.labels.catalog import IDS, SLIDE, Catalog
from tilebank.query.labels.derived_tiles import TILE_LAYOUTS
from tilebank.query.labels.tile_labels import GridKey, TileLabels
from tilebank.store import tilings
from tilebank.store.io.flat_arrays import ArrayRef
from tilebank.store.records import Grid, TilingRule
from tilebank.store.snapshot import keyed_hash

CONDITION_ROWS = 1 << 19  # tiles tested at a time
NOTED_VALUES = 100  # of a text column, for messages
NO_TILE = "no tile meets the condition"
POSITION = ("x", "y")
OF_TILES = pl.col("layout").is_in(TILE_LAYOUTS)


def tile_columns(catalog: Catalog) -> set[str]:
    """The names that stand for a column of tiles, also those that only other cohorts have."""
    named = {column.name for column in catalog.columns if column.level == "tile"}
    return {*POSITION, *named} - {*catalog.names("patient"), *catalog.names("slide")}


class TileFilter:
    """A condition on tiles, at one version of some cohorts. A tile for which it is NULL is not chosen."""

    def __init__(self, catalog: Catalog, condition: TileCondition) -> None:
        if not words(condition.text).isdisjoint({"over", "select"} - catalog.levels.keys()):
            raise QueryError("A condition on tiles sees one tile at a time. Leave out the window or subquery.")
        self.catalog, self.condition = catalog, condition
        self._labels = TileLabels(catalog)
        self._bits: dict[GridKey, NDArray[np.uint8]] = {}
        self._values: dict[str, set[str]] = {}  # of its text columns, on the tiles tested so far
        self.require_columns(catalog.cohorts)

    @property
    def values_seen(self) -> str:
        """The end of a message that no tile was chosen: what the condition's text columns hold."""
        return "".join(
            f" {name} holds {listing(map(repr, sorted(values)), 12)}." if values else f" {name} is NULL on these tiles."
            for name, values in self._values.items()
        )

    @property
    def mark(self) -> str:
        """What stands for the condition outside this store. It does not give the condition away."""
        return keyed_hash(self.catalog.snapshot.secret, "tiles", self.condition.key)[:8]

    def tiling_of(self, whole: TilingRule) -> TilingRule:
        """The tiling under which the chosen tiles leave the store, so that nothing takes them for the whole grid."""
        part = tilings.chosen_from(whole, f"part-{self.mark}", part=self.mark)
        if parent := tilings.parent_of(whole):  # chosen from the same part of its parent, so that the two still pair
            above = self.tiling_of(parent)
            return TilingRule(part.tiling, whole.rule | {"parent": above.tiling, "parent_rule": above.rule})
        return part

    def require_columns(self, cohorts: Collection[str], tiling: str | None = None) -> None:
        """Refuse cohorts that have a column of the condition nowhere, or nowhere under this tiling."""
        if not (needed := set(self.condition.columns) - {*POSITION}):
            return
        held = {column.name for column in self.catalog.columns if column.level == "tile" and column.cohort in cohorts}
        if tiling is not None:
            held = self._labels.names_under(cohorts, tiling)
        if lacking := sorted(needed - held):
            under = "" if tiling is None else f" under the tiling {tiling}"
            raise QueryError(
                f"Cohort {listing(sorted(cohorts))} has no tile column {listing(lacking)}{under}, which the condition "
                f"{self.condition.text} needs. Add it, as `tilebank annotate` does, or select other slides."
            )

    def require_choosable(self, files: pl.DataFrame, tiling: str) -> None:
        """Refuse vectors, each with its `model` and `layout`, of which the condition would take all or none."""
        if len(whole := files.filter(~OF_TILES)):
            raise QueryError(
                f"{whole['model'][0]} has a vector for each {whole['layout'][0]}, so the condition "
                f"{self.condition.text} cannot choose among its tiles. Use a model of tiles."
            )
        if len(files):
            self.require_columns(self.catalog.cohorts, tiling)

    def masks(self, grids: Mapping[GridKey, ArrayRef]) -> "ChosenRows":
        """Test these grids, given with their positions, as far as they are not tested yet."""
        waiting = [(key, xy) for key, xy in grids.items() if key not in self._bits]
        chunks = np.cumsum([xy.rows for _, xy in waiting]) // CONDITION_ROWS
        slides = self._slides() if waiting else None
        for _, group in groupby(zip(chunks, waiting, strict=True), lambda item: item[0]):
            self._test(dict(grid for _, grid in group), slides)
        return ChosenRows(self._bits, grids)

    def of_grids(self, grids: pl.DataFrame) -> "ChosenRows":
        """`masks`, for rows of the table of grids."""
        locate = self.catalog.snapshot.locate
        return self.masks({grid_key(row): locate(row) for row in grids.iter_rows(named=True)})

    def with_tiles(self, slides: pl.DataFrame, files: pl.DataFrame | None = None) -> pl.DataFrame:
        """The slides that have a chosen tile: in any of their grids, or in those of these files of vectors."""
        chosen = self.of_grids(self._grids(slides, files))
        filled = pl.DataFrame([key[:2] for key in chosen if chosen.any(key)], dict.fromkeys(SLIDE, str), orient="row")
        return slides.join(filled, on=SLIDE, how="semi", maintain_order="left")

    def hashes(self, files: pl.DataFrame) -> pl.DataFrame:
        """A row for each grid of these files of vectors, with a hash of which tiles are chosen."""
        chosen = self.of_grids(self._grids(files, files))
        rows = sorted({(*key[:2], xxhash.xxh3_64_hexdigest(self._bits[key].tobytes())) for key in chosen})
        return pl.DataFrame(rows, dict.fromkeys([*SLIDE, "chosen"], str), orient="row")

    def _grids(self, slides: pl.DataFrame, files: pl.DataFrame | None) -> pl.DataFrame:
        grids = self.catalog.snapshot.table(Grid).filter(OF_TILES).join(slides, on=SLIDE, how="semi")
        return grids if files is None else grids.join(files, on=Grid.KEY, how="semi")

    def _slides(self) -> dict[str, pl.DataFrame] | None:
        """The tables `patients` and `slides`, if the condition reads them."""
        catalog, named = self.catalog, columns_in(self.condition.text) - {*self.condition.columns}
        patient, slide = (named & {*catalog.names(level)} for level in ("patient", "slide"))
        if not (patient or slide or named & {*catalog.all_slides.columns}):
            return None
        return {"patients": catalog.patients(patient), "slides": catalog.slides(slide)}

    def _note_values(self, tiles: pl.DataFrame) -> None:
        """Keep some values of the text columns, and warn of one that the condition spells in another letter case."""
        text = self.condition.text
        quoted = {token[0][1:-1] for token in tokens(text) if token[0].startswith("'")}
        named = {each.lower(): each for each in quoted} if words(text).isdisjoint({"lower", "upper", "ilike"}) else {}
        for column in tiles.select(pl.col(pl.String)).iter_columns():
            seen = self._values.setdefault(column.name, set())
            if len(seen) < NOTED_VALUES:
                new = {*column.unique().drop_nulls().sort().head(NOTED_VALUES)} - seen
                seen |= new
                for value in sorted(each for each in new - quoted if each.lower() in named):
                    log.warning(
                        f"{column.name} holds {value!r}, which the condition's {named[value.lower()]!r} is not."
                    )

    def _test(self, grids: Mapping[GridKey, ArrayRef], coarse: dict[str, pl.DataFrame] | None) -> None:
        from tilebank.query.engine.session import SqlEngine  # DataFusion is slow to import

        sizes, names = [xy.rows for xy in grids.values()], self.condition.columns
        tiles = pl.DataFrame({"#": np.arange(sum(sizes))})
        if names:
            tiles = tiles.hstack(pl.concat(self._labels.read(key, xy, names) for key, xy in grids.items()))
        self._note_values(tiles)
        tables, source = {"tiles": tiles}, "tiles"
        if coarse:  # joined by a number, since a tile's ids would take longer than its test
            own = pl.DataFrame([key[:2] for key in grids], SLIDE, orient="row").with_row_index("#grid")
            numbers = np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)
            tables = coarse | {
                "slides": own.join(coarse["slides"], on=SLIDE),
                "tiles": tiles.with_columns(pl.Series("#of", numbers)),
            }
            source = 'slides join patients using (cohort, patient_id) join tiles on "#grid" = "#of"'
        engine = SqlEngine(tables)
        engine.columns = {  # for messages
            "patients": self.catalog.names("patient"),
            "slides": [*IDS, *self.catalog.names("slide")],
            "tiles": [*POSITION, *self.catalog.names("tile")],
        }
        passed = np.zeros(len(tiles), bool)
        passed[engine.frame(f'select "#" from {source} where (\n{self.condition.text}\n)')["#"].to_numpy()] = True
        self._bits.update(zip(grids, map(np.packbits, np.split(passed, np.cumsum(sizes)[:-1])), strict=True))


class ChosenRows(Mapping[GridKey, NDArray[np.bool_]]):
    """For each of some grids, whether each of its tiles is chosen. A mask is unpacked when it is asked for."""

    def __init__(self, bits: Mapping[GridKey, NDArray[np.uint8]], grids: Mapping[GridKey, ArrayRef]) -> None:
        self._bits, self._grids = bits, grids

    def any(self, grid: GridKey) -> bool:
        return bool(self._bits[grid].any())

    def __getitem__(self, grid: GridKey) -> NDArray[np.bool_]:
        rows = self._grids[grid].rows
        return np.unpackbits(self._bits[grid], count=rows).view(bool)

    def __iter__(self) -> Any:
        return iter(self._grids)

    def __len__(self) -> int:
        return len(self._grids)


def grid_key(row: Mapping[str, Any]) -> GridKey:
    return row["cohort"], row["slide_id"], row["tiling"], row["grid"]
