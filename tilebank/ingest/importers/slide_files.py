"""The slide files that `import --slides` is given."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tilebank.errors import InputError, SlideError, count, listing
from tilebank.ingest.fitting import SlideHeader
from tilebank.ingest.readers import SlideFile, find_slides, open_slide
from tilebank.output.progress import log, progress

ANY_MPP = 0.1  # opens a file that states none, for its size


@dataclass(frozen=True)
class Original:
    """The slide file that some features were extracted from."""

    file: SlideFile
    fingerprint: str
    header: SlideHeader | None  # None for a file that cannot be read


def find_originals(folders: list[Path], wanted: Collection[str]) -> dict[str, Original]:
    """The files of the wanted slides, by id."""
    originals: dict[str, Original] = {}
    for file in progress([file for file in find_slides(folders) if file.slide_id in wanted], unit="slide"):
        if other := originals.get(file.slide_id):
            raise InputError(
                f"Two slide files are named {file.slide_id}: {other.file.path} and {file.path}. "
                "Give --slides the folder with the right one."
            )
        originals[file.slide_id] = Original(file, file.fingerprint(), _header(file))
    if absent := sorted(set(wanted) - originals.keys()):
        log.warning(f"--slides has no file for {count(len(absent), 'slide')}: {listing(absent)}.")
    return originals


def _header(file: SlideFile) -> SlideHeader | None:
    for mpp in (None, ANY_MPP):
        with suppress(SlideError), open_slide(file, mpp) as slide:
            return SlideHeader.of(slide)
    return None
