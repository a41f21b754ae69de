"""The outlines that an ingest keeps to: files, or those that the store keeps for a column."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tilebank.errors import InputError, SlideError, UsageError, listing
from tilebank.ingest.annotations.annotate import annotate_files
from tilebank.ingest.annotations.drawings import read_drawing
from tilebank.ingest.annotations.finding import AnnotationFile, SlideIds, find_files
from tilebank.ingest.annotations.masks import read_mask
from tilebank.ingest.annotations.placing import DRAWINGS, MASKS, SlideGeometry, read_outlines
from tilebank.ingest.options import REGION, AnnotateOptions, SlideOptions
from tilebank.ingest.readers import SlideFile
from tilebank.names import as_list, identifier
from tilebank.store.bank import Bank
from tilebank.store.outlines.outlines import Outlines
from tilebank.store.records import EVERY_TILING, Attachment, Computation
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.tile_columns import require_free


@dataclass(frozen=True)
class Within:
    """Some classes of a column's outlines, or all. With a `path` they come from files, and then go into that column."""

    column: str
    classes: tuple[str, ...]
    path: Path | None

    @classmethod
    def asked_for(cls, snapshot: Snapshot, cohort: str, options: SlideOptions) -> Self | None:
        classes = tuple(sorted({identifier(name) for name in as_list(options.within_classes)}))
        if options.within is None:
            if classes or options.within_column:
                raise UsageError("Name the outlines too, with --within.")
            return None
        if (path := Path(options.within).expanduser()).exists():
            column = identifier(options.within_column or REGION)
            require_free(snapshot, column, [cohort])
            return cls(column, classes, path)
        kept = sorted(set(snapshot.table(Attachment).filter(cohort=cohort, tiling=EVERY_TILING)["name"]))
        if (column := str(options.within).lower()) not in kept:
            raise InputError(
                f"{options.within} is no file or folder, and no column with outlines in cohort {cohort}. "
                f"Those are: {listing(kept)}."
            )
        if options.within_column:
            raise UsageError("--within-column is for outlines in files. Leave it out.")
        return cls(column, classes, None)

    @property
    def name(self) -> str:
        """What a tiling calls these outlines: `region`, or `region-stroma-tumor`."""
        return "-".join([self.column, *self.classes])

    def files(self, slides: Sequence[SlideFile]) -> dict[str, list[Path]]:
        """The files of each of these slides that has any."""
        ids = SlideIds([slide.slide_id for slide in slides])
        scans = {slide.path.resolve() for slide in slides}
        found: dict[str, list[Path]] = {}
        for file in find_files([self.path], (*DRAWINGS, *MASKS)) if self.path else ():
            if file.is_table:
                raise InputError(
                    f"{file.path} is no drawing or mask. Give one that ends in {listing(DRAWINGS + MASKS, 20)}."
                )
            if file.path.resolve() not in scans and (slide_id := ids.of_file(file.path)):
                found.setdefault(slide_id, []).append(file.path)
        return found

    def stamps(self, bank: Bank, cohort: str, slides: Sequence[SlideFile]) -> dict[str, list[int]]:
        """For each slide that has outlines, numbers that change when they do."""
        if self.path is None:
            kept = bank.refresh().table(Attachment).filter(cohort=cohort, tiling=EVERY_TILING, name=self.column)
            return {slide_id: [version] for slide_id, version in kept.select("slide_id", "version").rows()}
        stamps = {}
        for slide_id, paths in self.files(slides).items():
            with suppress(SlideError):  # gone since it was listed
                stamps[slide_id] = SlideFile(slide_id, paths[0], tuple(paths)).stamp()
        return stamps

    def require_some(self, snapshot: Snapshot, cohort: str, slides: Sequence[SlideFile]) -> None:
        """Refuse outlines that are of none of these slides, or a class that none of them has."""
        seen: set[str] = set()
        if self.path is None:
            made = snapshot.get(Computation, cohort, self.column)
            seen = (
                {name.removeprefix(f"{self.column}_") for name in made.columns if name != self.column}
                if made
                else set(self.classes)
            )
        elif not (files := self.files(slides)):
            names = listing(slide.slide_id for slide in slides)
            raise InputError(f"No file in {self.path} is named after one of the slides ({names}). Rename the files.")
        else:
            for path, *_ in files.values():
                if not seen.issuperset(self.classes):
                    with suppress(InputError):  # which fails that slide alone
                        drawn = path.suffix.lower() in DRAWINGS
                        seen.update(
                            map(identifier, (read_drawing(path).outlines() if drawn else read_mask(path)[0]).classes)
                        )
        if unknown := sorted(set(self.classes) - seen):
            raise InputError(f"The outlines have no class {listing(unknown)}. They have: {listing(sorted(seen), 20)}.")

    def kept(self, snapshot: Snapshot, cohort: str, slide_id: str) -> Outlines | None:
        """The outlines that the store has for a slide."""
        kept = snapshot.get(Attachment, cohort, slide_id, EVERY_TILING, self.column)
        return Outlines.from_bytes(snapshot.read_attachment(kept)) if kept else None

    def store(self, bank: Bank, cohort: str, paths: Collection[Path]) -> None:
        """Annotate the slides that were cut by these files."""
        files = [AnnotationFile(path, named=True) for path in paths]
        annotate_files(bank, files, AnnotateOptions(paths, cohort=cohort, column=self.column), laid_the_tiles=True)


def read_one(paths: Sequence[Path], slide: SlideGeometry) -> Outlines:
    """A slide's outlines from its only file."""
    if len(paths) > 1:
        raise InputError(f"Its outlines are in several files: {listing(paths)}. Keep one.")
    try:
        return read_outlines(paths[0], slide)
    except (InputError, OSError) as error:
        raise InputError(f"{paths[0]}: {error}".replace("with --mpp", "to `annotate --mpp`")) from None
