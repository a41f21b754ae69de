"""Spatial transcriptomics into a store: a tile centred on each spot, beside the spot's counts."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import polars as pl
import xxhash

from tilebank.errors import ConflictError, InputError, SlideError, count, listing
from tilebank.ingest.encoding.outputs import embeddings
from tilebank.ingest.encoding.repeating import require_repeatable
from tilebank.ingest.encoding.tile_choice import TileChoice, TilingTarget
from tilebank.ingest.options import SpotOptions
from tilebank.ingest.patches.ingest import patch_tiling, read_ahead, tile_runner
from tilebank.ingest.patches.sources import ARRAYS, UNREADABLE, Patch, array_patches
from tilebank.ingest.readers import open_slide
from tilebank.ingest.spots.expression import read_counts, read_genes, read_spots
from tilebank.ingest.spots.sections import Section, find_sections
from tilebank.ingest.tables.slide_table import SlideTable, read_slide_table
from tilebank.ingest.tiles.cutting import cut_tiles
from tilebank.ingest.tiling import Tiling
from tilebank.ingest.writer import Stored, Writer
from tilebank.models.tile.runner import Runner
from tilebank.names import cohort_name
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.records import Slide, TilingRule, Vectors
from tilebank.store.write.entries import Embedding, Entry, grid_id, normalised


@takes(SpotOptions)
def ingest_spots(bank: Bank, options: SpotOptions) -> pl.DataFrame:
    """Encode a tile around each spot of some slides or large images, or HEST's ready patches. Returns a row a section.

    `spots` has the centres in pixels, and `counts` the expression: each a frame, a file, one file for each image, or a
    folder of files named like the images. Counts default to the `.h5ad` in `spots`, or the file beside it (`B4.tsv.gz`
    for `B4_selection.tsv`). `genes` stores only those.
    """
    cohort = cohort_name(options.cohort)
    tiles = TileChoice.of(**options.of_tiling, background="none")
    patients = read_slide_table(options.slide_table)
    sections = find_sections(options.paths, options.spots, options.counts)
    patients.check(section.image.slide_id for section in sections)
    wanted = None if options.genes is None else read_genes(options.genes)
    runner = tile_runner(bank, cohort, options)
    targets = tiles.targets(runner, runner.encoders)
    tiles.require_choice(bank.snapshot, targets, _spot_tiling)
    tiles.require_choice(bank.snapshot, targets, lambda tiling: patch_tiling(tiling.tile_px).tiling)
    require_repeatable(bank.snapshot, runner, runner.outputs)
    encoder = _SectionEncoder(bank, runner, cohort, patients, wanted, options.mpp)
    rows = []
    failures = []
    with Writer[dict[str, Any]](bank, f"ingest spots into {cohort}") as writer:
        for section in progress(sections, unit="section"):
            try:
                with ExitStack() as stack:
                    encoded = [each for target in targets if (each := encoder.encode(section, target, stack))]
            except (InputError, ConflictError) as error:
                failures.append(f"{section.image.slide_id}: {error}")
                continue
            if encoded:
                entries, counts = zip(*encoded, strict=True)
                writer.add(entries[0].slide, entries, counts[-1])
        for written in writer.wait():
            if written.error:
                failures.append(f"{written.slide.slide_id}: {written.error}")
            else:
                rows.append(written.tag)
    if failures:
        raise InputError(f"{len(failures)} of {count(len(sections), 'section')} failed. " + " ".join(failures[:3]))
    return pl.DataFrame(rows)


@dataclass(frozen=True)
class _SectionEncoder:
    """Turns a section's image, spots and counts into an entry."""

    bank: Bank
    runner: Runner
    cohort: str
    patients: SlideTable
    genes: list[str] | None
    mpp: float | None

    def encode(self, section: Section, target: TilingTarget, stack: ExitStack) -> tuple[Entry, dict[str, Any]] | None:
        """The section's entry and its row of the result, or None if its patient is forgotten."""
        (file, table, matrix) = section
        tiling = target.tiling
        facts: dict[str, Any] = {"path": str(file.path), "fingerprint": file.fingerprint()}
        ready = file.path.name.lower().endswith(ARRAYS)  # ready patches, not an image to cut
        if ready:
            try:
                patches = {patch.name: patch for patch in array_patches(file.path, "", stack)}
            except UNREADABLE as error:
                raise SlideError(f"{file.path} cannot be read ({error}). Copy it again.") from error
            frame = pl.DataFrame({"spot": list(patches)})
            matrix = table if matrix is None else matrix
        else:
            image = stack.enter_context(open_slide(file, self.patients.mpp(file.slide_id) or self.mpp))
            facts |= {"mpp": image.mpp, "width": image.width, "height": image.height}
            frame = read_spots(table, file.slide_id).sort("y", "x")
            _require_inside(frame, image.width, image.height)
        patient = self._patient(file.slide_id, frame)
        slide = Slide(self.cohort, file.slide_id, patient or self.patients.patient(file.slide_id), not patient, **facts)
        if Stored(self.bank.snapshot, self.cohort).refuses(slide):
            log.warning("Left out a section of a forgotten patient.")
            return None

        frame, items = _with_counts(frame, matrix, self.genes, slide.slide_id)
        place: dict[str, Any] = {"sides": {"labels": frame.drop("x", "y", "patient_id", strict=False).to_dict()}}
        if ready:
            rule = patch_tiling(tiling.tile_px)
            place["row_names"] = frame["spot"].to_list()
            tiles = read_ahead([patches[name] for name in frame["spot"]], tiling.tile_px, _unreadable)
        else:
            xy = frame.select("x", "y").to_numpy() * image.mpp_xy - tiling.tile_um / 2
            rule = TilingRule(_spot_tiling(tiling), tiling.rule)
            place |= {"xy": xy, "tile_um": tiling.tile_um}
            tiles = (batch.tiles for batch in cut_tiles(image, tiling, xy))
        if missing := self._missing(Entry(slide, rule, [], **place), target):
            items += embeddings(self.runner, self.runner.encode(tiles, missing))
        measured = 0 if matrix is None else items[0].vectors.shape[1]
        sizes = {"spots": len(frame), "genes": measured, "encoded": len(frame) if missing else 0}
        return Entry(slide, rule, items, **place), {"slide_id": slide.slide_id, "patient_id": slide.patient_id, **sizes}

    def _patient(self, slide_id: str, spots: pl.DataFrame) -> str | None:
        """The section's patient: the slide table's, or else the one that the spots name."""
        named = sorted(set(spots["patient_id"].drop_nulls())) if "patient_id" in spots else []
        if len(named) > 1:
            raise InputError(f"The spots of one image belong to the patients {listing(named)}. Give it one patient.")
        return self.patients.listed_patient(slide_id) or next(iter(named), None)

    def _missing(self, entry: Entry, target: TilingTarget) -> list[str]:
        """The models that the store lacks for these spots."""
        snapshot = self.bank.snapshot
        grid = grid_id(normalised(entry))
        slide_id = entry.slide.slide_id
        tiling = entry.tiling.tiling
        held = snapshot.find(Vectors, cohort=self.cohort, slide_id=slide_id, tiling=tiling)
        if any(vectors.grid != grid for vectors in held):
            raise ConflictError(
                "It is stored with other spots or another mpp. Use a new cohort, or `tilebank remove` it."
            )
        stored = Stored(snapshot, self.cohort).vectors(slide_id=slide_id, tiling=tiling)[slide_id, tiling]
        return [name for name in target.models if name not in stored]


def _spot_tiling(tiling: Tiling) -> str:
    return f"spots-{tiling.name.removesuffix('-all')}"


def _require_inside(spots: pl.DataFrame, width: int, height: int) -> None:
    off = spots.filter(~(pl.col("x").is_between(0, width) & pl.col("y").is_between(0, height)))
    if len(off):
        raise InputError(
            f"The spots {listing(off['spot'], 3)} lie outside the image's {width} x {height} px. "
            "Give centres in pixels of this image."
        )


def _unreadable(patch: Patch, cause: str) -> NoReturn:
    raise SlideError(f"The patch {patch.name} cannot be read ({cause}). Copy the file again.")


def _with_counts(
    frame: pl.DataFrame, source: Any, genes: list[str] | None, slide_id: str
) -> tuple[pl.DataFrame, list[Embedding]]:
    """The spots that have counts, and these as a model. Its recipe lists the genes, so each list has its own name."""
    if source is None:
        log.warning(f"{slide_id} is stored without expression. To add it, run this again with --counts.")
        return frame, []
    counts = read_counts(source, frame["spot"].to_list())
    row_of = {name: row for row, name in enumerate(counts.spots)}
    if lacking := [name for name in frame["spot"] if name not in row_of]:
        log.warning(f"{slide_id}: left out {count(len(lacking), 'spot')} without counts: {listing(lacking, 3)}.")
        frame = frame.filter(~pl.col("spot").is_in(lacking))
    column_of = {gene: column for column, gene in reversed(list(enumerate(counts.genes)))}  # a repeated name: the first
    if absent := [gene for gene in genes or () if gene not in column_of]:
        raise InputError(f"The counts lack the genes {listing(absent)}. Take them off the list.")
    names = sorted(genes or column_of)
    values = counts.values[[row_of[name] for name in frame["spot"]]][:, [column_of[gene] for gene in names]]
    values = (values if isinstance(values, np.ndarray) else values.toarray()).astype(np.float32, copy=False)
    model = f"expression_{xxhash.xxh32_hexdigest(json.dumps(names).encode())}"
    return frame, [Embedding(model, values, {"genes": names})]
