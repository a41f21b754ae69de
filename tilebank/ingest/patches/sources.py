"""The patches in folders, archives and HDF5 arrays: their names, and their pixels on demand."""

import gzip
import io
import os
import re
import shutil
import tarfile
import tempfile
import threading
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from PIL import Image

from tilebank.errors import InputError, listing
from tilebank.names import Paths, as_paths
from tilebank.walk import walk

IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
TARS = (".tar", ".tar.gz", ".tgz")
ARRAYS = (".h5", ".hdf5", ".h5.gz")
MAX_PIXELS = 8192 * 8192  # of one patch
MAX_BYTES = 1 << 28  # of one patch
FINGERPRINT_SAMPLES = 16
UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


@dataclass(frozen=True, slots=True)
class Patch:
    """One image of a patch set, read on demand.

    `fetch(key)` gives a file's bytes or an array's pixels. `label` and `section` are what its source implies.
    """

    name: str
    size: int
    fetch: Callable[[Any], Any]
    key: Any
    label: str | None = None
    section: str | None = None

    def pixels(self, edge: int) -> np.ndarray:
        """Read and resize the patch as eva does: the shorter side to `edge`, bilinear, antialiased, the centre."""
        if self.size > MAX_BYTES:
            raise ValueError(f"over {MAX_BYTES >> 20} MiB; ingest it as a slide")
        content = self.fetch(self.key)
        try:
            image = Image.open(io.BytesIO(content)) if isinstance(content, bytes) else Image.fromarray(content)
        except (Image.UnidentifiedImageError, Image.DecompressionBombError, SyntaxError):
            raise ValueError("not an image of a patch's size") from None
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width:,} x {image.height:,} px; ingest it as a slide")
        if image.mode.startswith(("I", "F")):
            raise ValueError("more than 8 bits a channel")
        scaled = [side * edge // min(image.size) for side in image.size]
        corner = [round((side - edge) / 2) for side in scaled]
        box: Any = [(corner[axis] + far) * image.size[axis] / scaled[axis] for far in (0, edge) for axis in (0, 1)]
        return np.asarray(image.convert("RGB").resize((edge, edge), Image.Resampling.BILINEAR, box))


def fingerprint(patches: list[Patch]) -> str:
    """A hash of every patch's size, and of the content of a few from end to end."""
    digest = xxhash.xxh3_128(np.array([patch.size for patch in patches]).tobytes())
    for patch in patches[:: -(-len(patches) // FINGERPRINT_SAMPLES)]:
        try:
            digest.update(patch.fetch(patch.key))
        except UNREADABLE as error:
            raise InputError(f"The patch {patch.name} cannot be read ({error}). Copy it again.") from error
    return digest.hexdigest()


def patch_names(paths: Paths) -> list[str]:
    """The names that a tile table or a pattern is matched against, in order."""
    with ExitStack() as stack:
        return [patch.name for patch in find_patches(paths, stack)]


def find_patches(paths: Paths, stack: ExitStack) -> list[Patch]:
    """Every patch in name order, readable from any thread until `stack` closes."""
    sources = as_paths(paths)
    patches: list[Patch] = []
    for path in sources:
        patches += _patches_in(path, f"{path.resolve().name}/" if len(sources) > 1 else "", stack)
    if not patches:
        raise InputError(f"There are no patches in {listing(sources)}. Give images, a ZIP or TAR of them, or HDF5.")
    if twice := [name for name, times in Counter(patch.name for patch in patches).items() if times > 1]:
        raise InputError(f"Two patches are named {twice[0]}. Give the folder that holds both, or rename one.")
    return sorted(patches, key=lambda patch: patch.name)


def _patches_in(path: Path, prefix: str, stack: ExitStack) -> list[Patch]:
    name = path.name.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder, an archive or an HDF5 file of patches.")
    try:
        if path.is_dir():
            files = dict(_files_below(path))
            images = _images(((name, entry.path, entry.stat().st_size) for name, entry in files.items()), _read, prefix)
            packs = sorted(name for name in files if name.lower().endswith((".zip", *TARS, *ARRAYS)))
            # Archives beside images are usually what the images were unpacked from.
            return images or [patch for pack in packs for patch in _patches_in(path / pack, f"{prefix}{pack}/", stack)]
        if name.endswith(ARRAYS):
            return array_patches(path, prefix or f"{path.name}/", stack)
        if name.endswith(".zip"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            return _images(((m.filename, m, m.file_size) for m in archive.infolist()), _locked(archive.read), prefix)
        if name.endswith(TARS):
            tar = stack.enter_context(tarfile.open(fileobj=_seekable(path, stack), mode="r:"))  # noqa: SIM115
            read = _locked(lambda member: tar.extractfile(member).read())  # type: ignore[union-attr]
            return _images(((member.name, member, member.size) for member in tar if member.isfile()), read, prefix)
    except UNREADABLE as error:
        raise InputError(f"{path} cannot be read ({error}). Download or copy it again.") from error
    return _images([(path.name, os.fspath(path), path.stat().st_size)], _read, "")


def _files_below(top: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file with its path from `top`. A folder's name is a label, so one that is linked twice counts twice."""
    for folder, _, files in walk(top, once=False):
        prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)
        yield from ((prefix + file.name, file) for file in files)


def _read(path: str) -> bytes:
    return Path(path).read_bytes()


def _locked(read: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    lock = threading.Lock()

    def locked(member: Any) -> bytes:
        with lock:
            return read(member)

    return locked


def _seekable(path: Path, stack: ExitStack) -> IO[bytes]:
    """Open a file for random access.

    Patches are read by patient, not in the file's order, so a gzipped file is unpacked once.
    """
    if not path.name.lower().endswith("gz"):
        return stack.enter_context(path.open("rb"))
    plain = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with gzip.open(path) as packed:
        shutil.copyfileobj(packed, plain)
    plain.seek(0)
    return plain


def tidy_path(path: str) -> str:
    """A path in NFC, with forward slashes and no leading `./`."""
    path = unicodedata.normalize("NFC", path.encode(errors="replace").decode())
    return path.replace("\\", "/").removeprefix("./")


def _images(files: Iterable[tuple[str, Any, int]], fetch: Callable[[Any], bytes], prefix: str) -> list[Patch]:
    patches = []
    for path, key, size in files:
        name = tidy_path(prefix + tidy_path(path))
        if name.lower().endswith(IMAGES) and not re.search(r"(^|/)(\.|__MACOSX/)", name):
            patches.append(Patch(name, size, fetch, key, name.rpartition("/")[0].rpartition("/")[2] or None))
    return patches


def array_patches(path: Path, prefix: str, stack: ExitStack) -> list[Patch]:
    """The patches of an HDF5 file.

    They are HEST's `img` with its barcodes, or PCam's `x` with the labels `y` of the same file or of its `_y` twin.
    """
    import h5py

    file = stack.enter_context(h5py.File(_seekable(path, stack)))
    images = next((file[key] for key in ("x", "img", "imgs", "images") if key in file), None)
    if images is None:
        return []
    if images.ndim != 4 or images.shape[3] != 3 or images.dtype != np.uint8:
        raise InputError(f"{path} holds {images.dtype} of shape {images.shape}. Patches are uint8 (n, y, x, 3).")
    twin = path.with_name(re.sub(r"_x(?=\.h)", "_y", path.name))
    labelled = stack.enter_context(h5py.File(_seekable(twin, stack))) if twin != path and twin.exists() else file
    barcodes = next((file[key] for key in ("barcode", "barcodes") if key in file), None)
    names = texts(barcodes) if barcodes is not None else [f"{row:06}" for row in range(len(images))]
    labels = texts(labelled["y"]) if "y" in labelled else [None] * len(images)
    if not len(images) == len(names) == len(labels):
        raise InputError(
            f"{path} has {len(images):,} patches, but another number of labels or barcodes. Copy it again."
        )
    section = None if barcodes is None else re.sub(r"\.(h5|hdf5)(\.gz)?$", "", path.name)
    size = int(np.prod(images.shape[1:]))
    fetch = images.__getitem__
    return [
        Patch(prefix + name, size, fetch, row, label, section)
        for row, (name, label) in enumerate(zip(names, labels, strict=True))
    ]


def texts(dataset: Any) -> list[Any]:
    """An HDF5 array of any shape as a flat list of text."""
    return [value.decode() if isinstance(value, bytes) else str(value) for value in dataset[()].ravel().tolist()]
