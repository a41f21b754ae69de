"""The stored tiles that are most like a tile, a slide or an image."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from tilebank.errors import (
    EncoderError,
    InputError,
    QueryError,
    StoreError,
    UnreachableError,
    count,
    listing,
)
from tilebank.names import split_names
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query.people import aliases
from tilebank.search.options import SimilarOptions
from tilebank.store.bank import Bank
from tilebank.store.published import neighbours
from tilebank.store.published.neighbours import Chosen, Searcher
from tilebank.store.records import Model, Reference, Slide, TilingRule
from tilebank.store.references import reference_of, require_repeated
from tilebank.store.scales import require_one_scale
from tilebank.store.snapshot import Snapshot
from tilebank.store.tilings import root_of
from tilebank.store.write.entries import as_json

if TYPE_CHECKING:
    from tilebank.query.cohort import Cohorts
    from tilebank.query.labels.tile_filter import TileFilter

RESULT = ("cohort", "patient_id", "slide_id", "x", "y", "distance")


@takes(SimilarOptions)
def similar(bank: Bank, options: SimilarOptions) -> pl.DataFrame:
    """The `k` nearest tiles by cosine distance, nearest first.

    The query is the tile of `slide` that holds the point `at` (in µm), the mean of all its tiles, an `image` (a file
    or an RGB array), or a `vector`. The slide's own patient is left out unless `same_patient`. A large store is indexed
    if `index`, or after 20 slow searches in one process. `sheet` is a picture file to draw the tiles in.
    """
    return nearest_tiles(bank, bank.snapshot, options).select(RESULT)


def nearest_tiles(bank: Bank, snapshot: Snapshot, options: SimilarOptions, may_write: bool = True) -> pl.DataFrame:
    """The rows of `similar`, with each tile's `tile_um`. Unless it `may_write`, it uses an index but builds none."""
    tiling, vector, image = options.tiling, options.vector, options.image
    if "+" in options.model:
        raise QueryError(f"A search takes one model. Choose one of {listing(split_names(options.model))}.")
    stored = snapshot.model(options.model)
    tiles = neighbours.searcher(snapshot, stored.model)
    grids, tile_filter = _selected(tiles, options.cohort, options.where)
    source = None
    if options.slide is not None:
        source = _source(tiles, grids, options.slide, options.slide_cohort, tiling)
        tiling = source["tiling"]
        vector, source["x"], source["y"] = _slide_query(tiles, source, options.at)
    grids = _one_tiling(grids, tiling, "the slides to search")
    compared = grids if source is None else pl.concat([grids, tiles.grids.filter(number=source["number"])])
    require_one_scale(snapshot, compared, (stored.model,), grids["tiling"][0])
    if image is not None:
        image = _picture(image)
        vector = _encode(
            image,
            stored,
            snapshot.get(Reference, stored.model),
            options.model,
            options.encoder,
            snapshot.get(TilingRule, grids["tiling"][0]),
        )
    vector = np.asarray(vector, np.float64).ravel()
    if len(vector) != stored.dim or not 0 < np.linalg.norm(vector) < np.inf:
        raise QueryError(f"The query must be {stored.dim} finite numbers, not all zero, to have a cosine distance.")
    if source and not options.same_patient:
        own = aliases(snapshot, source["cohort"], source["patient_id"])
        grids = grids.join(own, on=own.columns, how="anti", maintain_order="left")
        if grids.is_empty():
            raise QueryError(f"No other patient has {stored.model} tiles to search. Add --same-patient.")

    chosen = None
    if tile_filter:
        grids, chosen = _with_chosen_tiles(tiles, grids, tile_filter)

    by_slide = source is not None and source["layout"] == "unplaced"  # a row without a place tells nobody anything
    exact = by_slide or options.exact or bank.ref is not None or grids["rows"].sum() < neighbours.INDEX_FROM
    if not exact and tiles.wants_index:
        _get_index(bank, tiles, may_write, options.index)
    if by_slide:
        found = tiles.nearest_means(vector, grids["number"].to_list(), options.k, chosen)
    else:
        found = tiles.nearest(vector, grids["number"].to_list(), options.k, exact, chosen)
    found = tiles.grids[found["number"]].select("cohort", "patient_id", "slide_id", "tile_um").hstack(found)
    if options.sheet:
        _draw(tiles, found, source if options.at is not None else None, image, Path(options.sheet))
    return found.select(*RESULT, "tile_um")


def _get_index(bank: Bank, tiles: Searcher, may_write: bool, is_asked: bool) -> None:
    """Build the index if it is asked for, or once the searches without it have cost about as much as it will."""
    if tiles.slow_searches:
        tiles.reopen()  # another process may have built one since
        if not tiles.wants_index:
            return
    tiles.slow_searches += 1
    if not (may_write and (is_asked or tiles.slow_searches > neighbours.SEARCHES_BEFORE_INDEX)):
        if tiles.slow_searches == 1 or not may_write:
            log.warning(
                f"This search is slow, as the {tiles.total:,} {tiles.model} tiles lack an index. "
                f"One `tilebank similar` with --model {tiles.model} --index builds it."
            )
        return
    try:
        neighbours.build_index(bank, tiles.model)
        tiles.reopen()
    except UnreachableError:
        raise
    except StoreError as error:
        log.warning(f"{error} Tiles without an index are searched exactly.")


def _selected(tiles: Searcher, cohort: "Cohorts | None", where: str | None) -> "tuple[pl.DataFrame, TileFilter | None]":
    """The grids to search, and any condition on their tiles. Selected slides that lack the model are named."""
    grids, slides = tiles.grids, tiles.snapshot.table(Slide)
    tile_filter = None
    if cohort is not None or where:
        from tilebank.query.cohort import select  # a search of everything needs no SQL engine

        selected = select(tiles.snapshot, cohort, where)
        slides, tile_filter = selected.ids, selected.tile_filter
        if slides.is_empty():
            raise QueryError("The selection has no slides. Check its conditions.")
        grids = grids.join(slides, on=Slide.KEY, how="semi", maintain_order="left")
    if grids.is_empty():
        raise QueryError(f"None of the selected slides has {tiles.model} vectors. See `tilebank status`.")
    if len(slides) > len(grids) and len(lacking := slides.join(grids, on=Slide.KEY, how="anti")):
        log.warning(
            f"Not searched, for lack of {tiles.model}: {count(len(lacking), 'slide')} ({listing(lacking['slide_id'])})."
        )
    return grids, tile_filter


def _with_chosen_tiles(tiles: Searcher, grids: pl.DataFrame, chooser: "TileFilter") -> tuple[pl.DataFrame, Chosen]:
    """The grids that have a chosen tile, and which those are."""
    chooser.require_choosable(grids.with_columns(model=pl.lit(tiles.model)), grids["tiling"][0])
    masks = chooser.of_grids(grids)
    keys = {number: key for number, key in zip(grids["number"], masks, strict=True) if masks.any(key)}
    if not keys:
        raise QueryError(f"No {tiles.model} tile that may be searched meets the condition. Loosen it.")
    return grids.filter(pl.col("number").is_in(list(keys))), lambda number: masks[keys[number]]


def _one_tiling(grids: pl.DataFrame, tiling: str | None, what: str) -> pl.DataFrame:
    """The grids of the tiling that was named, or of the only one."""
    names = sorted(set(grids["tiling"]))
    if tiling not in names and (tiling or len(names) > 1):
        raise QueryError(
            f"The tilings of {what} are {listing(names)}, and a search takes one. Choose it with --tiling."
        )
    if len(names) == 1:
        return grids
    chosen = grids.filter(grids["tiling"] == tiling)
    if len(others := grids.join(chosen, on=Slide.KEY, how="anti")):
        log.warning(f"Not searched, for lack of the tiling {tiling}: {listing(others['slide_id'].unique().sort())}.")
    return chosen


def _source(
    tiles: Searcher, searched: pl.DataFrame, slide: str, cohort: str | None, tiling: str | None
) -> dict[str, Any]:
    """The query slide's grid. It may lie outside the cohorts that are searched."""
    grids = tiles.grids.filter(tiles.grids["slide_id"] == slide)
    if cohort is not None:
        grids = grids.filter(cohort=cohort)
    elif len(set(grids["cohort"])) > 1 and slide in searched["slide_id"]:
        grids = searched.filter(slide_id=slide)
    if grids.is_empty():
        known = listing(tiles.grids["slide_id"].unique(maintain_order=True), 3)
        raise QueryError(f"No slide {slide!r} has {tiles.model} vectors. Those that have are {known}.")
    if len(cohorts := sorted(set(grids["cohort"]))) > 1:
        raise QueryError(f"The cohorts {listing(cohorts)} each have a slide {slide}. Say which with --slide-cohort.")
    return _one_tiling(grids, tiling, f"slide {slide}").row(0, named=True)


def _slide_query(tiles: Searcher, grid: dict[str, Any], at: Any) -> tuple[np.ndarray, Any, Any]:
    """The query vector and its x and y: the slide's mean without a place, or its tile `at` a point."""
    if at is None:
        return tiles.vectors(grid["number"]).mean(axis=0), None, None
    if grid["layout"] != "tiles":
        raise QueryError(f"The {tiles.model} rows of slide {grid['slide_id']} have no positions. Leave out --at.")
    xy, edge = tiles.xy(grid["number"]), grid["tile_um"]
    # A corner copied from a result names its own tile, even rounded and among overlapping tiles.
    offsets = np.asarray(at) - xy
    row = int(np.abs(offsets).max(axis=1).argmin())
    if edge and np.abs(offsets[row]).max() > edge / 100:
        row = int(np.abs(offsets - edge / 2).max(axis=1).argmin())
        if np.abs(offsets[row] - edge / 2).max() > edge / 2:
            raise QueryError(
                f"Slide {grid['slide_id']} has no tile at {at[0]:g},{at[1]:g} µm. "
                f"The nearest is at {xy[row, 0]:g},{xy[row, 1]:g}."
            )
    return tiles.vectors(grid["number"], [row])[0], *xy[row]


def _picture(image: Any) -> Any:
    """A file, an array or an image as a square RGB picture."""
    from PIL import Image, ImageOps

    try:
        picture = ImageOps.exif_transpose(Image.open(image)) if isinstance(image, str | os.PathLike) else image
        picture = (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).convert("RGBA")
    except (OSError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        raise InputError(f"The image cannot be read ({error}). Give a PNG or JPEG file of one tile.") from error
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    return ImageOps.fit(picture, (min(picture.size),) * 2)


def _encode(
    picture: Any, model: Model, held: Reference | None, typed: str, encoder: Any, tiling: TilingRule | None
) -> np.ndarray:
    """A picture's vector, from the encoder that made the stored model."""
    from tilebank.models.catalogue import resolve_all
    from tilebank.models.encoder import MEAN_TOKEN
    from tilebank.models.tile.runner import Runner

    advice = f"Name the tile encoder that made {model.model} with --encoder."
    mean_token = str(model.recipe.get("pooling")).startswith(MEAN_TOKEN)
    if not (model.recipe or encoder):
        raise QueryError(f"{model.model} has no recipe, so nothing says how to encode an image for it. {advice}")
    try:
        encoders, _ = resolve_all([encoder or (typed.removesuffix("_mean") if mean_token else typed)])
    except EncoderError as error:
        raise QueryError(f"{error} {advice}") from error
    runner = Runner(encoders, mean_token=mean_token)
    fitting = [o for o in runner.outputs.values() if o.dim == model.dim and model.recipe in ({}, as_json(o.recipe))]
    if not fitting:
        raise QueryError(f"This encoder's recipe or width is not that of {model.model}. {advice}")
    edge = root_of(tiling).rule.get("tile_px", 224) if tiling else 224
    name = fitting[0].name
    if held and (given := reference_of(model.model, runner.reference(name))):
        require_repeated(held, given)
    return runner.encode([np.asarray(picture.resize((edge, edge)))[None]], [name])[name].vectors[0]


def _draw(tiles: Searcher, found: pl.DataFrame, tile: dict[str, Any] | None, image: Any, path: Path) -> None:
    """Draw the query and the tiles that were found in a contact sheet."""
    from tilebank.search.sheet import MAX_TILES, draw_sheet, read_tiles

    def caption(title: str, tile: dict[str, Any]) -> tuple[str, str]:
        place = "" if tile["x"] is None else f" at {tile['x']:.0f},{tile['y']:.0f} µm"
        return title + place, f"{tile['cohort']}: {tile['slide_id']}"

    shown = found.head(MAX_TILES).rows(named=True)
    captions = [caption(f"{rank}. {row['distance']:.3f}", row) for rank, row in enumerate(shown, 1)]
    if tile:
        shown, captions = [tile, *shown], [caption("Query", tile), *captions]
    pictures = read_tiles(tiles.snapshot, shown)
    if image:
        pictures, captions = [image, *pictures], [("Query", ""), *captions]
    draw_sheet(pictures, captions, path)
