"""`predict RUN SLIDE...`: an ingest into a temporary store, and `predict` on that."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tilebank.errors import InputError, UsageError, count, listing
from tilebank.evaluate.options import PredictFilesOptions, PredictOptions
from tilebank.evaluate.predict import Fitted, open_fitted, output_file, require_no_flaw, scored, to_predict
from tilebank.evaluate.runs.tables import write_csv
from tilebank.evaluate.runs.training_run import Run
from tilebank.evaluate.slide_files.encoders import RunEncoders
from tilebank.evaluate.slide_files.ingesting import ingests, require_computable
from tilebank.ingest.service import IngestError
from tilebank.ingest.service.ingest import ingest
from tilebank.models.catalogue import resolve_all
from tilebank.names import as_paths
from tilebank.store.bank import Bank
from tilebank.store.io.folder import Folder
from tilebank.store.ledger.creating import has_remains

COHORT = "slides"


class UnscoredError(InputError):
    """Some slides have no score. `predictions` has those of the others, and `causes` says why, by slide."""

    predictions: pl.DataFrame | None
    causes: dict[str, str]


def predict_files(options: PredictFilesOptions) -> pl.DataFrame:
    """Score slide files as `ingest` and `predict` would. All that can be refused is, before a slide is read."""
    paths = as_paths(options.slides)
    if stores := [path for path in paths if str(path).startswith("s3:") or _is_store(path)]:
        raise UsageError(f"{stores[0]} is a store. Say which of its slides to score with --cohort.")
    options = replace(options, slides=paths)
    in_store = PredictOptions(
        options.run, cohort=COHORT, model=options.model, where=options.where, aggregator=options.aggregator
    )
    run = open_fitted(in_store, has_store=False)
    if options.model and isinstance(run, Run):
        raise UsageError("The run knows its models. To name an encoder's weights or record, give --encoder.")
    require_no_flaw(run)
    out = output_file(run, options.out)
    if run.tile_condition:
        require_computable(run.tile_condition.text)
    tile_encoders, slide_encoders = resolve_all(options.encoders)
    encoders = RunEncoders.of(run.models, [*tile_encoders, *slide_encoders])
    steps = ingests(list(run.models), run.tiling, encoders)
    table = None
    with tempfile.TemporaryDirectory(prefix="tilebank-") as folder:
        bank = Bank(Path(folder, "slides.bank"), create="later")
        slide_ids, causes = _ingest(bank, steps, options, encoders.mean_token)
        if slide_ids - causes.keys():
            table, left_out = _scores(run, bank, in_store, options.device)
            causes = left_out | causes
    if table is not None and out is not None:
        write_csv(table, out)
    if causes:
        first = min(causes)
        error = UnscoredError(
            f"{count(len(causes), 'slide')} of {len(slide_ids):,} cannot be scored: {listing(sorted(causes))}. "
            + (causes[first] if len(causes) == 1 else f"The first: {causes[first]}")
        )
        error.predictions, error.causes = table, causes
        raise error
    assert table is not None
    return table


def _is_store(path: Path) -> bool:
    return path.is_dir() and has_remains(Folder.at(path))


def _ingest(
    bank: Bank, steps: Sequence[dict[str, Any]], options: PredictFilesOptions, mean_token: bool
) -> tuple[set[str], dict[str, str]]:
    """Run the ingests. Returns the ids of all slides, and why each that lacks a model does."""
    slide_ids: set[str] = set()
    causes: dict[str, str] = {}
    files = {"paths": options.slides, "slide_table": options.slide_table, "mpp": options.mpp}
    for step in steps:
        own: dict[str, Any] = step if "tiling" in step else step | files
        try:
            rows = ingest(bank, cohort=COHORT, mean_token=mean_token, device=options.device, **own)
        except IngestError as error:
            rows = error.slides
        slide_ids |= set(rows["slide_id"])
        causes = dict(rows.drop_nulls("cause").select("slide_id", "cause").rows()) | causes
        if slide_ids <= causes.keys():
            break
    return slide_ids, causes


def _scores(
    run: Fitted, bank: Bank, options: PredictOptions, device: str | None
) -> tuple[pl.DataFrame, dict[str, str]]:
    """The predictions with the slides behind each, and why other slides were left out."""
    participants, seen = to_predict(run, bank.refresh(), options)
    table = scored(run, participants, seen, device).drop("cohort")
    if "slide_id" not in table.columns:
        slides = participants.slides.group_by("patient_id").agg(pl.col("slide_id").sort().str.join(";"))
        table = table.join(slides, on="patient_id", maintain_order="left")
    dropped = participants.dropped.drop_nulls("slide_id").select("slide_id", "reason")
    causes = {name: f"It was left out: {reason}." for name, reason in dropped.rows()}
    return table.select("slide_id", pl.exclude("slide_id")), causes
