"""The rows of an experiment: a tile, a slide or a patient each, with its labels and a way to its vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray

from tilebank.errors import InputError, count
from tilebank.evaluate.experiment.participants import Participants
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.bags.bags import Bags
from tilebank.query.bags.matrices import TileMatrix, pool
from tilebank.query.cohort import Cohort, select
from tilebank.query.labels.catalog import IDS, PATIENT, SLIDE
from tilebank.query.labels.tile_filter import NO_TILE, TileFilter
from tilebank.store import tilings
from tilebank.store.records import Slide, TilingRule, Vectors

Rows = NDArray[Any]
SAMPLE_KEYS = (*IDS, "patch", "spot", "x", "y")


@dataclass(frozen=True)
class Samples:
    """The samples of one cohort, or of several that are read as one, in the order of their ids."""

    participants: tuple[Participants, ...]
    table: pl.DataFrame  # each sample's ids, and its labels as text, under their roles
    tiles: TileMatrix | None = None  # where samples are tiles
    tile_rows: Rows | None = None  # each sample's place among `tiles`
    _bags: dict[str, Bags] = field(default_factory=dict, init=False)

    @classmethod
    def of_bags(cls, *participants: Participants, models: Sequence[str] = ()) -> Self:
        """A sample for each patient or slide. `models` are read one at a time, and by default all together."""
        first, samples = participants[0], cls(participants, pl.DataFrame())
        # Grids that cannot be paired are refused here. Models that are only compared need not have the same rows.
        bags = {model: samples.bags(model) for model in models or ["+".join(first.models)]}
        labels = pl.concat(each.slides if first.per == "slide" else each.patients for each in participants)
        ids = next(iter(bags.values())).ids
        samples = cls(participants, ids.join(labels, on=ids.columns, maintain_order="left"))
        samples._bags.update(bags)
        return samples

    @classmethod
    def of_tiles(cls, *participants: Participants, labels: Mapping[str, str]) -> Self:
        """A sample for each tile that has these labels. Those of patients and slides come with the participants."""
        first, samples = participants[0], cls(participants, pl.DataFrame())
        cohort = samples.cohort
        names: list[str] = [name for name in ("patch", "spot") if name in cohort.catalog.names("tile")]
        own = {role: name for role, name in labels.items() if role not in first.labels}
        tiles = _tiles_of(cohort, participants, [*names, *own.values()])
        frame = tiles.frame.select(
            *IDS, *(names or ["x", "y"]), *(pl.col(n).cast(str).alias(r) for r, n in own.items())
        )
        coarse = pl.concat(each.slides for each in participants)
        table = frame.join(coarse, on=IDS, maintain_order="left")
        samples = cls(participants, table, tiles, np.arange(len(table)))
        return samples.keep(pl.all_horizontal(True, *(pl.col(role).is_not_null() for role in own)), "without a label")

    def keep(self, condition: pl.Expr, what: str) -> Self:
        """Go on with the tiles that meet a condition, and count the others."""
        assert self.tile_rows is not None
        kept = self.table.with_columns(kept=condition)["kept"]
        if not kept.any():
            raise InputError(f"Every selected tile is {what}. Check the label and --where.")
        if not kept.all():
            log.warning(f"Left out {count(len(kept) - int(kept.sum()), 'tile')} {what}.")
        return replace(self, table=self.table.filter(kept), tile_rows=self.tile_rows[kept.to_numpy()])

    def with_models(self, models: tuple[str, ...]) -> Self:
        """The same rows for other models, which must lie on the same grids. Their vectors are not read from this."""
        return replace(self, participants=tuple(replace(each, models=models) for each in self.participants))

    @property
    def per(self) -> str:
        return self.participants[0].per

    @property
    def tiling(self) -> str:
        return self.participants[0].tiling or ""

    @cached_property
    def ids(self) -> pl.DataFrame:
        return self.table.select(name for name in SAMPLE_KEYS if name in self.table)

    @cached_property
    def cohort(self) -> Cohort:
        """All their slides."""
        first, *others = self.participants
        if not others:
            return first.cohort
        pooled = select(first.everyone.snapshot, [each.name for each in self.participants])
        ids = pl.concat(each.slides.select(IDS) for each in self.participants).sort(IDS)
        tiles = TileFilter(pooled.catalog, first.tile_condition) if first.tile_condition else None
        return replace(pooled, ids=ids, tile_filter=tiles)

    def rows_of(self, participants: Participants) -> Rows:
        """The row numbers of one of the cohorts."""
        return self.table["cohort"].is_in(split_names(participants.name)).arg_true().to_numpy().astype(int)

    def column(self, name: str) -> pl.Series:
        """Any label's value for each tile, as text."""
        assert self.tiles is not None and self.tile_rows is not None
        if self.cohort.level(name) == "tile":
            values = pl.concat(self.tiles.read_labels(piece, [name]) for piece in self.tiles.pieces)
            return values[name].cast(pl.String)[self.tile_rows]
        return self.ids.select(IDS).join(self.cohort.labels(name, text=True), on=IDS, maintain_order="left")[name]

    def bags(self, model: str | None = None) -> Bags:
        """A bag for each sample, of one model or concatenation. By default that is the participants' own."""
        model = model or "+".join(self.participants[0].models)
        if model not in self._bags:
            self._bags[model] = self.cohort.bags(model, per=self.per, tiling=self.tiling or None)
        return self._bags[model]

    def vectors(self, model: str) -> Rows:
        """A vector for each sample: a tile's own, or the mean of a bag."""
        if self.tiles is None or self.tile_rows is None:
            return self.cohort.pooled(model, per=self.per, tiling=self.tiling).vectors
        # Taken from the pairing of all the run's models, so that each has the same tiles in the same order.
        names = split_names(model)
        places = [self.tiles.models.index(name) for name in names]
        pieces = [piece._replace(vectors=[piece.vectors[at] for at in places]) for piece in self.tiles.pieces]
        vectors = replace(self.tiles, pieces=pieces, models=names).vectors
        return vectors if len(vectors) == len(self.tile_rows) else vectors[self.tile_rows]

    def vectors_of(self, model: str, rows: Rows) -> Rows:
        """The same for some samples, in rising order. No other is read."""
        if self.tiles is None or self.tile_rows is None:
            bags = self.bags(model)
            some = Bags([bags.pieces[row] for row in rows], bags.models, bags.tiling, self.per, None, 0, None, None)
            return pool(some, self.ids[rows]).vectors
        tiles = self.tiles.only(self.tile_rows[rows])
        return replace(self, tiles=tiles, tile_rows=np.arange(len(rows))).vectors(model)

    @cached_property
    def anonymous(self) -> Rows:
        """For each sample, whether it is a patch whose patient is unknown."""
        snapshot = self.cohort.snapshot
        tiling = tilings.root_of(TilingRule(self.tiling, tilings.rule_of(snapshot, self.tiling)))
        if "patch" not in self.table or not tiling.rule.get("patches"):
            return np.zeros(len(self.table), bool)
        slides = snapshot.table(Slide).select(*SLIDE, "patient_guessed")
        return self.table.select(SLIDE).join(slides, on=SLIDE, maintain_order="left")["patient_guessed"].to_numpy()

    @cached_property
    def groups(self) -> Rows:
        """A number that is equal for one patient's samples, and for copies. A patch without a patient has its own."""
        groups = patient_groups(self.cohort, self.table)
        if not self.anonymous.any():
            return groups
        # Two copies of a patch set have each patch at the same place of linked pseudo-slides.
        place = self.table.select(pl.int_range(pl.len()).over(SLIDE)).to_series().to_numpy()
        return np.where(self.anonymous, len(self.cohort) + groups * (place.max() + 1) + place, groups)

    @cached_property
    def files(self) -> pl.DataFrame:
        """A row per slide and model, with hashes of the slide's file and of its vectors."""
        files = self._vectors_of(self.cohort.ids).select(*IDS, "model", "content")
        slides = self.cohort.snapshot.table(Slide).select(*SLIDE, "fingerprint")
        return files.join(slides, on=SLIDE).sort(*IDS, "model")

    def _vectors_of(self, slides: pl.DataFrame) -> pl.DataFrame:
        files = self.cohort.snapshot.table(Vectors).filter(pl.col("model").is_in(self.participants[0].models))
        return files.filter(pl.col("tiling").is_in(tilings.names_in(self.tiling))).join(slides, on=SLIDE)

    @cached_property
    def labelled_hash(self) -> str:
        """A hash of the samples, their vectors and their labels."""
        return self.digest(self.table)

    def digest(self, *frames: pl.DataFrame) -> str:
        """A hash of which samples these are, of their vectors, and of these frames. Run folders record it."""
        slides, tiles = self.cohort.ids, self.cohort.tile_filter
        if self.per == "tile":  # the ids say which are chosen. Finished runs also hashed the slides that have none.
            emptied = (each.dropped.filter(reason=NO_TILE).select(IDS) for each in self.participants)
            slides = pl.concat([slides, *emptied])
        files = self._vectors_of(slides)
        parts = [files.select(*IDS, "model", "content").sort(*IDS, "model"), self.ids, *frames]
        if tiles and self.per != "tile":
            parts += [pl.DataFrame({"condition": [tiles.condition.key]}), tiles.hashes(files)]
        return xxhash.xxh3_64_hexdigest("\n".join(part.write_csv() for part in parts).encode())


def patient_groups(cohort: Cohort, rows: pl.DataFrame, label: str | None = None) -> Rows:
    """A number for each row, equal for one patient, for copies of a slide, and for one value of `label`."""
    return rows.select(PATIENT).join(cohort.groups(label), on=PATIENT, maintain_order="left")["group"].to_numpy()


def _tiles_of(cohort: Cohort, participants: Sequence[Participants], labels: list[str]) -> TileMatrix:
    """The tiles of all the participants, each under their own condition."""
    first = participants[0]
    if len({each.tile_condition for each in participants}) == 1:
        return cohort.tiles(first.models, labels, tiling=first.tiling)
    everything = replace(cohort, tile_filter=None).tiles(first.models, labels, tiling=first.tiling)
    kept = [piece for each in participants for piece in each.cohort.tiles(first.models, tiling=first.tiling).pieces]
    return replace(everything, pieces=sorted(kept, key=lambda piece: (piece.cohort, piece.patient_id, piece.slide_id)))
