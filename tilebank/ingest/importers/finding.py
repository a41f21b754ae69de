"""Finding the feature files under some paths, and choosing one set of them."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilebank.errors import InputError, count, listing
from tilebank.ingest.importers.failures import recording_failure
from tilebank.ingest.importers.formats import (
    archives,
    arrays,
    hdf5,
    lazyslide,
    matrices,
    matrix_tables,
    parquet,
    tensors,
)
from tilebank.ingest.importers.formats.features import Features
from tilebank.ingest.importers.formats.hdf5_text import text_reader
from tilebank.names import model_name
from tilebank.output.files import scratch_in
from tilebank.output.progress import log, progress
from tilebank.walk import walk

Readers = Mapping[str, Callable[[Path], list[Features]]]  # by the end of a file's name

# Beside a tool's files, these are its notes, or what its files were unpacked from.
ARRAYS: Readers = {".npy": arrays.describe}
TABLES: Readers = {
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz", ".csv.zip"), matrix_tables.describe_text),
    ".parquet": matrix_tables.describe_parquet,
}
PICKLES: Readers = dict.fromkeys((".pkl", ".pickle"), matrices.refuse_pickle)


def find_features(paths: Iterable[Path], failures: dict[str, str], stack: ExitStack) -> list[Features]:
    """The features under some paths. Those from archives can be read until `stack` closes."""
    child = text_reader()
    stack.callback(child.stop)
    tools: Readers = {
        **dict.fromkeys((".h5", ".hdf5"), partial(hdf5.describe, child=child)),
        **dict.fromkeys((".pt", ".npz"), tensors.describe),
        **dict.fromkeys((".zarr", ".zarr.zip"), lazyslide.describe),
        ".parquet": parquet.describe,
    }
    packed: Readers = dict.fromkeys(archives.ARCHIVES, partial(_unpacked, tools=tools, failures=failures, stack=stack))
    found: dict[Path, list[Features]] = {}
    for top in paths:
        if not top.exists():
            raise InputError(f"{top} does not exist. Check the path.")
        found |= _first_kind(top, (tools, ARRAYS, TABLES, packed, PICKLES), failures)
    return [features for of_file in found.values() for features in of_file]


def _first_kind(top: Path, kinds: Iterable[Readers], failures: dict[str, str]) -> dict[Path, list[Features]]:
    """The features of each file, for the first kind of file that has any or that fails."""
    for readers in kinds:
        found = {}
        failed = len(failures)
        candidates = {path.resolve(): path for path in _candidates(top, tuple(readers))}
        for real, path in progress(candidates.items(), unit="file"):
            with recording_failure(failures, str(path)):
                found[real] = next(read for end, read in readers.items() if path.name.lower().endswith(end))(path)
        if any(found.values()) or len(failures) > failed:
            return found
    return {}


def _unpacked(archive: Path, tools: Readers, failures: dict[str, str], stack: ExitStack) -> list[Features]:
    """Unpack an archive into a scratch folder, and describe the features in it."""
    # Two levels down, since readers look that far up for a file's companions.
    folder = stack.enter_context(scratch_in(Path(tempfile.gettempdir()), 0o700)) / "archive" / "files"
    archives.unpack(archive, folder)
    inside: dict[str, str] = {}
    found = _first_kind(folder, (tools, ARRAYS, TABLES, PICKLES), inside)

    def shown(text: object) -> str:
        return str(text).replace(str(folder), str(archive))

    failures |= {shown(label): shown(cause) for label, cause in inside.items()}
    return [
        replace(features, shown=shown(features.path), digest=features.digest or archives.digest(features.path))
        for of_file in found.values()
        for features in of_file
    ]


def _candidates(top: Path, ends: tuple[str, ...]) -> Iterator[Path]:
    """The files whose names end so, and the folders too, since a zarr store is one."""
    if top.name.lower().endswith(ends):
        yield top
    elif top.is_dir():
        for folder, folders, files in walk(top):
            found = {entry.name for entry in (*folders, *files) if entry.name.lower().endswith(ends)}
            yield from (folder / name for name in sorted(found))
            folders[:] = [child for child in folders if child.name not in found]


def names_encoder(features: Features, spec: str) -> bool:
    """Whether a file calls its encoder what `NAME[=ENCODER][@WEIGHTS]` does."""
    return bool(features.encoder) and model_name(features.encoder) in map(model_name, (spec, re.split("[=@]", spec)[0]))


def choose(found: list[Features], model: str, encoder: str | None, can_prove: bool) -> list[Features]:
    """Choose one file a slide, all of one encoder and one kind, as a tool's output folder often holds more."""
    encoders = sorted({features.encoder for features in found} - {""})
    asked = [features for features in found if encoder and names_encoder(features, encoder)]
    if encoder and not asked and not can_prove:
        raise InputError(
            f"No file is of the encoder {encoder!r}. The files name {listing(encoders)}. "
            "To prove that it made them, add --slides."
        )
    like_model = [features for features in found if len(encoders) > 1 and names_encoder(features, model)]
    pool = asked or like_model or found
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
                f"{first.label} and {features.label} are both features of {features.name}. "
                "Import one folder at a time, each under its own --model or --cohort."
            )
    ids = set(map(id, pool))
    if others := [features for features in found if id(features) not in ids]:
        folders = listing(dict.fromkeys(Path(features.shown or features.path).parent for features in others), 3)
        log.info(f"Passing over {count(len(others), 'file')} of another encoder or level, in {folders}.")
    return list(chosen.values())


def _is_bare(features: Features) -> bool:
    """Whether a file is the tensor without positions that CLAM saves beside each slide's .h5."""
    return features.tool == "clam" and features.path.suffix.lower() == ".pt"
