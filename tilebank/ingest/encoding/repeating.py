"""Checking that an encoder repeats a stored model's vectors, before it adds to them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import ConflictError, MissingDataError, SlideError
from tilebank.ingest.encoding.reencoding import TIMEOUT_S, spread_rows
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.ingest.tiling import Tiling
from tilebank.models.tile.runner import Runner
from tilebank.output.progress import log
from tilebank.store.records import Grid, Reference, Slide, TilingRule, Vectors
from tilebank.store.references import difference, reference_of, require_repeated
from tilebank.store.snapshot import Snapshot

TILES = 4
SLIDES = 3
MAX_SLIDES_OPENED = 20
# How far a stored vector may lie from the plain network's, by the coarsest precision that computed any of its slide's.
MAX_DIFFERENCE = {"int8": 0.1, "bfloat16": 0.1, "float16": 0.04, "float32": 0.01}


def require_repeatable(
    snapshot: Snapshot, runner: Runner, models: Iterable[str], files: Sequence[SlideFile] = ()
) -> None:
    """Check each stored model by its drawn tiles or, if it has none, by its own. `files` may be slides that moved."""
    for model in sorted(snapshot.models.keys() & set(models)):
        given = reference_of(model, runner.reference(model))
        held = snapshot.get(Reference, model)
        if given and held:
            require_repeated(held, given)
        elif given:
            _check_own_tiles(snapshot, runner, model, files)


def repeats(stored: NDArray, again: NDArray, vectors: Vectors) -> bool:
    """Whether some rows that were computed again are those of the stored `vectors`, as far as their precision goes."""
    precision = str(vectors.provenance.get("precision", "float16"))
    most = next((most for name, most in MAX_DIFFERENCE.items() if name in precision), MAX_DIFFERENCE["float16"])
    return bool(np.median(difference(stored, again)) <= most)


def not_repeated(model: str, slide_id: str, stored: NDArray, again: NDArray) -> ConflictError:
    """The error for an encoder whose vectors differ from the stored ones."""
    return ConflictError(
        f"The encoder does not repeat the stored vectors of the model {model!r}: with the same weights, those of slide "
        f"{slide_id} differ by {np.median(difference(stored, again)):.1%}. Its code, or that of a library such as "
        "timm, must have changed. Go back to that code, or use another name."
    )


def _check_own_tiles(snapshot: Snapshot, runner: Runner, model: str, files: Sequence[SlideFile]) -> None:
    """Encode a few stored tiles again, and raise if their vectors differ. One slide that repeats is enough."""
    failure = None
    with closing(ReaderPool(1, TIMEOUT_S)) as readers:
        for vectors, stored, tiles in islice(_stored_tiles(snapshot, readers, model, files), SLIDES):
            again = runner.plain_vectors(model, tiles)
            if repeats(stored, again, vectors):
                return
            failure = failure or not_repeated(model, vectors.slide_id, stored, again)
    if failure:
        raise failure
    log.warning(
        f"None of the slides of {model} can be reached, so nothing shows that its encoder's code is unchanged. "
        "From now on, drawn tiles will."
    )


def _stored_tiles(
    snapshot: Snapshot, readers: ReaderPool, model: str, files: Sequence[SlideFile]
) -> Iterator[tuple[Vectors, NDArray, NDArray]]:
    """For each slide that can be reached: the model's record, a few of its rows, and their tiles."""
    for vectors, slide, tiling, file in islice(_candidates(snapshot, readers, model, files), MAX_SLIDES_OPENED):
        grid = snapshot.get(Grid, *vectors.key[:3], vectors.grid)
        if not grid or grid.layout != "tiles" or next(readers.fingerprints([file])) != slide.fingerprint:
            continue
        if next(readers.misread([(file, slide.mpp, [tiling])])) != []:
            continue
        with suppress(SlideError, MissingDataError):
            rows = spread_rows(grid.rows, TILES)
            tiles = readers.tiles_at(file, slide.mpp, tiling, snapshot.read(grid)[rows])
            yield vectors, snapshot.read(vectors)[rows], tiles


def _candidates(
    snapshot: Snapshot, readers: ReaderPool, model: str, files: Sequence[SlideFile]
) -> Iterator[tuple[Vectors, Slide, Tiling, SlideFile]]:
    """The model's vectors that an ingest cut from a slide file, with a file that may be that one."""
    tilings = {rule.tiling: tiling for rule in snapshot.find(TilingRule) if (tiling := Tiling.from_rule(rule.rule))}
    slides = {slide.key: slide for slide in snapshot.find(Slide)}
    named = {file.slide_id: file for file in files}
    for vectors in snapshot.find(Vectors, model=model, tiling=tilings.keys()):
        slide = slides[vectors.key[:2]]
        if slide.slide_id in named:
            yield vectors, slide, tilings[vectors.tiling], named[slide.slide_id]
        elif slide.path and Path(slide.path).is_file():
            with suppress(SlideError):
                for file in readers.find([Path(slide.path)]):
                    yield vectors, slide, tilings[vectors.tiling], file
