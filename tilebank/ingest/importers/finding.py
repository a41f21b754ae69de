"""Finding the feature files under some paths, and choosing one set of them."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tilebank.errors import InputError, count, listing
from tilebank.ingest.importers import hdf5, lazyslide, parquet, tensors
from tilebank.ingest.importers.failures import noting
from tilebank.ingest.importers.features import Features
from tilebank.names import model_name
from tilebank.progress import log, progress

READERS: dict[str, Callable[[Path], list[Features]]] = {
    **dict.fromkeys((".h5", ".hdf5"), hdf5.describe),
    **dict.fromkeys((".pt", ".npz"), tensors.describe),
    **dict.fromkeys((".zarr", ".zarr.zip"), lazyslide.describe),
    ".parquet": parquet.describe,
}


def find_features(paths: Iterable[Path], failures: dict[str, str]) -> list[Features]:
    found = []
    for path in progress(list({path.resolve(): path for top in paths for path in _walk(top)}.values()), unit="file"):
        with noting(failures, str(path)):
            found += next(read for end, read in READERS.items() if path.name.lower().endswith(end))(path)
    return found


def _walk(top: Path) -> Iterator[Path]:
    def is_candidate(name: str) -> bool:
        return name.lower().endswith(tuple(READERS)) and not name.startswith("._")  # macOS leaves those on copies

    if not top.exists():
        raise InputError(f"{top} does not exist. Check the path.")
    if is_candidate(top.name):
        yield top
        return
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        seen.add(Path(folder).resolve())
        yield from (Path(folder, name) for name in sorted(names + folders) if is_candidate(name))
        folders[:] = sorted(n for n in folders if not is_candidate(n) and Path(folder, n).resolve() not in seen)


def choose(found: list[Features], model: str, encoder: str | None) -> list[Features]:
    """One file a slide, all of one encoder and one kind, as a tool's output folder often holds more."""
    encoders = sorted({features.encoder for features in found} - {""})
    named = [f for f in found if f.encoder and model_name(f.encoder) == model_name(encoder or model)]
    if encoder and not named:
        raise InputError(f"No file is of the encoder {encoder!r}. The files name {listing(encoders)}.")
    pool = named if encoder or (named and len(encoders) > 1) else found
    filled = {features.kind for features in pool if features.dim != 0}
    kind = next((kind for kind in ("tiles", "slide", "patient") if kind in filled), "tiles")
    pool = [features for features in pool if features.kind == kind]
    if len(encoders := sorted({features.encoder for features in pool} - {""})) > 1:
        raise InputError(f"The files are of several encoders: {listing(encoders)}. Choose one with --encoder.")
    chosen: dict[str, Features] = {}
    for features in sorted(pool, key=_is_bare):
        first = chosen.setdefault(features.path.stem if features.tool == "clam" else features.name, features)
        if first is not features and _is_bare(first) == _is_bare(features):
            raise InputError(
                f"{first.path} and {features.path} are both features of {features.name}. "
                "Import one folder at a time, each under its own --model or --cohort."
            )
    ids = set(map(id, pool))
    if others := [features for features in found if id(features) not in ids]:
        folders = listing(dict.fromkeys(features.path.parent for features in others), 3)
        log.info(f"Passing over {count(len(others), 'file')} of another encoder or level, in {folders}.")
    return list(chosen.values())


def _is_bare(features: Features) -> bool:
    """CLAM saves each slide twice: as .h5, and as a tensor without positions."""
    return features.tool == "clam" and features.path.suffix.lower() == ".pt"
