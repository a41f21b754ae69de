"""Finding the vectors that release 0.2.0 cut from the wrong place, such as a padded or shifted pyramid level."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilebank.errors import SlideError
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.tiles.prefetch import ReaderPool
from tilebank.ingest.tiling import Tiling
from tilebank.output.progress import progress
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.snapshot import Snapshot

# In the provenance of vectors that were cut from checked levels, and in the details of a slide found right or bare.
LEVELS_CHECKED = "levels_checked"
CAUSE = (
    "tilebank 0.2.0 stored vectors of the wrong places: it read a padded or shifted level, or another focal plane or "
    "optical path. Add --replace to drop them and store it anew."
)


def find_misread(
    snapshot: Snapshot, readers: ReaderPool, slides: Sequence[tuple[SlideFile, Slide]]
) -> Iterator[tuple[Slide, list[Vectors]]]:
    """Yield each of these stored slides that had to be opened, with those of its vectors that are wrong."""
    slides = [(file, slide) for file, slide in slides if LEVELS_CHECKED not in slide.details]
    if not slides:
        return
    tilings = {tiling.name: tiling for rule in snapshot.find(TilingRule) if (tiling := Tiling.from_rule(rule.rule))}
    unchecked = _unchecked(snapshot, [slide for _, slide in slides], list(tilings))
    slides = [(file, slide) for file, slide in slides if slide.key in unchecked]
    asked = [(file, slide.mpp, [tilings[vectors.tiling] for vectors in unchecked[slide.key]]) for file, slide in slides]
    for (_, slide), wrong in zip(progress(slides, unit="pyramid"), readers.misread(asked), strict=True):
        if not isinstance(wrong, SlideError):
            yield slide, [vectors for vectors in unchecked[slide.key] if vectors.tiling in wrong]


def _unchecked(snapshot: Snapshot, slides: Sequence[Slide], tilings: list[str]) -> dict[tuple[str, ...], list[Vectors]]:
    """The vectors of each tiling in which a pyramid was read without a check, by slide."""
    found = snapshot.find(Vectors, slide_id={slide.slide_id for slide in slides}, tiling=tilings)
    checked = {vectors.key[:3] for vectors in found if LEVELS_CHECKED in vectors.provenance}
    unchecked = defaultdict(list)
    for vectors in found:
        if vectors.key[:3] not in checked and "device" in vectors.provenance:  # `add` and `import` name no device
            unchecked[vectors.key[:2]].append(vectors)
    return unchecked
