"""Which files are slides, what they are called, and how to tell that one has changed."""

import logging
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from tilebank.errors import InputError, SlideError, count, listing
from tilebank.ingest.readers.masks import SEPARATOR, is_mask, suspects
from tilebank.walk import Listing, list_folder, walk

PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".jp2")
TIFFS = (".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".tf8", ".qptiff")
SCANS = (*TIFFS, ".svs", ".ndpi", ".scn", ".mrxs", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".avs")
# Listed so that they are refused by name instead of being passed over.
FOREIGN = (".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".zvi", ".nd2", ".lif")
DICOM = (".dcm", ".dicom")
PREVIEW = re.compile("label|macro|overview|thumb|preview", re.IGNORECASE)
SERIES_TAGS = ["SeriesInstanceUID", "TotalPixelMatrixColumns", "ImageType"]
SAMPLES = 16
SAMPLE_BYTES = 16_384

log = logging.getLogger("tilebank")  # tilebank.output.progress would make each reader process slower to start


@dataclass(frozen=True)
class SlideFile:
    """One slide on disk: `path` is the file to open, and `files` are all that hold its pixels."""

    slide_id: str
    path: Path
    files: tuple[Path, ...]
    doubt: str = ""  # why `files` may not be all

    @classmethod
    def of(cls, path: Path) -> "SlideFile":
        """A file on its own, or an MRXS file with its folder."""
        parts = path.with_suffix("")
        has_parts = path.suffix.lower() == ".mrxs" and parts.is_dir()
        extra = [parts / file.name for file in list_folder(parts).files] if has_parts else []
        return cls(slide_id(path.name), path, (path, *(file for file in extra if file.is_file())))

    def fingerprint(self) -> str:
        """A hash of the sizes and of blocks sampled from end to end. Names and dates play no part."""
        if self.doubt:
            raise SlideError(self.doubt)
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(_sampled_hash(file) for file in self.files)))

    def stamp(self) -> list[int]:
        """The files' size and times, which change whenever the files do. It opens nothing."""
        try:
            stats = [path.stat() for path in self.files]
        except OSError as error:
            raise SlideError(f"{self.path} cannot be opened: {error.strerror}. Check the path.") from error
        if not all(stat.S_ISREG(each.st_mode) for each in stats):
            raise SlideError(f"{self.path} is not a regular file. Save the slide to disk first.")
        return [sum(s.st_size for s in stats), max(s.st_mtime_ns for s in stats), max(s.st_ctime_ns for s in stats)]


class DicomMember(NamedTuple):
    """A file of a DICOM series. The finest level sorts first."""

    series: str
    auxiliary: bool
    minus_width: int
    path: Path
    unread: str = ""  # why its series is unknown, although the file may be sound

    @classmethod
    def alone(cls, path: Path, unread: str = "") -> "DicomMember":
        """A series of its own, for a file with no readable header. Opening it will say what is wrong."""
        return cls(path.name, True, 0, path, unread)


def dicom_member(path: Path) -> DicomMember | None:
    """A file's place in its DICOM series, or None if it is not DICOM."""
    if not is_dicom(path):
        return None
    if not path.is_file():
        return DicomMember.alone(path)
    import pydicom  # slow to import, and most folders have no need of it

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=SERIES_TAGS)
        auxiliary = "VOLUME" not in header.get("ImageType", ())
        return DicomMember(str(header.SeriesInstanceUID), auxiliary, -header.get("TotalPixelMatrixColumns", 0), path)
    except Exception:  # a parser of damaged data has no one kind
        return DicomMember.alone(path)


Inspector = Callable[[list[Path]], Iterable[DicomMember | None]]


class MaskFilter:
    """Finds masks and says so. A watcher asks again and again, so each is opened and reported once."""

    def __init__(self, look: Callable[[list[Path]], Iterable[object]] = lambda files: map(is_mask, files)) -> None:
        self.look = look
        self._known: dict[Path, tuple[list[int], bool]] = {}

    def among(self, paths: list[Path], certain: set[Path]) -> set[Path]:
        """The masks among `paths`. Those that are `certain` need no look."""
        stamps = {}
        for path in paths:
            with suppress(SlideError):  # opening it will say what is wrong
                stamps[path] = SlideFile.of(path).stamp()
        new = [path for path, stamp in stamps.items() if path not in self._known or self._known[path][0] != stamp]
        doubtful = [path for path in new if path not in certain]
        answers = dict(zip(doubtful, self.look(doubtful), strict=True))
        self._known |= {path: (stamps[path], answers.get(path, True) is True) for path in new}
        if masks := [path.name for path in new if self._known[path][1]]:
            log.info(f"Passed over {count(len(masks), 'mask')}: {listing(masks)}. If one is a slide, name its file.")
        return {path for path in stamps if self._known[path][1]}


def find_slides(
    paths: Iterable[str | os.PathLike[str]],
    inspect: Inspector = lambda files: map(dicom_member, files),
    masks: MaskFilter | None = None,
) -> list[SlideFile]:
    """The slides among files and folders, in path order. Folders are searched recursively, and masks passed over.

    A file that is named outright counts as a slide whatever it is. Only `inspect` and `masks` open files.
    """
    found: dict[Path, SlideFile] = {}
    roots: dict[Path, Path] = {}
    named: set[Path] = set()
    series: dict[Path, dict[Path, SlideFile]] = {}
    for path in (Path(os.path.abspath(path)) for path in paths):  # noqa: PTH100 (a link keeps its own name)
        if path.is_dir():
            slides = list(_slides_below(path, inspect))
            roots.update((slide.path, path) for slide in slides)
        elif not path.is_file():
            raise InputError(f"{path} does not exist. Give slide files, or folders that hold them.")
        elif _may_be_dicom(path) and any(inspect([path])):
            if path.parent not in series:
                beside = _slides_in(list_folder(path.parent), inspect)
                series[path.parent] = {file: slide for slide in beside for file in slide.files}
            slides = [series[path.parent].get(path) or SlideFile.of(path)]
        else:
            slides = [SlideFile.of(path)]
            named.add(path)
        found.update((slide.path, slide) for slide in slides)
    slide_ids = {path: slide.slide_id for path, slide in found.items()}
    doubtful = suspects(slide_ids, {path: root for path, root in roots.items() if path not in named})
    scans = {name for path in found if path.suffix.lower() not in PICTURES for name in (slide_ids[path], path.name)}
    passed = (masks or MaskFilter()).among(doubtful, {path for path in doubtful if _is_named_as_mask(path, scans)})
    return [found[path] for path in sorted(found.keys() - passed)]


def slide_id(name: str) -> str:
    """A file name without the format's extension: `case.1.a.ome.tif` is `case.1.a`."""
    suffix = next((suffix for suffix in SCANS + PICTURES + FOREIGN + DICOM if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def is_dicom(path: Path) -> bool:
    """Whether a file is DICOM, by extension or else by signature: archives often name files by a bare UID."""
    if path.suffix.lower() in DICOM:
        return True
    if not _may_be_dicom(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def _may_be_dicom(path: Path) -> bool:
    return path.suffix.lower() in DICOM or not (path.suffix[1:].isalpha() or slide_id(path.name) != path.name)


def _slides_below(top: Path, inspect: Inspector) -> Iterator[SlideFile]:
    for folder in walk(top):
        slides = _slides_in(folder, inspect)
        yield from slides
        parts = {file.parent for slide in slides for file in slide.files}  # such as a MRXS slide's own folder
        folder.folders[:] = [child for child in folder.folders if folder.path / child.name not in parts]


def _slides_in(folder: Listing, inspect: Inspector) -> list[SlideFile]:
    files = [folder.path / file.name for file in folder.files]
    slides = [SlideFile.of(path) for path in files if path.name.lower().endswith(SCANS + FOREIGN)]
    owners = {name for slide in slides for name in (slide.slide_id, slide.path.name)}
    slides += [
        SlideFile.of(path) for path in files if path.suffix.lower() in PICTURES and not _accompanies(path, owners)
    ]
    series = defaultdict(list)
    found = sorted(filter(None, inspect([path for path in files if _may_be_dicom(path)])))
    # A series without one of its files could get another name, or a coarser first level.
    doubt = next((f"{member.unread} Any DICOM series beside it may need it." for member in found if member.unread), "")
    for member in [member for member in found if not member.unread] or found:
        series[member.series].append(member.path)
    for uid, members in series.items():
        if len(members) == 1:
            name = slide_id(members[0].name)
        elif len(series) == 1 and not slides:  # it is alone in its folder
            name = folder.path.name
        else:
            name = uid
        slides.append(SlideFile(name, members[0], tuple(members), doubt))
    return slides


def _accompanies(picture: Path, owners: set[str]) -> bool:
    """Whether a picture belongs to a slide beside it.

    Scanners leave previews and labels beside a slide, under its name. VMS keeps its pixels there too.
    """
    stem = picture.stem
    return stem in owners or any(
        stem[: mark.start()] in owners
        and (PREVIEW.search(stem, mark.end()) or owners & {stem[: mark.start()] + s for s in (".vms", ".vmu")})
        for mark in SEPARATOR.finditer(stem)
    )


def _is_named_as_mask(picture: Path, scans: set[str]) -> bool:
    """Whether a picture is named as a scan's mask.

    `7_mask.jpg` or `masks/7.jpg`, where 7 is a scan. Such a picture may show the mask over the tissue.
    """
    stem = picture.stem
    if picture.suffix.lower() not in PICTURES:
        return False
    return (stem in scans and "mask" in picture.parent.name.lower()) or any(
        stem[: mark.start()] in scans and "mask" in stem[mark.end() :].lower() for mark in SEPARATOR.finditer(stem)
    )


def _sampled_hash(path: Path) -> bytes:
    size = path.stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        for sample in range(SAMPLES):
            file.seek(max(size - SAMPLE_BYTES, 0) * sample // (SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.digest()
