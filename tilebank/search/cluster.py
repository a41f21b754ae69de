"""`cluster`: tissue types as a tile column. Centres are fitted on a sample, and every tile goes to the nearest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from tilebank.errors import ConflictError, InputError, QueryError, count, listing
from tilebank.names import identifier, split_names
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query.bags.gather import Array, SlideTiles
from tilebank.query.bags.matrices import TileMatrix
from tilebank.query.bags.scanning import map_tiles
from tilebank.query.cohort import Cohort, select, version_to_read
from tilebank.query.labels.catalog import PATIENT, SLIDE
from tilebank.query.model_columns import grids_of, require_replaceable, store_column
from tilebank.search import kmeans
from tilebank.search.options import CLUSTERS, ClusterOptions
from tilebank.search.samples import Sample, draw_typical, with_vectors
from tilebank.store.bank import Bank
from tilebank.store.records import Computation, TileColumns, Vectors
from tilebank.store.scales import require_one_scale
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import without_paths
from tilebank.store.write.tile_columns import group_of, read_blob

COMMAND = "cluster"
REFIT = "Give another --column, or --refit to find its clusters anew."


@dataclass(frozen=True, eq=False)
class Clustering:
    """Centres, and the `fit` that found them: its `id`, models, tiling, `k`, seed, selection and store version."""

    centres: Array
    fit: dict[str, Any]
    learned_from: list[str]  # the cohorts in which `forget` takes the centres with it


@takes(ClusterOptions)
def cluster(bank: Bank, options: ClusterOptions) -> pl.DataFrame:
    """Find `k` kinds of tiles by k-means, and store each tile's as a column of whole numbers from 0, commonest first.

    The centres stay in the store. A later call with that `column` assigns its slides to them, unless it is to `refit`.
    A fit draws typical tiles in `sheet`, by default clusters-COLUMN.png. Returns the size of each cluster.
    """
    snapshot, name = version_to_read(bank, options.cohort), identifier(options.column)
    everyone = select(snapshot, options.cohort, options.where)
    made = [each for each in bank.snapshot.find(Computation, name=name) if each.made_by.get("command") == COMMAND]
    earlier = None if options.refit else _earlier_fit(snapshot, made, options)
    chosen, tiles = with_vectors(everyone, options.model, options.tiling or (earlier and earlier["tiling"]) or None)
    cohorts = sorted({slide.cohort for slide in tiles.pieces})
    require_replaceable(bank, name, cohorts, COMMAND)
    if options.refit and (others := [each.cohort for each in made if each.cohort not in cohorts]):
        raise ConflictError(
            f"{name} is also a column of {listing(others)}, where its numbers would keep their old meaning. "
            f"Refit with --cohort {'+'.join(sorted({*cohorts, *others}))}, or give another --column."
        )

    selection = {"cohorts": cohorts, "selection": list(everyone.steps), "version": snapshot.version}
    sample = Sample.of(tiles.pieces, options.seed or 0) if earlier is None or options.sheet else None
    if earlier is None:
        assert sample is not None
        clustering = _fitted(snapshot, sample, tiles, options, selection)
    else:
        clustering = _kept(bank.snapshot, made, chosen, tiles, earlier)
    if sample is not None:  # first, so that a sheet which cannot be written changes nothing
        sheet = Path(options.sheet or f"clusters-{name}.png").expanduser()
        draw_typical(snapshot, sample, tiles.tiling, clustering.centres, name, sheet)
        del sample

    k, nearest = len(clustering.centres), kmeans.nearest_to(clustering.centres)
    is_current = earlier is not None and snapshot.version == bank.snapshot.version
    sizes = _assigned(snapshot, chosen, tiles, name, k) if is_current else {}
    waiting = [slide for slide in tiles.pieces if slide[:3] not in sizes]

    def assign(slide: SlideTiles) -> pa.Table:
        numbers = map_tiles(slide, nearest)
        sizes[slide[:3]] = np.bincount(numbers, minlength=k)
        return pa.table({name: numbers})

    if waiting:
        grids, blobs = grids_of(snapshot, waiting, tiles.tiling), {"centres": clustering.centres.tobytes()}
        made_by = {"command": COMMAND, "fit": clustering.fit, "learned_from": clustering.learned_from} | selection
        store_column(bank, name, cohorts, waiting, grids, assign, made_by, blobs=blobs, keep_others=earlier is not None)
    done = f"{count(sum(slide.tiles for slide in waiting), 'tile')} of {count(len(waiting), 'slide')}"
    if earlier is None:
        log.info(f"Stored {name} for {done}, in {count(k, 'cluster')}.")
    elif not waiting:
        log.info(f"Every selected tile has its {name} already. --refit finds new centres.")
    else:
        log.info(f"Assigned {done} to the {k} centres that {name} has. --refit finds new ones.")
    log.info(f"Each patient's composition: select cohort, patient_id, {name}, count(*) from tiles group by 1, 2, 3")
    return _summary(name, sizes)


def _recipes(snapshot: Snapshot, models: tuple[str, ...]) -> list[dict[str, Any]]:
    return [{"model": m.model, "dim": m.dim, "recipe": without_paths(m.recipe)} for m in map(snapshot.model, models)]


def _fitted(
    snapshot: Snapshot, sample: Sample, tiles: TileMatrix, options: ClusterOptions, selection: dict[str, Any]
) -> Clustering:
    k, seed = options.k or CLUSTERS, options.seed or 0
    if len(tiles) < k:
        raise InputError(f"{count(len(tiles), 'tile')} cannot form {k} clusters. Lower -k, or select more.")
    centres = kmeans.fit(sample.vectors, k, seed)
    if len(centres) < k:
        raise InputError(f"The tiles are so alike that they form only {count(len(centres), 'cluster')}. Lower -k.")
    fit = {"id": xxhash.xxh3_64_hexdigest(centres.tobytes()), "k": k, "seed": seed, "tiling": tiles.tiling}
    return Clustering(centres, fit | {"models": _recipes(snapshot, tiles.models)} | selection, selection["cohorts"])


def _earlier_fit(snapshot: Snapshot, made: list[Computation], options: ClusterOptions) -> dict[str, Any] | None:
    """The fit that gave the column its meaning, if there is one. Options that contradict it are refused."""
    if not made:
        return None
    name, fit = made[0].name, made[0].made_by["fit"]
    if any(each.made_by["fit"]["id"] != fit["id"] for each in made):
        raise ConflictError(f"{name} has other centres in each of {listing(each.cohort for each in made)}. {REFIT}")
    recipes = _recipes(snapshot, split_names(options.model))
    models = ["+".join(each["model"] for each in listed) for listed in (fit["models"], recipes)]
    terms = [("--model", *models), ("-k", fit["k"], options.k), ("--seed", fit["seed"], options.seed)]
    for flag, then, now in (*terms, ("--tiling", fit["tiling"], options.tiling)):
        if now is not None and now != then:
            raise ConflictError(f"{name} was made with {flag} {then}, not {now}. {REFIT}")
    if recipes != fit["models"]:
        raise ConflictError(f"{name} was made with another recipe of {models[0]}. {REFIT}")
    return fit


def _kept(
    snapshot: Snapshot, made: list[Computation], chosen: Cohort, tiles: TileMatrix, fit: dict[str, Any]
) -> Clustering:
    """The column's centres. Once `forget` has erased them, they are its clusters' means."""
    name, cohorts = made[0].name, [each.cohort for each in made]
    holders = snapshot.table(TileColumns).filter(pl.col("cohort").is_in(cohorts), name=group_of(name)).select(SLIDE)
    require_one_scale(snapshot, pl.concat([holders, chosen.ids.select(SLIDE)]), tiles.models, tiles.tiling)
    for each in made:
        if content := read_blob(snapshot, each.cohort, name, "centres"):
            centres = np.frombuffer(content, np.float32).reshape(fit["k"], -1)
            return Clustering(centres, fit, each.made_by["learned_from"])
    try:
        held = select(snapshot, holders).having(tiles.models, tiles.tiling)
        assigned = held.tiles(tiles.models, where=f'"{name}" is not null', tiling=tiles.tiling)
    except QueryError:
        raise ConflictError(f"{name} has lost its centres, and the vectors that they came from. {REFIT}") from None
    sample = Sample.of(assigned.pieces, fit["seed"])
    numbers = pl.concat(assigned.read_labels(slide, [name]) for slide in sample.slides)[name].to_numpy()
    log.info(f"`forget` erased the centres of {name}, so they are now the means of its tiles.")
    return Clustering(kmeans.means(sample.vectors, numbers, fit["k"]), fit, cohorts)


def _assigned(snapshot: Snapshot, chosen: Cohort, tiles: TileMatrix, name: str, k: int) -> dict[Any, Array]:
    """The size of each cluster in the slides that need no work: every tile is chosen, and has a current number."""
    if name not in chosen.catalog.names("tile"):
        return {}
    written = snapshot.table(TileColumns).filter(name=group_of(name)).select(*SLIDE, "grid", written="version")
    vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(tiles.models)).join(written, on=[*SLIDE, "grid"])
    current = set(vectors.filter((pl.col("version") <= pl.col("written")).all().over(SLIDE))[SLIDE].rows())
    slides = (slide for slide in tiles.pieces if slide.xy.rows is None and (slide.cohort, slide.slide_id) in current)
    columns = ((slide[:3], tiles.read_labels(slide, [name])[name]) for slide in slides)
    return {ids: np.bincount(numbers.to_numpy(), minlength=k) for ids, numbers in columns if not numbers.has_nulls()}


def _summary(name: str, sizes: dict[Any, Array]) -> pl.DataFrame:
    """A row for each cluster, from the sizes that it has in each slide."""
    by_patient: dict[tuple[str, ...], Array] = {}
    for ids, own in sizes.items():
        by_patient[ids[: len(PATIENT)]] = by_patient.get(ids[: len(PATIENT)], 0) + own
    counts = np.array(list(by_patient.values()))
    totals = counts.sum(0)
    shares = (totals / totals.sum()).round(4)
    columns = {"tiles": totals, "share": shares, "patients": np.count_nonzero(counts, 0)}
    return pl.DataFrame({name if name not in columns else "cluster": np.arange(len(totals))} | columns)
