"""One run of `import`: storing what is left to do, and saying what happened."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import polars as pl

from tilebank.errors import ConflictError, InputError, UsageError, count, listing
from tilebank.ingest.importers import placing
from tilebank.ingest.importers.failures import recording_failure
from tilebank.ingest.importers.finding import choose, find_features, names_encoder
from tilebank.ingest.importers.formats.features import Features
from tilebank.ingest.importers.makers import other_maker, require_one_encoder
from tilebank.ingest.importers.placing import UNPLACED
from tilebank.ingest.importers.planning import ImportJob, ImportPlan, ImportRequest, plan_import, table_entry
from tilebank.ingest.importers.tilings import is_under
from tilebank.ingest.options import ImportOptions
from tilebank.ingest.tables.slide_table import read_slide_table
from tilebank.ingest.writer import Writer, Written
from tilebank.names import RESERVED, as_paths, cohort_name, model_name
from tilebank.options import takes
from tilebank.output.progress import log, progress
from tilebank.store.bank import Bank
from tilebank.store.checks import check_cohort_name
from tilebank.store.maintain.editing import reassignment
from tilebank.store.records import Column, Event, Grid, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft
from tilebank.store.write.entries import Embedding, Entry


@takes(ImportOptions)
def import_features(bank: Bank, options: ImportOptions) -> pl.DataFrame:
    """Store the features in files and folders under `model`, and return a row for each slide.

    Pixel coordinates need a scale: the slide files (`slides`), an mpp column in `slide_table`, `mpp` or `tile_um`.
    Rows without one are stored unplaced. If some files fail, the others are stored and an InputError names them.
    With `slides`, a few tiles are encoded again to prove that `encoder` made them.
    """
    cohort = cohort_name(options.cohort)
    paths = as_paths(options.paths)
    bank.require_writable()
    check_cohort_name(cohort)
    if (model := model_name(options.model)) in RESERVED:
        raise UsageError(f"{model!r} is a fixed column, so it cannot name a model. Choose another name.")
    table = read_slide_table(options.slide_table)
    run = _Import(
        bank,
        ImportRequest(
            cohort, model, table, options.mpp, options.tile_um, options.tiling, options.axes, options.replace
        ),
    )
    with ExitStack() as stack:
        found = find_features(paths, run.failures, stack)
        if not found and not run.failures:
            raise InputError(
                f"No features are in {listing(paths)}. Give .h5, .pt, .npy, .npz or .zarr files, "
                "a table with an id column and numbered columns, or an archive of such files."
            )
        folders = as_paths(options.slides)
        found = choose(found, model, options.encoder, can_prove=bool(folders)) if found else []
        table.check(table_entry(features, table) for features in found if features.kind != "patient")
        originals = {}
        if folders:
            from tilebank.ingest.importers.slide_files import find_originals

            originals = find_originals(folders, {features.name for features in found})
        snapshot = bank.refresh()
        run.check_model(snapshot, found)
        run.plan = plan_import(snapshot, run.request, found, originals, run.failures)
        if options.encoder and folders and run.plan.jobs:
            run.prove(options.encoder)
        require_one_encoder(snapshot, run.request, run.plan.jobs)
        run.store_all()
    return run.report()


class _Import:
    """One call of `import`, and what has become of each file."""

    def __init__(self, bank: Bank, request: ImportRequest) -> None:
        self.bank = bank
        self.request = request
        self.cohort = request.cohort
        self.model = request.model
        self.failures: dict[str, str] = {}
        self.plan = ImportPlan()
        self.rounded = False
        self.dim: int | None = None

    def check_model(self, snapshot: Snapshot, found: list[Features]) -> None:
        """Refuse a model name that a label or an encoder has taken, and settle the vectors' width."""
        if snapshot.find(Column, name=self.model):
            raise ConflictError(f"{self.model!r} is a label in this store, so it cannot name a model. Choose another.")
        held = snapshot.models.get(self.model)
        if held and held.recipe:
            raise other_maker(self.model, "a recipe of its own")
        widths = Counter(features.dim for features in found if features.dim)
        self.dim = held.dim if held else max(widths, key=widths.__getitem__, default=None)

    def prove(self, encoder: str) -> None:
        """Prove that `encoder` made the files, and note it in their provenance.

        Files that name the encoder themselves are taken at their word where no proof can be had.
        """
        from tilebank.ingest.importers.proving import UnprovableError, prove

        try:
            proof = prove(encoder, self.plan.jobs)
        except UnprovableError as error:
            if not all(names_encoder(job.features, encoder) for job in self.plan.jobs):
                raise InputError(f"{error} Nothing was stored. Leave out --encoder to import them unproven.") from error
            log.warning(f"The files name {encoder}, but that is not proven. {error}")
            return
        for job in self.plan.jobs:
            job.provenance.update(encoder=job.provenance["encoder"] or proof.encoder, proven=proof.recipe)

    def store_all(self) -> None:
        bank = self.bank
        jobs = [job for job in self.plan.jobs if not job.is_stored]
        if not (jobs or bank.started) and self.failures:
            return
        action = f"import {self.model} into {self.cohort}"
        with Writer[ImportJob](bank, action) as writer, progress(unit="slide", total=len(jobs)) as bar:
            writer.begin()
            # Also for slides that are done: the table may be new.
            bank.commit(lambda now: reassignment(now, self.cohort, self.plan.patients, overrule=False), "import")
            for job in jobs:
                writer.add(job.slide, self._entries(job), job, "replace" if self.request.replace else "refuse")
                bar.update(self._settle(writer.committed()))
            bar.update(self._settle(writer.wait()))
            bank.commit(self._provenance_updates, "import")

    def _settle(self, slides: list[Written[ImportJob]]) -> int:
        """Note what became of these slides, and drop the rows that they supersede. Returns their number."""
        added = {written.slide.slide_id: written.vectors[0].rows for written in slides if written.vectors}
        self.plan.states |= dict.fromkeys(added, "imported")
        self.failures |= {written.tag.features.label: str(written.error) for written in slides if written.error}
        placed = [written.tag for written in slides if written.vectors and written.tag.scale.tiling != UNPLACED]
        if moved := {job.slide.slide_id: job for job in placed}:
            self.bank.commit(lambda snapshot: self._superseded(snapshot, moved, added), "import")
        return len(slides)

    def _entries(self, job: ImportJob) -> Iterator[Entry]:
        """Read a job's file. It has no entry if it is empty, or if its failure is noted."""
        with recording_failure(self.failures, job.features.label):
            if (vectors := job.features.vectors()).size:
                yield self._entry(job, vectors)
            else:
                self.plan.states[job.slide.slide_id] = "no tissue"

    def _entry(self, job: ImportJob, vectors: np.ndarray) -> Entry:
        if self.dim not in (None, vectors.shape[-1]):
            raise InputError(
                f"Its vectors have {vectors.shape[-1]} values, not {self.dim}. Use another --model for it."
            )
        with np.errstate(over="ignore"):
            if vectors.dtype.kind == "f" and vectors.itemsize > 4 and (vectors.astype(np.float32) != vectors).any():
                self.rounded = True
        embedding = Embedding(self.model, vectors, provenance=job.provenance)
        entry = placing.entry_of(job.features, job.scale, job.slide, embedding, job.tiling)
        job.require_inside_slide(entry.xy)
        return entry

    def _superseded(self, snapshot: Snapshot, jobs: dict[str, ImportJob], rows: dict[str, int]) -> list[Event]:
        """The events that delete rows which an earlier import left unplaced, or placed by a wrong scale."""

        def is_superseded(old: Vectors) -> bool:
            if is_under(old.tiling, UNPLACED):
                return "imported_from" in old.provenance and old.rows == rows[old.slide_id]
            return old.tiling in jobs[old.slide_id].outdated

        held = snapshot.find(Vectors, cohort=self.cohort, slide_id=jobs.keys(), model=self.model)
        old = list(filter(is_superseded, held))
        draft = Draft(snapshot, [vectors.slide_id for vectors in old])
        draft.delete(*old)
        return draft.events()

    def _provenance_updates(self, snapshot: Snapshot) -> list[Event]:
        """Add to the provenance of unchanged vectors what this run knows and the earlier one did not."""
        known = {
            (job.slide.slide_id, job.tiling.tiling): job.provenance
            for job in self.plan.jobs
            if job.features.label not in self.failures and self.plan.states[job.slide.slide_id] == "unchanged"
        }
        events: list[Event] = []
        slide_ids = {slide_id for slide_id, _ in known}
        for held in snapshot.find(Vectors, cohort=self.cohort, slide_id=slide_ids, model=self.model):
            stated = {name: value for name, value in held.provenance.items() if value is not None}
            provenance = held.provenance | known.get((held.slide_id, held.tiling), {}) | stated
            if provenance != held.provenance and "imported_from" in held.provenance:
                events.append(replace(held, provenance=provenance))
        return events

    def report(self) -> pl.DataFrame:
        """Say what happened, and return a row for each slide. Raises an InputError if any file failed."""
        snapshot = self.bank.snapshot
        jobs = self.plan.jobs
        failed = {job.slide.slide_id for job in jobs if job.features.label in self.failures}
        states = {name: state for name, state in self.plan.states.items() if name not in failed}
        jobs = [job for job in jobs if job.slide.slide_id in states and not job.is_stored]
        for lacks, number in Counter(job.scale.lacks for job in jobs).items():
            if lacks:
                log.warning(f"The rows of {count(number, 'slide')} are stored unplaced, without x and y: {lacks}.")
        if len(tilings := Counter(job.tiling.tiling for job in jobs)) > 1:
            described = listing(f"{name} ({count(number, 'slide')})" for name, number in sorted(tilings.items()))
            log.warning(f"The slides are stored under several tilings, which are never used together: {described}.")
        if self.rounded:
            log.warning("float64 values were rounded to float32, the widest type that a store holds.")
        vectors = snapshot.table(Vectors).filter(model=self.model)
        copies = vectors.group_by("content").agg(
            pl.format("{}/{}", "cohort", "slide_id").unique().sort().alias("names"),
            (pl.col("slide_id").is_in(list(states)) & pl.col("cohort").eq(self.cohort)).any().alias("ours"),
        )
        for names in copies.filter("ours", pl.col("names").list.len() > 1)["names"].sort():
            log.warning(f"These slides have the same vectors, so they are copies of one: {listing(names)}.")
        tally = Counter(states.values()) + Counter(forgotten=self.plan.forgotten, failed=len(self.failures))
        log.info(f"{self.model}: {', '.join(f'{number:,} {state}' for state, number in tally.items())}.")
        if self.failures:
            causes = [f"{label}: {cause}" for label, cause in sorted(self.failures.items())]
            raise InputError(f"{count(len(causes), 'file')} could not be imported.\n" + "\n".join(causes))
        ours = vectors.filter(cohort=self.cohort).join(snapshot.table(Grid), on=Grid.KEY, suffix="_grid")
        return (
            pl.DataFrame({"slide_id": list(states), "state": list(states.values())}, {"slide_id": str, "state": str})
            .join(ours.select("slide_id", "patient_id", "tiling", tiles="rows"), on="slide_id", how="left")
            .select("slide_id", "patient_id", "tiling", "tiles", "state")
            .sort("slide_id", "tiling")
        )
