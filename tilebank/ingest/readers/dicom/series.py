"""A DICOM whole-slide series: which files make its levels, and where each lies."""

import math
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import pydicom
from pydicom.errors import InvalidDicomError
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage

from tilebank.ingest.readers.dicom.frames import Frames
from tilebank.ingest.readers.dicom.planes import (
    chosen_path,
    first,
    grid_of,
    is_brightfield,
    is_sparse,
    matrix_size,
    optical_paths,
    planes_of,
)
from tilebank.ingest.readers.openslide import read_openslide
from tilebank.ingest.readers.scan import Level, Placement, Scan, UnsupportedSlideError, downsample

AUXILIARY = ("LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER")
USUAL_ORIENTATION = (0, -1, 0, -1, 0, 0)
# Planes whose compressed sizes are this close are equally sharp.
EQUALLY_SHARP = 0.99


def read_dicom(series: tuple[Path, ...]) -> Scan:
    with ExitStack() as stack:
        volumes = _volumes(series, stack)
        base = volumes[0].header
        if _is_for_openslide(volumes) and (scan := _through_openslide(volumes)):
            return scan
        levels, plane, depth = _levels(volumes)
        reader = f"dicom, focal plane {plane + 1} of {depth}" if depth > 1 else "dicom"
        one_layer = int(base.get("NumberOfFrames") or 1) <= math.prod(grid_of(volumes[0]))
        first_layer = plane == 0 and (one_layer or chosen_path(base) == 0)
        profile = optical_paths(base)[chosen_path(base)].get("ICCProfile")
        return Scan(reader, levels, _mpp(base), stack.pop_all().close, lambda: profile, first_layer=first_layer)


def _volumes(series: tuple[Path, ...], stack: ExitStack) -> list[Frames]:
    """The files that show the tissue in colour, or else in grey, from fine to coarse."""
    found: dict[Any, Frames] = {}
    for member in series:
        file = stack.enter_context(member.open("rb"))
        try:
            header = pydicom.dcmread(file, stop_before_pixels=True)
        except InvalidDicomError:
            raise ValueError("it does not start as a DICOM file does") from None
        if _is_volume(header):
            place = header.get("ConcatenationFrameOffsetNumber"), matrix_size(header), _mpp(header)
            found.setdefault((str(header.get("SOPInstanceUID") or member), place), Frames(header, file))  # no copies
    if not found:
        raise UnsupportedSlideError("is DICOM, but its series holds no whole-slide image (no VOLUME file)")
    volumes = [frames for frames in found.values() if frames.samples != 1]
    if not volumes:
        volumes = list(found.values())
        channels = {str(path.get("OpticalPathIdentifier")) for each in volumes for path in optical_paths(each.header)}
        if len(channels) > 1:
            raise UnsupportedSlideError(f"is a stack of {len(channels)} grey channels, as fluorescence is, not RGB")
    volumes = [each for each in volumes if any(map(is_brightfield, optical_paths(each.header)))] or volumes
    volumes.sort(key=lambda frames: (-matrix_size(frames.header)[0], _mpp(frames.header) or (math.inf,)))
    far = min(matrix_size(volumes[0].header)) / 2
    for frames in volumes:
        stated = _stated(frames.header, volumes[0].header)
        if stated and math.isclose(stated.step[0], 1, rel_tol=0.01) and math.hypot(*stated.origin) > far:
            raise UnsupportedSlideError("holds separate scans of several regions in one DICOM series")
    return volumes


def _is_volume(header: Any) -> bool:
    """Whether a file shows the tissue. One that does not say counts, unless it admits to showing the label."""
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    flavour = header.get("ImageType") or ()
    other = any(name in flavour for name in AUXILIARY) or header.get("SpecimenLabelInImage") == "YES"
    return kind == VLWholeSlideMicroscopyImageStorage and ("VOLUME" in flavour or not other)


def _is_for_openslide(volumes: list[Frames]) -> bool:
    """Whether a series has one file and one plane a level, but not just JPEG frames in plain order.

    OpenSlide's pixels differ slightly from those read directly, and stored vectors have to repeat.
    """
    plain = True
    for frames in volumes:
        header = frames.header
        full = frames.header.get("DimensionOrganizationType") == "TILED_FULL"
        count = int(header.get("NumberOfFrames") or 1)
        positions = math.prod(grid_of(frames))
        paths = len(optical_paths(header))
        if "VOLUME" not in (header.get("ImageType") or ()) or (header.get("TotalPixelMatrixFocalPlanes") or 1) > 1:
            return False
        if count > positions * paths or (paths > 1 and (chosen_path(header) or not full)):
            return False
        if header.get("ConcatenationUID") or (count < positions and not is_sparse(header)):
            return False
        plain &= frames.syntax == JPEGBaseline8Bit and full and count == positions
    return not plain and len({matrix_size(frames.header) for frames in volumes}) == len(volumes)


def _through_openslide(volumes: list[Frames]) -> Scan | None:
    """Open the series with OpenSlide. None if that does not read it, or not all of it."""
    with ExitStack() as stack, suppress(openslide.OpenSlideError, UnsupportedSlideError):
        scan = read_openslide(Path(volumes[0].file.name))
        stack.callback(scan.close)
        headers = {matrix_size(frames.header): frames.header for frames in volumes}
        if scan.levels[0].size == next(iter(headers)) and all(level.size in headers for level in scan.levels):
            scan.icc_profile()  # it reads a pixel, and only then does OpenSlide look at the frames' positions
            stack.pop_all()
            levels = (replace(level, stated=_stated(headers[level.size], volumes[0].header)) for level in scan.levels)
            return replace(scan, levels=tuple(levels), mpp=scan.mpp or _mpp(volumes[0].header))
    return None


def _levels(volumes: list[Frames]) -> tuple[tuple[Level, ...], int, int]:
    """The levels, all in the plane that is sharpest on level 0, the index of that plane, and how many there are."""
    resolutions: dict[Any, dict[Any, list[Frames]]] = defaultdict(lambda: defaultdict(list))
    for frames in volumes:
        header = frames.header
        run = "sparse" if is_sparse(header) else header.get("ConcatenationUID") or frames
        resolutions[matrix_size(header), _mpp(header)][run].append(frames)
    levels: list[Level] = []
    base = volumes[0].header
    chosen = 0
    depth = 0
    for runs in resolutions.values():
        ordered = sorted((sorted(parts, key=_place_in_run) for parts in runs.values()), key=lambda run: _height(run[0]))
        planes = [plane for parts in ordered for plane in planes_of(parts)]
        if not levels:
            chosen = _sharpest(planes)
            depth = len(planes)
        level = planes[chosen if len(planes) == depth else _sharpest(planes)]
        step = downsample(matrix_size(base), level.size)
        levels.append(replace(level, downsample=step, stated=_stated(ordered[0][0].header, base)))
    return tuple(levels), chosen, depth


def _place_in_run(frames: Frames) -> tuple[int, int, str]:
    header = frames.header
    numbers = header.get("ConcatenationFrameOffsetNumber") or 0, header.get("InConcatenationNumber") or 0
    return *numbers, str(header.get("SOPInstanceUID"))


def _height(frames: Frames) -> tuple[float, str]:
    """Files of equal height get an order that their names play no part in."""
    height = first(frames.header, "TotalPixelMatrixOriginSequence", "ZOffsetInSlideCoordinateSystem")
    return float(height or 0), str(frames.header.get("SOPInstanceUID"))


def _sharpest(planes: list[Level]) -> int:
    """The plane that compresses worst, as blur removes detail. Among equals, the one nearest to the middle."""
    sizes = [sum(plane.block_bytes) for plane in planes]
    least = max(sizes) * EQUALLY_SHARP
    return min((at for at, size in enumerate(sizes) if size >= least), key=lambda at: abs(2 * at + 1 - len(sizes)))


def _stated(header: Any, base: Any) -> Placement | None:
    """Where a level lies by its pixel spacing and by its origin on the glass."""
    own = _mpp(header)
    full = _mpp(base)
    if not own or not full or not all(full):
        return None
    step = (own[0] / full[0], own[1] / full[1])
    try:
        corners = [each.TotalPixelMatrixOriginSequence[0] for each in (base, header)]
        millimetres = [(each.XOffsetInSlideCoordinateSystem, each.YOffsetInSlideCoordinateSystem) for each in corners]
        axes = np.array(base.get("ImageOrientationSlide") or USUAL_ORIENTATION, float).reshape(2, 3)[:, :2]
        x, y = (axes @ np.diff(np.array(millimetres, float), axis=0)[0] * 1000 / full).tolist()
    except (AttributeError, IndexError, TypeError, ValueError):
        return Placement(step)
    return Placement(step, (x, y))


def _mpp(header: Any) -> tuple[float, float] | None:
    measures = ("PixelMeasuresSequence", "PixelSpacing")
    spacing = first(header, "SharedFunctionalGroupsSequence", *measures) or header.get("PixelSpacing")
    try:
        between_rows, between_columns = spacing or first(header, "PerFrameFunctionalGroupsSequence", *measures)
        return float(between_columns) * 1000, float(between_rows) * 1000
    except (TypeError, ValueError):
        return None
