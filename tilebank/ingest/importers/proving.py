"""Proving which encoder made some feature files, by cutting and encoding a few of their tiles again."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xxhash
from PIL import Image

from tilebank.errors import ConflictError, EncoderError, InputError, count, listing
from tilebank.ingest.encoding.reencoding import cosines, encode_again, spread_rows, tiles_at
from tilebank.ingest.importers import placing
from tilebank.ingest.importers.failures import recording_failure
from tilebank.ingest.importers.planning import ImportJob
from tilebank.ingest.tiling import Tiling
from tilebank.models.catalogue import resolve
from tilebank.models.encoder import Encoder
from tilebank.models.tile.runner import Runner
from tilebank.output.progress import log
from tilebank.store.write.entries import Embedding, as_json

SLIDES = 4  # of each tiling
TILES = 16  # of each slide
MIN_TILES = 4
MAX_SLIDES_OPENED = 20
# Medians on real files of six tools: 0.972 or more with the right ResNet, 0.953 at most with its weights but other
# statistics, and under 0.4 with other weights.
MIN_COSINE = 0.96
# Some encoders give any two tiles a high cosine, so what sets the tiles apart must agree too. Right ones have 0.9.
MIN_CENTRED_COSINE = 0.7
MAX_LENGTH_RATIO = 1.2


class UnprovableError(InputError):
    """Nothing shows whether the encoder is the right one."""


@dataclass(frozen=True)
class Proof:
    encoder: str
    recipe: str  # a hash of its weights and preprocessing


@dataclass(frozen=True)
class _Sample:
    job: ImportJob
    vectors: np.ndarray
    tiles: np.ndarray


def prove(spec: str, jobs: Sequence[ImportJob]) -> Proof:
    """Encode some tiles again, and raise a ConflictError unless that repeats the vectors of every slide tried."""
    if unplaced := [job.features.label for job in jobs if not job.scale.um_per_unit or not job.scale.tile_um]:
        raise UnprovableError(
            f"Files without the positions and the size of their tiles cannot be proven: {listing(unplaced, 3)}."
        )
    try:
        encoder = resolve(spec)
        if not isinstance(encoder, Encoder):
            raise UnprovableError(f"{encoder.name} is a slide encoder, and only a tile encoder can be proven.")
        samples = _samples(jobs, encoder.least_px or encoder.tile_px or 224)
        runner = _runner(encoder, samples[0].vectors.shape[1])
        found = [_compare(runner, encoder.name, sample) for sample in samples]
    except EncoderError as error:
        raise UnprovableError(f"The encoder cannot be proven. {error}") from error
    paired = np.concatenate(found)
    log.info(
        f"The encoder {encoder.name} is proven on {count(len(paired), 'tile')} of {count(len(found), 'slide')}: "
        f"the median cosine is {np.median(paired):.3f}, and the lowest {paired.min():.3f}."
    )
    recipes = json.dumps([as_json(output.recipe) for output in runner.outputs.values()])
    return Proof(encoder.name, xxhash.xxh3_64_hexdigest(recipes.encode()))


def _runner(encoder: Encoder, width: int) -> Runner:
    """A runner for vectors of this width.

    Other tools put a ViT's mean patch token after its class token, which doubles the width.
    """
    runner = Runner([encoder], compile=False)
    if width == 2 * runner.outputs[encoder.name].dim:
        return Runner([encoder], mean_token=True, compile=False)
    return runner


def _samples(jobs: Sequence[ImportJob], edge: int) -> list[_Sample]:
    """Some slides of each tiling and tool, spread over them."""
    groups = defaultdict(list)
    causes: dict[str, str] = {}
    for job in jobs:
        if job.original:
            groups[job.tiling.tiling, job.features.tool].append(job)
    samples = [sample for group in groups.values() for sample in islice(_readable(group, edge, causes), SLIDES)]
    if not samples:
        cause = next((f"{label}: {cause}" for label, cause in causes.items()), "--slides has none of their slides.")
        raise UnprovableError(f"No tiles can be cut again, so the encoder cannot be proven. {cause}")
    return samples


def _readable(jobs: Sequence[ImportJob], edge: int, causes: dict[str, str]) -> Iterator[_Sample]:
    for number in dict.fromkeys([*spread_rows(len(jobs), SLIDES), *spread_rows(len(jobs), MAX_SLIDES_OPENED)]):
        sample = None
        with recording_failure(causes, jobs[number].features.label):
            sample = _sample(jobs[number], edge)
        if sample:
            yield sample


def _sample(job: ImportJob, edge: int) -> _Sample:
    assert job.original and job.scale.tile_um
    vectors = job.features.vectors()
    if vectors.ndim != 2 or len(vectors) < MIN_TILES:
        raise InputError(f"It has fewer than {MIN_TILES} tiles.")
    xy = placing.entry_of(job.features, job.scale, job.slide, Embedding("", vectors), job.tiling).xy
    job.require_inside_slide(xy)
    rows = spread_rows(len(vectors), TILES)
    if not np.isfinite(vectors[rows]).all() or not np.isfinite(xy[rows]).all():
        raise InputError("It holds NaN or infinity.")
    if job.mpp:  # the encoder enlarges a tile that the slide cannot give sharp
        edge = min(edge, max(16, round(job.scale.tile_um / job.mpp)))
    tiles = tiles_at(job.original.file, job.mpp, Tiling(job.scale.tile_um, edge, "none"), xy[rows])
    return _Sample(job, vectors[rows].astype(np.float64), tiles)


def _compare(runner: Runner, name: str, sample: _Sample) -> np.ndarray:
    """Each tile's cosine, if they show that this encoder made the vectors."""
    given = sample.vectors
    refusal = f"The encoder {name} did not make {sample.job.features.label}"
    if (width := sum(output.dim for output in runner.outputs.values())) != given.shape[1]:
        raise ConflictError(f"{refusal}: it gives {width:,} values, not {given.shape[1]:,}. Nothing was stored.")
    versions = [sample.tiles]
    if sample.job.features.tool == "stamp1":  # it may have cut them from its cached JPEG, and does not say
        versions.append(np.stack([_as_jpeg(tile) for tile in sample.tiles]))
    encoded = [np.hstack([encode_again(runner, output, tiles) for output in runner.outputs]) for tiles in versions]
    again = max(encoded, key=lambda vectors: np.median(cosines(given, vectors).diagonal()))
    paired = cosines(given, again).diagonal()
    centred = np.median(cosines(given - given.mean(axis=0), again - again.mean(axis=0)).diagonal())
    if np.median(paired) < MIN_COSINE or centred < MIN_CENTRED_COSINE:
        is_near = centred >= MIN_CENTRED_COSINE
        cause = "The weights may be right, and the tiles prepared otherwise. " if is_near else ""
        raise ConflictError(
            f"{refusal}: {len(paired)} tiles that were encoded again have a median cosine of {np.median(paired):.3f} "
            f"({paired.min():.3f} to {paired.max():.3f}), and of {centred:.3f} about their mean. A proof needs "
            f"{MIN_COSINE} and {MIN_CENTRED_COSINE}. {cause}Nothing was stored. Check the encoder, the slides and "
            "the tile size, or leave out --encoder."
        )
    ratio = np.linalg.norm(given) / np.linalg.norm(again)
    if not 1 / MAX_LENGTH_RATIO < ratio < MAX_LENGTH_RATIO:
        raise ConflictError(
            f"{refusal} as it is: the median cosine is {np.median(paired):.3f}, but the vectors were scaled by "
            f"{ratio:.3g}. Nothing was stored. Leave out --encoder to import them."
        )
    return paired


def _as_jpeg(tile: np.ndarray) -> np.ndarray:
    compressed = io.BytesIO()
    Image.fromarray(tile).save(compressed, "JPEG")
    return np.asarray(Image.open(compressed))
