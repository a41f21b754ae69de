"""Which rows of which files make up each slide's tiles: one tiling or its twins, every model, paired by position."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, islice, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import QueryError, count, listing
from tilebank.names import split_names
from tilebank.output.progress import log
from tilebank.query.bags.gather import ArrayRows, SlideTiles
from tilebank.query.engine.conditions import TileCondition
from tilebank.query.labels.catalog import IDS, KEYS, PATIENT, SLIDE, Catalog
from tilebank.query.labels.tile_filter import TileFilter, tile_columns
from tilebank.query.labels.tile_labels import TileLabels
from tilebank.store import tilings
from tilebank.store.io.flat_arrays import LOCATION
from tilebank.store.records import Grid, Vectors
from tilebank.store.scales import require_one_scale
from tilebank.store.snapshot import Snapshot

TOLERANCE = 0.01  # of a tile's edge

LabelReader = Callable[[SlideTiles, list[str]], pl.DataFrame]


@dataclass(frozen=True)
class ModelChoice:
    """The models that a query reads, and their one tiling or the joint name of several that pair by position."""

    models: tuple[str, ...]
    tiling: str
    files: pl.DataFrame  # a row per model of each slide that has them all
    complete: pl.DataFrame  # the ids of the selected slides that need nothing more
    lacking: pl.DataFrame  # the ids of the others, and a `model` that each lacks


def choose(snapshot: Snapshot, slides: pl.DataFrame, models: str | Iterable[str], tiling: str | None) -> ModelChoice:
    """Find the files of these models for the slides, under `tiling` or else the only tiling that fits."""
    names = tuple(snapshot.model(name).model for name in split_names(models))
    if not names:
        raise QueryError("Name at least one model.")
    if not len(slides):
        raise QueryError("The selection has no slides. Check its conditions.")
    grids = snapshot.table(Grid).select(*Grid.KEY, "layout", "tile_um", xy=pl.struct(LOCATION))
    vectors = snapshot.table(Vectors).drop("data")
    own_vectors = grids.filter(layout="patient")
    files = vectors.filter(pl.col("model").is_in(names)).join(slides, on=SLIDE).join(grids, on=Grid.KEY)
    # A patient's own vector is stored as if it were a slide: it stands for their slides, and needs no tiles.
    stand_ins = slides.join(own_vectors, on=SLIDE, how="semi")
    if len(stand_ins):
        stand_ins = stand_ins.join(vectors.join(own_vectors, on=Grid.KEY, how="anti"), on=SLIDE, how="anti")
    options = {name: _choice_under(name, names, files, stand_ins, slides) for name in sorted(set(files["tiling"]))}
    held = files.group_by("model").agg(pl.col("tiling").unique().sort()).sort("model").rows()
    described = "; ".join(f"{model} has {listing(stored)}" for model, stored in held)
    if not options:
        return _choice_under(tiling or "", names, files, stand_ins, slides)
    if tiling is not None:
        tiling = _with_ancestors(snapshot, tiling, dict(held)) or tiling
        own = tilings.by_model(tiling)
        if tiling not in options and own and all(own.get(model) in stored for model, stored in held):
            _require_twins(snapshot, own)
            return _choice_under(tiling, names, files, stand_ins, slides)
        if tiling not in options:
            raise QueryError(f"These slides have no {'+'.join(names)} vectors of the tiling {tiling!r}: {described}.")
        return options[tiling]
    shared = [name for name in options if all(name in stored for _, stored in held)]
    if not any(options[name].lacking.is_empty() for name in shared):
        joint = _joint_names(snapshot, dict(held))
        options |= {name: _choice_under(name, names, files, stand_ins, slides) for name in joint}
        shared += [name for name in joint if not shared or options[name].lacking.is_empty()]
    fitting = [name for name in shared if options[name].lacking.is_empty()] or shared
    if not fitting:
        raise QueryError(f"Models of different tilings cannot be concatenated: {described}. Ingest them with one.")
    if len(fitting) > 1:
        covered = listing(f"{name} ({count(len(options[name].complete), 'slide')})" for name in fitting)
        raise QueryError(
            f"The selection has several tilings, which are never mixed: {covered}. "
            "Choose one with --tiling (tiling= in Python)."
        )
    return options[fitting[0]]


def _with_ancestors(snapshot: Snapshot, tiling: str, held: dict[str, list[str]]) -> str | None:
    """The name for a chosen tiling in which the models that it lacks come from those that it was chosen from."""
    lineage = [tiling, *tilings.ancestors(snapshot).get(tiling, ())]
    own = {model: next((name for name in lineage if name in stored), "") for model, stored in held.items()}
    return tilings.joint_name(own) if all(own.values()) and tiling in own.values() else None


def _joint_names(snapshot: Snapshot, held: dict[str, list[str]]) -> list[str]:
    """Every way to take each model from one of its tilings, such that these pair and are not all one."""
    first = tilings.families(snapshot)
    found = []
    for family in sorted({first[name] for names in held.values() for name in names}):
        ways = product(*([name for name in names if first[name] == family] for names in held.values()))
        found += [tilings.joint_name(dict(zip(held, way, strict=True))) for way in islice(ways, 20) if len({*way}) > 1]
    return found


def _require_twins(snapshot: Snapshot, own: dict[str, str]) -> None:
    first = tilings.families(snapshot)
    if len({first[name] for name in own.values() if name in first}) > 1:
        raise QueryError(f"{listing(sorted({*own.values()}))} differ in more than pixels, so they are never mixed.")


def _choice_under(
    tiling: str, models: tuple[str, ...], files: pl.DataFrame, stand_ins: pl.DataFrame, slides: pl.DataFrame
) -> ModelChoice:
    """The choice that one tiling gives, with the slides that are complete under it and those that are not."""
    own = tilings.by_model(tiling) if tiling not in files["tiling"] else {}
    files = files.filter(
        pl.col("tiling") == pl.col("model").replace_strict(own, default=tiling, return_dtype=pl.String)
    )
    by_patient = len(files) > 0 and (files["layout"] == "patient").all()
    stand_ins = stand_ins.join(files, on=SLIDE, how="anti")
    needed = slides if by_patient else slides.join(stand_ins.join(files, on=PATIENT, how="semi"), on=SLIDE, how="anti")
    key = PATIENT if by_patient else SLIDE
    lacking = needed.join(pl.DataFrame({"model": models}), how="cross").join(files, on=[*key, "model"], how="anti")
    complete = slides.join(lacking, on=SLIDE, how="anti", maintain_order="left")
    return ModelChoice(
        models, tiling, files.join(complete, on=SLIDE, how="semi"), complete, lacking.sort(*IDS, "model")
    )


def describe_lacking(lacking: pl.DataFrame) -> str:
    """Name the slides that lack models: `conch is missing for 2 slides (tcga/a, tcga/b)`."""
    names = lacking.group_by("model").agg(pl.format("{}/{}", "cohort", "slide_id").unique().sort()).sort("model")
    return "; ".join(
        f"{model} is missing for {count(len(ids), 'slide')} ({listing(ids, 10)})" for model, ids in names.rows()
    )


def pair(
    catalog: Catalog,
    choice: ModelChoice,
    per: str | None,
    where: str | None,
    shared_tiles: bool,
    any_scale: bool = False,
    tiles: TileFilter | None = None,
) -> tuple[list[SlideTiles], LabelReader]:
    """Each slide's tiles, and a function that reads their labels. No patient or slide, as `per` says, may be empty.

    The tiles meet both `where` and `tiles`, which is a cohort's own condition.
    """
    snapshot = catalog.snapshot
    if len(choice.lacking):
        held = "slide_id in (select slide_id from features where model = '{}')"
        condition = " and ".join(map(held.format, choice.lacking["model"].unique().sort()))
        raise QueryError(
            f"{describe_lacking(choice.lacking)}{f' under the tiling {choice.tiling}' if choice.tiling else ''}. "
            f"Ingest what is missing, or select only the others with .having({'+'.join(choice.models)!r}) "
            f'or --where "{condition}".'
        )
    if not any_scale:
        require_one_scale(snapshot, choice.files, choice.models, choice.tiling)
    labels = TileLabels(catalog)
    pieces = []
    dropped = 0
    tiling = _narrowest(snapshot, choice)
    parents = tilings.ancestors(snapshot).get(tiling, [])
    twins = tilings.first_twins(snapshot)
    wider = {name for name in twins if twins[name] in {twins[parent] for parent in parents}}
    rows = choice.files.sort(*IDS, "model").iter_rows(named=True)
    for ids, group in groupby(rows, lambda row: (row["cohort"], row["patient_id"], row["slide_id"])):
        files = {row["model"]: row for row in group}
        grids = {row["grid"]: row for row in sorted(files.values(), key=lambda row: row["tiling"] not in wider)}
        # The first grid gives the order and the labels, however the models were named.
        order = list(grids)
        if len(grids) > 1:
            order.sort(key=lambda grid: not labels.has((ids[0], ids[2], tiling, grid)))
            if parents:
                order.sort(key=lambda grid: grids[grid]["tiling"] != tiling)
            kept = _shared_rows(snapshot, [grids[grid] for grid in order], shared_tiles, wider)
        else:
            kept = {order[0]: None}
        vectors = [
            ArrayRows(snapshot.locate(row, row["model"]), kept[row["grid"]])
            for row in map(files.__getitem__, choice.models)
        ]
        xy = ArrayRows(snapshot.locate(grids[order[0]]["xy"]), kept[order[0]])
        pieces.append(SlideTiles(*ids, order[0], xy, vectors))
        dropped += max(row["rows"] for row in grids.values() if row["tiling"] not in wider) - pieces[-1].tiles
    if dropped:
        log.info(f"Left out at least {count(dropped, 'tile')} that not every model has.")

    def read(slide: SlideTiles, names: list[str]) -> pl.DataFrame:
        frame = labels.read((slide.cohort, slide.slide_id, tiling, slide.grid), slide.xy.ref, ["x", "y", *names])
        return frame if slide.xy.rows is None else frame[slide.xy.rows]

    if tiles:
        tiles.require_choosable(choice.files, tiling)
        pieces = list(_filter_tiles(tiles, pieces, tiling))
    if where is not None:
        pieces = list(
            _filter_tiles(TileFilter(catalog, TileCondition.of(where, tile_columns(catalog))), pieces, tiling)
        )
    pieces = [slide for slide in pieces if slide.tiles]
    if per is not None:
        key = KEYS[per]
        filled = pl.DataFrame([slide[:3] for slide in pieces], dict.fromkeys(IDS, str), orient="row")
        if len(empty := choice.complete.select(key).unique().join(filled, on=key, how="anti").sort(key)):
            raise QueryError(
                f"No tile is left for {count(len(empty), per)} ({listing(empty[key[1]], 10)}). "
                "Loosen the condition on tiles, or leave them out with .where(condition).having(models)."
            )
    return pieces, read


def _shared_rows(
    snapshot: Snapshot, grids: list[dict[str, Any]], shared_tiles: bool, wider: set[str]
) -> dict[str, NDArray[Any] | None]:
    """For each of one slide's grids, its rows at the positions that all of them have.

    The first one's tiles were chosen from the `wider` tilings, which are meant to have more.
    """
    from scipy.spatial import KDTree

    first = grids[0]
    slide = f"slide {first['slide_id']} of cohort {first['cohort']}"
    if unplaced := [grid["model"] for grid in grids if grid["layout"] != "tiles"]:
        raise QueryError(
            f"In {slide}, the rows of {listing(unplaced)} have no positions, so they cannot be paired with another "
            "model's. Store the vectors with their coordinates."
        )
    places = [snapshot.locate(grid["xy"]).read() for grid in grids]
    edges = [grid["tile_um"] for grid in grids if grid["tile_um"]]
    if edges and max(edges) > min(edges) * (1 + TOLERANCE):
        raise QueryError(f"In {slide}, the models' tiles differ in size: {listing(edges)} µm. Ingest them together.")
    if not edges:  # the nearest two tiles are an edge apart, or less
        edges = [KDTree(xy).query(xy, [2], p=np.inf)[0].min() for xy in places if len(xy) > 1] or [1]
    rows = [np.arange(len(places[0]))]
    for grid, xy in zip(grids[1:], places[1:], strict=True):
        distance, nearest = KDTree(xy).query(places[0][rows[0]], p=np.inf)
        near = np.flatnonzero(distance <= TOLERANCE * min(edges))
        near = near[np.sort(np.unique(nearest[near], return_index=True)[1])]
        is_whole = len(near) == len(places[0]) and (len(near) == len(xy) or grid["tiling"] in wider)
        if not shared_tiles and not is_whole:
            how = (
                "Pass shared_tiles=True to go on with those"
                if len(near)
                else f"The nearest two are {distance.min():.4g} µm apart"
            )
            raise QueryError(
                f"The grids differ in {slide}: {first['model']} has {count(len(places[0]), 'tile')}, {grid['model']} "
                f"has {len(xy):,}, and they share {len(near):,}. {how}; models ingested together share all."
            )
        rows = [*(own[near] for own in rows), nearest[near]]
    return {grid["grid"]: ArrayRows.compact(own, len(xy)) for grid, own, xy in zip(grids, rows, places, strict=True)}


def _narrowest(snapshot: Snapshot, choice: ModelChoice) -> str:
    """The tiling that gives the tiles and their labels. Twins share those, and chosen tiles have their parent's too."""
    ancestors = tilings.ancestors(snapshot)
    return max(tilings.names_in(choice.tiling), key=lambda name: len(ancestors.get(name, ())))


def slides_with_tiles(tiles: TileFilter, slides: pl.DataFrame, choice: ModelChoice) -> pl.DataFrame:
    """The slides in which a condition chooses a tile of these models."""
    tiling = _narrowest(tiles.catalog.snapshot, choice)
    tiles.require_choosable(choice.files, tiling)
    return tiles.with_tiles(slides, choice.files.filter(tiling=tiling))


def _filter_tiles(tiles: TileFilter, pieces: list[SlideTiles], tiling: str) -> Iterable[SlideTiles]:
    """Each slide's tiles that meet a condition."""
    keys = [(slide.cohort, slide.slide_id, tiling, slide.grid) for slide in pieces]
    masks = tiles.masks({key: slide.xy.ref for key, slide in zip(keys, pieces, strict=True)})
    for key, slide in zip(keys, pieces, strict=True):
        yield slide.only(np.flatnonzero(masks[key] if slide.xy.rows is None else masks[key][slide.xy.rows]))
