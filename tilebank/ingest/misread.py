"""Finding the vectors that release 0.2.0 cut from the wrong place, as it did on padded and shifted pyramid levels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilebank.errors import SlideError
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.supply import Readers
from tilebank.ingest.tiling import Tiling
from tilebank.progress import progress
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot

# In the provenance of vectors that were cut from checked levels, and in the details of a slide known to be right.
LEVELS_CHECKED = "levels_checked"
CAUSE = (
    "Its coarser levels are padded or shifted, so tilebank 0.2.0 stored vectors of the wrong places. "
    "Add --replace to drop them and store it anew."
)


def find_misread(
    snapshot: Snapshot, readers: Readers, slides: Sequence[tuple[SlideFile, Slide]]
) -> Iterator[tuple[Slide, list[Vectors]]]:
    """Of these stored slides and their files, each that had to be opened, with those of its vectors that are wrong."""
    slides = [(file, slide) for file, slide in slides if LEVELS_CHECKED not in slide.details]
    unchecked = _unchecked(snapshot, [slide for _, slide in slides]) if slides else {}
    slides = [(file, slide) for file, slide in slides if slide.key in unchecked]
    answers = readers.levels_corrected([(file, slide.mpp) for file, slide in slides])
    for (_, slide), corrected in zip(progress(slides, unit="pyramid"), answers, strict=True):
        if not isinstance(corrected, SlideError):
            yield slide, unchecked[slide.key] if corrected else []


def _unchecked(snapshot: Snapshot, slides: Sequence[Slide]) -> dict[tuple[str, ...], list[Vectors]]:
    """By slide, the vectors of each tiling in which a pyramid was read without a check."""
    tilings = [Tiling.from_rule(rule.rule) for rule in snapshot.find(TilingRule)]
    names = [tiling.name for tiling in tilings if tiling and tiling.background != "stamp"]  # that reads level 0
    found = snapshot.find(Vectors, slide_id={slide.slide_id for slide in slides}, tiling=names)
    checked = {vectors.key[:3] for vectors in found if LEVELS_CHECKED in vectors.provenance}
    unchecked = defaultdict(list)
    for vectors in found:
        if vectors.key[:3] not in checked and "device" in vectors.provenance:  # `add` and `import` name no device
            unchecked[vectors.key[:2]].append(vectors)
    return unchecked
