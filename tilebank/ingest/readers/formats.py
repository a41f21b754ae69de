"""Opening a slide with the reader that suits its format."""

import os
from pathlib import Path

from openslide import OpenSlide
from PIL import UnidentifiedImageError

from tilebank.errors import SlideError, count
from tilebank.ingest.readers.files import FOREIGN, PICTURES, SCANS, SlideFile, find_slides, is_dicom
from tilebank.ingest.readers.openslide import read_openslide
from tilebank.ingest.readers.picture import read_picture
from tilebank.ingest.readers.scan import Scan, UnsupportedSlideError
from tilebank.ingest.readers.slide import OpenedSlide
from tilebank.ingest.readers.tiff import read_tiff

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Other vendors' TIFFs have overlaps, offsets or padding that only OpenSlide knows.
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", None)


def open_slide(path: str | os.PathLike[str] | SlideFile, mpp: float | tuple[float, float] | None = None) -> OpenedSlide:
    """Read the header of a slide file, or of the one slide in a folder.

    `mpp`, one value or (x, y), overrides the scale that the file states.
    """
    if not isinstance(path, SlideFile) and Path(path).is_dir():
        found = find_slides([path])
        if len(found) != 1:
            raise SlideError(f"{path} holds {count(len(found), 'slide')}. Name one file.")
        path = found[0]
    path, files = (path.path, path.files) if isinstance(path, SlideFile) else (Path(path), ())
    try:
        scan = _read(path, files)
    except UnsupportedSlideError as error:
        raise UnsupportedSlideError(f"{path.name} {error}. Convert it to a tiled 8-bit RGB TIFF.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise SlideError(f"{path} cannot be opened: {error.strerror}. Check the path and its permissions.") from error
    except Exception as error:  # each parser has its own kinds
        raise SlideError(f"{path.name} is damaged or incomplete ({error}). Copy or scan it again.") from error
    try:
        return OpenedSlide.of(path, scan, mpp)
    except SlideError:
        scan.close()
        raise


def _read(path: Path, files: tuple[Path, ...]) -> Scan:
    with path.open("rb") as file:
        signature = file.read(4)
    if not signature:
        raise ValueError("the file is empty")
    suffix = path.suffix.lower()
    if suffix in FOREIGN:
        raise UnsupportedSlideError(f"is in the {suffix} format, for which there is no reader")
    if is_dicom(path):
        from tilebank.ingest.readers.dicom.series import read_dicom  # pydicom is slow to import

        return read_dicom(files or find_slides([path])[0].files)
    vendor = OpenSlide.detect_format(path)
    if vendor not in PLAIN_TIFF_VENDORS:
        return read_openslide(path)
    if signature in TIFF_SIGNATURES:
        try:
            return read_tiff(path)
        except UnsupportedSlideError:
            if vendor != "aperio":
                raise
            return read_openslide(path)
    if suffix == ".mrxs":  # the file itself is a JPEG preview
        raise ValueError(f"its folder {path.stem} is missing, or lacks Slidedat.ini")
    try:
        return read_picture(path)
    except UnidentifiedImageError:
        if suffix in SCANS + PICTURES:
            raise ValueError(f"it does not start as a {suffix} file does") from None
        raise UnsupportedSlideError("is in no known slide format") from None
