"""Whether a slide's tiles are like those that a run learned from.

The training tiles are described by one Gaussian, of their vectors folded to fewer numbers. A slide's distance is
its tiles' median Mahalanobis distance from that. The limit comes from patients who were held out of the Gaussian.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import polars as pl
import xxhash
from safetensors.numpy import load, save
from scipy.special import stdtrit

from tilebank.errors import count, listing
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.runs.folders import DamagedRunError, RunRecord
from tilebank.evaluate.runs.training_run import Run
from tilebank.ingest.encoding.reencoding import spread_rows
from tilebank.output.progress import log
from tilebank.query.bags.gather import SlideTiles

FILE = "training_tiles.safetensors"
COLUMN = "unfamiliarity"
WIDTH = 192
MAX_SLIDES = 400
TILES = 64  # of each slide
MIN_PATIENTS = 5  # fewer set no limit, and their mean would be nearly one patient's own
PARTS = 5
SHRINKAGE = 0.05  # towards equal variances, so that a direction which the sample missed is not infinitely far
WITHIN = 0.98  # the share of the cohort's own new slides that is to stay within the limit


@dataclass(frozen=True)
class TrainingTiles:
    """A Gaussian over folded vectors, and the distance that hardly any held-out slide passed."""

    mean: Rows
    whitening: Rows
    limit: float = 1

    @classmethod
    def of(cls, slides: Sequence[Rows], patients: Rows) -> Self | None:
        """Describe some tiles of each slide. It is None for too few patients, or tiles that are all alike."""
        numbers = np.unique(patients, return_inverse=True)[1]
        if (known := numbers.max() + 1) < MIN_PATIENTS:
            return None
        distances = []
        for part in range(PARTS):
            others = cls._fitted([tiles for tiles, n in zip(slides, numbers, strict=True) if n % PARTS != part])
            if others is None:
                return None
            distances += [others.distance(tiles) for tiles, n in zip(slides, numbers, strict=True) if n % PARTS == part]
        logs = np.log(np.maximum(distances, np.finfo(float).tiny))
        # A few patients show no tail, so the limit is at least the end of a log-normal prediction interval.
        spread = logs.std(ddof=1) * np.sqrt(1 + 1 / known)
        limit = np.exp(max(np.quantile(logs, WITHIN), logs.mean() + stdtrit(known - 1, WITHIN) * spread))
        whole = cls._fitted(slides)
        return whole and cls(whole.mean, whole.whitening, float(limit))

    @classmethod
    def _fitted(cls, slides: Sequence[Rows]) -> Self | None:
        tiles = np.concatenate(slides)
        mean = tiles.mean(0)
        tiles -= mean
        variances, axes = np.linalg.eigh(tiles.T @ tiles / len(tiles))
        if not 0 < variances.mean() < np.inf:
            return None
        return cls(mean, axes / np.sqrt(variances.clip(0) + SHRINKAGE * variances.mean()))

    def distance(self, tiles: Rows) -> float:
        """A slide's distance, as a multiple of the limit."""
        return float(np.median(np.linalg.norm((tiles - self.mean) @ self.whitening, axis=1))) / self.limit


def write(run: Run, experiment: Experiment, earlier: RunRecord | None) -> None:
    """Add the description of its training tiles to a run. `earlier` is what the folder held before, if anything."""
    if earlier and earlier.get("fingerprint") == run.record["fingerprint"] and FILE in earlier.get("files", {}):
        with suppress(DamagedRunError):
            return run.write({FILE: Run(run.path, earlier).read(FILE)})
    samples = experiment.samples
    bags = np.unique(np.concatenate([rows for fold in experiment.folds for rows in (fold.train, fold.validation)]))
    slides = [(slide, samples.groups[bag]) for bag in bags.astype(int) for slide in samples.bags().pieces[bag]]
    slides = [slides[at] for at in spread_rows(len(slides), MAX_SLIDES)]
    tiles = TrainingTiles.of([_some_tiles(slide) for slide, _ in slides], np.array([group for _, group in slides]))
    if tiles:
        arrays = {"mean": tiles.mean, "whitening": tiles.whitening, "limit": np.array([tiles.limit])}
        run.write({FILE: save({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()})})


def with_distances(table: pl.DataFrame, run: Run, samples: Samples) -> pl.DataFrame:
    """Add the distance of each sample's farthest slide, where 1 is the limit. Slides that pass it are named."""
    if FILE not in run.hashes:
        log.info(
            "Whether these slides are like the training slides was not checked: the run keeps no description of "
            f"them. Repeating its `train` command adds one, if it has {MIN_PATIENTS} patients or more."
        )
        return table
    arrays = load(run.read(FILE))
    tiles = TrainingTiles(arrays["mean"], arrays["whitening"], float(arrays["limit"][0]))
    bags = [{s.slide_id: tiles.distance(_some_tiles(s)) for s in bag} for bag in samples.bags().pieces]
    if far := sorted((-distance, name) for bag in bags for name, distance in bag.items() if distance > 1):
        names = listing(f"{name} ({-distance:.2f})" for distance, name in far)
        log.warning(
            f"The tiles of {count(len(far), 'slide')} of {sum(map(len, bags)):,} lie far from everything that the run "
            f"was trained on, as those of another tissue, stain or scanner do: {names}. Do not rely on a score whose "
            f"{COLUMN} is over 1."
        )
    return table.with_columns(pl.Series(COLUMN, [max(bag.values()) for bag in bags]).round(3))


def _some_tiles(slide: SlideTiles) -> Rows:
    """Evenly spread tiles of a slide, folded."""
    rows = spread_rows(slide.tiles, TILES)
    parts = [np.empty((len(rows), array.ref.dim), array.ref.dtype) for array in slide.vectors]
    for array, part in zip(slide.vectors, parts, strict=True):
        array.read_into(part, rows)
    return folded(np.hstack(parts))


def folded(vectors: Rows) -> Rows:
    """Vectors of at most WIDTH numbers: sums of their own with fixed, random signs, which keep distances roughly."""
    if vectors.shape[1] <= WIDTH:
        return vectors.astype(np.float64)
    signed = np.pad(vectors * _signs(vectors.shape[1]), ((0, 0), (0, -vectors.shape[1] % WIDTH)))
    return signed.reshape(len(vectors), -1, WIDTH).sum(1, dtype=np.float64)


@cache
def _signs(dim: int) -> Rows:
    return np.array([xxhash.xxh3_64_intdigest(str(place).encode()) % 2 * 2 - 1 for place in range(dim)], np.float32)
