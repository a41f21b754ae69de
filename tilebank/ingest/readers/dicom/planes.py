"""The focal planes that DICOM files hold of one resolution, each as a level."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, product
from typing import Any

import numpy as np

from tilebank.ingest.readers import codecs
from tilebank.ingest.readers.dicom.frames import JPEG, Frames, required
from tilebank.ingest.readers.scan import WHITE, Level, Pixels, UnsupportedSlideError, check_grid

BRIGHTFIELD = "111744"  # its code in DICOM's list of illumination types
Corner = tuple[int, int]


def first(item: Any, *keywords: str) -> Any:
    """The value at the end of a path through the first items of sequences, or None."""
    with suppress(AttributeError, IndexError, TypeError):
        for keyword in keywords[:-1]:
            item = item.get(keyword)[0]
        return item.get(keywords[-1])
    return None


def matrix_size(header: Any) -> tuple[int, int]:
    """The width and height of a file's whole image. A file of one frame may leave them out."""
    several = (header.get("NumberOfFrames") or 1) != 1
    width, height = (
        required(header, f"TotalPixelMatrix{edge}" if several or header.get(f"TotalPixelMatrix{edge}") else edge)
        for edge in ("Columns", "Rows")
    )
    return width, height


def grid_of(frames: Frames) -> tuple[int, int]:
    """How many frames cover the image, across and down."""
    (width, height) = matrix_size(frames.header)
    block = frames.block
    return math.ceil(width / block[0]), math.ceil(height / block[1])


def is_sparse(header: Any) -> bool:
    """Whether each frame states its own position."""
    order = header.get("DimensionOrganizationType")
    return order != "TILED_FULL" and bool(
        first(header, "PerFrameFunctionalGroupsSequence", "PlanePositionSlideSequence")
    )


def optical_paths(header: Any) -> Sequence[Any]:
    return header.get("OpticalPathSequence") or [{}]


def is_brightfield(path: Any) -> bool:
    return first(path, "IlluminationTypeCodeSequence", "CodeValue") == BRIGHTFIELD


def chosen_path(header: Any) -> int:
    """The index of the optical path to read: the first brightfield one, or else the first."""
    return next((index for index, path in enumerate(optical_paths(header)) if is_brightfield(path)), 0)


def planes_of(parts: list[Frames]) -> list[Level]:
    """The planes of the chosen optical path, from the glass upwards. The files' frames count as one run."""
    header = parts[0].header
    block = parts[0].block
    for part in parts:
        part.check()
    size = matrix_size(header)
    (across, down) = grid_of(parts[0])
    frame_bytes = np.concatenate([np.diff(part.offsets) for part in parts])
    starts = [0, *accumulate(len(part.offsets) - 1 for part in parts)]
    ahead = max(
        (part.header.get("ConcatenationFrameOffsetNumber") or 0) - at for part, at in zip(parts, starts, strict=False)
    )
    if ahead > 0 or len(parts) < (header.get("InConcatenationTotalNumber") or 0):
        raise ValueError("one of its levels is split over several files, and not all of them are in its folder")
    most = codecs.JPEG_REDUCTION if all(part.syntax in JPEG for part in parts) else 1

    def frame(index: int, reduction: int) -> Pixels:
        part = bisect_right(starts, index) - 1
        return parts[part].decode(index - starts[part], reduction)

    if is_sparse(header):
        return [_sparse_level(size, block, plane, frame, frame_bytes, most) for plane in _sparse_planes(parts, starts)]

    def in_order(start: int, column: int, row: int, reduction: int) -> Pixels:
        return frame(start + row * across + column, reduction)

    per_plane = across * down
    layers = len(frame_bytes) // per_plane
    if not layers and header.get("DimensionOrganizationType") != "TILED_FULL" and not header.get("ConcatenationUID"):
        raise UnsupportedSlideError("leaves out frames without stating the positions of the others")
    if not layers:
        raise ValueError(f"it holds {len(frame_bytes):,} of the {per_plane:,} frames of one of its levels")
    # Frames run along rows, then through focal planes, then through optical paths.
    paths = header.get("NumberOfOpticalPaths") or len(optical_paths(header))
    depth = min(layers, header.get("TotalPixelMatrixFocalPlanes") or max(1, layers // paths))
    lowest = min(chosen_path(header) * depth, layers - depth)
    return [
        Level(size, (1, 1), block, partial(in_order, start), most, block_bytes=frame_bytes[start:][:per_plane].tolist())
        for start in range(lowest * per_plane, (lowest + depth) * per_plane, per_plane)
    ]


def _positions(parts: list[Frames], starts: list[int]) -> Iterator[tuple[Any, Corner, float, int]]:
    """Each frame's optical path, top left corner, height and index."""
    naming = ("OpticalPathIdentificationSequence", "OpticalPathIdentifier")
    for part, start in zip(parts, starts, strict=False):
        groups = part.header.PerFrameFunctionalGroupsSequence
        count = len(part.offsets) - 1
        shared = first(part.header, "SharedFunctionalGroupsSequence", *naming)
        shared = shared or first(part.header, "OpticalPathSequence", "OpticalPathIdentifier")
        if len(groups) < count:
            raise ValueError(f"it states the positions of {len(groups):,} of its {count:,} frames")
        for index, group in enumerate(groups[:count], start):
            place = partial(first, group, "PlanePositionSlideSequence")
            x, y = (place(f"{axis}PositionInTotalImagePixelMatrix") for axis in ("Column", "Row"))
            if x is None or y is None:
                raise UnsupportedSlideError("does not state the position of each frame in pixels")
            height = float(place("ZOffsetInSlideCoordinateSystem") or 0)
            yield first(group, *naming) or shared, (x - 1, y - 1), height, index


def _sparse_planes(parts: list[Frames], starts: list[int]) -> list[dict[Corner, int]]:
    """The frame at each corner, for each plane. Heights follow the tissue, so only their order at one corner counts."""
    stacks: dict[Any, dict[Corner, list[int]]] = defaultdict(lambda: defaultdict(list))
    for path, corner, _, index in sorted(_positions(parts, starts), key=lambda position: position[2]):
        stacks[path][corner].append(index)
    header = parts[0].header
    wanted = optical_paths(header)[chosen_path(header)].get("OpticalPathIdentifier")
    chosen = stacks.get(wanted) or stacks[min(stacks, key=str)]
    return [
        {corner: stack[min(plane, len(stack) - 1)] for corner, stack in chosen.items()}
        for plane in range(max(map(len, chosen.values())))
    ]


def _sparse_level(
    size: tuple[int, int],
    block: tuple[int, int],
    frames: dict[Corner, int],
    frame: Callable[[int, int], Pixels],
    frame_bytes: np.ndarray,
    most: int,
) -> Level:
    """Frames may be missing, overlap, or lie off the grid of blocks."""
    (width, height) = block
    recent = lru_cache(maxsize=16)(frame)
    pieces: dict[Corner, list[tuple[int, int, int]]] = defaultdict(list)
    for (x, y), index in frames.items():
        for column, row in product({x // width, -(-x // width)}, {y // height, -(-y // height)}):
            pieces[column, row].append((index, x - column * width, y - row * height))
    on_grid = not any(x % width or y % height for x, y in frames)

    def decode(column: int, row: int, reduction: int) -> Pixels | None:
        if (column, row) not in pieces:
            return None
        if on_grid:
            return frame(pieces[column, row][0][0], reduction)
        pixels = np.full((height, width, 3), WHITE, np.uint8)
        for index, x, y in pieces[column, row]:
            part = recent(index, 1)[max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)]
            pixels[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)] = part
        return pixels

    across = math.ceil(size[0] / width)
    down = math.ceil(size[1] / height)
    check_grid(across, down)
    block_bytes = [0] * (across * down)
    for (column, row), within in pieces.items():
        if 0 <= column < across and 0 <= row < down:
            block_bytes[row * across + column] = int(sum(frame_bytes[index] for index, _, _ in within)) // len(within)
    return Level(size, (1, 1), block, decode, most if on_grid else 1, block_bytes=block_bytes)
