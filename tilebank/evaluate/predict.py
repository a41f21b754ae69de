"""`predict`: apply a run's networks, or a probe's classifiers, to any store that has the same features."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tilebank.errors import InputError, QueryError, UsageError, count, listing
from tilebank.evaluate import familiarity, probe_scores
from tilebank.evaluate.estimates import COUNTED_AS, estimate
from tilebank.evaluate.experiment import events, targets
from tilebank.evaluate.experiment.experiment import features
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.metrics import metrics_of
from tilebank.evaluate.objectives import Classes, SeveralLabels
from tilebank.evaluate.options import PredictOptions
from tilebank.evaluate.runs.folders import read_record
from tilebank.evaluate.runs.records import differences
from tilebank.evaluate.runs.run_folder import PEOPLE
from tilebank.evaluate.runs.saved_probe import SavedProbe
from tilebank.evaluate.runs.tables import write_csv
from tilebank.evaluate.runs.training_run import FILES, Run
from tilebank.names import FilePath, model_name, split_names
from tilebank.options import takes
from tilebank.output.progress import log
from tilebank.query import people
from tilebank.query.cohort import Cohorts, version_to_read
from tilebank.query.labels.catalog import IDS, PATIENT
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.records import Slide, Vectors
from tilebank.store.scales import require_one_scale
from tilebank.store.snapshot import Snapshot

Fitted = Run | SavedProbe


def open_fitted(options: PredictOptions, has_store: bool = True) -> Fitted:
    """The run of `train` or `probe` that is to predict. What it cannot do is refused."""
    path = Path(options.run if isinstance(options.run, str | os.PathLike) else options.run.path).expanduser()
    record = read_record(path)
    run: Fitted
    if record["kind"] == SavedProbe.kind:
        run = SavedProbe.open(path, record, options.model)
    else:
        run = Run.open(options.run).given(options.aggregator)
        if run.is_own:
            run.network(0)  # a class that is missing or changed is refused before any slide is read
    if _is_of_tiles(run) and options.column is None:
        store = "" if has_store else "a STORE, --cohort and "
        raise UsageError(
            f"The probe in {path} scores tiles. Give {store}--column NAME, the tile column for its scores."
        )
    if options.column is not None and not _is_of_tiles(run):
        raise UsageError(
            f"The run in {path} scores whole slides or patients, so it gives no tile column. Leave out --column, or "
            "give a `probe` of a tile label, or one made with --per tile."
        )
    return run


def _is_of_tiles(run: Fitted) -> bool:
    return isinstance(run, SavedProbe) and run.per == "tile"


def require_no_flaw(run: Fitted) -> None:
    if run.flaw:
        column = run.settings["event"]
        raise InputError(
            f"The run took {column} for the event, so its risks are wrong. Train with --censored {column}."
        )


def with_features(
    run: Fitted, participants: Participants, model: Any = None, trust_model: bool = False
) -> Participants:
    """The participants who have the run's features. Another recipe, tiling or tile condition is refused."""
    require_no_flaw(run)
    snapshot, trained, tiling = participants.everyone.snapshot, run.models, run.tiling
    models = split_names(model or trained)
    if own := tilings.by_model(tiling["name"]):  # this store may call the models otherwise
        named = {model_name(new): own[old] for old, new in zip(trained, models, strict=False)}
        tiling = tiling | {"name": tilings.joint_name(named)}
    held = features(snapshot, models, tiling["name"])
    if own:  # twins differ in pixels, so their joint rule has none, though one model of a probe has
        held["tiling"]["rule"].pop("tile_px", None)
    if len(held["models"]) != len(trained):
        raise InputError(f"The run was trained on {'+'.join(trained)}. Give --model as many models, in that order.")
    for (name, old), new in zip(trained.items(), held["models"].values(), strict=True):
        if changes := differences(old | {"origin": None}, new | {"origin": None}):
            raise QueryError(
                f"The run is pinned to another recipe of {name} ({listing(changes)}). "
                "Encode the slides with the run's recipe, which its run.json gives."
            )
        if old["origin"] != new["origin"] and not trust_model:
            raise QueryError(
                f"{name} has no recipe, and this store's is not the one that the run was trained on, so nothing shows "
                "that one encoder made both. If it did, pass --trust-model."
            )
    per_slide = next(iter(run.cohorts.values()))["per"] == "slide"
    if not _is_of_tiles(run):  # there the condition only chose what to learn from, such as the annotated tiles
        participants = participants.pinned_to(run.tile_condition)
    participants = participants.with_models(models, tiling["name"], "slide" if per_slide else None)
    if changes := differences(tiling, held["tiling"]):
        raise QueryError(f"The run is pinned to another tiling ({listing(changes)}). Ingest the slides with its rule.")
    if run.record["store"]["uuid"] == snapshot.uuid:  # a tiling of release 0.2.0 may hold other scales than the run's
        both = [slides.select(Slide.KEY) for slides in (run.table("slides.csv"), participants.cohort.ids)]
        require_one_scale(snapshot, pl.concat(both), participants.models, tiling["name"])
    return participants


def trained_on(run: Fitted, snapshot: Snapshot, slides: pl.DataFrame) -> pl.DataFrame:
    """The patient and `fold` wherever a fold learned from one of these slides' patients, under any name."""
    used, splits = run.table("slides.csv"), run.splits
    seen = splits.filter(pl.col("part") != "test")
    names = {origin: name for name, origin in run.record["origins"].items()}
    renamed = {name: names[origin] for name, origin in snapshot.origins.items() if origin in names}
    then = pl.col("cohort").replace_strict(renamed, default=None, return_dtype=pl.String)
    found = [slides.join(seen, left_on=[then, "patient_id"], right_on=PATIENT).select(*PATIENT, "fold")]
    told_here = people.links(snapshot).with_columns(cohort=then)
    known = [people.named_links(used), told_here]
    if PEOPLE in run.hashes:
        known.append(people.unhashed_links(snapshot, run.table(PEOPLE)))
    theirs = pl.concat(known).join(seen.select(*PATIENT, "fold"), on=PATIENT)
    found.append(people.same_people(snapshot, slides, theirs))
    stored = snapshot.table(Slide).select(IDS)
    stored = stored.with_columns(people.person_key(stored, snapshot))
    asked = slides.select(*PATIENT, people.person_key(slides, snapshot)).unique()
    stored = stored.join(asked, on="person", how="semi")  # a copy gives its person away in every cohort
    for kind, column in (Slide, "fingerprint"), (Vectors, "content"):
        # Copies of a slide are never on two sides of a fold. What is on two sides is a placeholder.
        links = used.select(*PATIENT, column).join(splits, on=PATIENT)
        on_two_sides = links.filter((pl.col("part") == "test").n_unique().over(column, "fold") > 1)
        links = links.join(on_two_sides, on=column, how="anti").filter(pl.col("part") != "test")
        here = snapshot.table(kind).select("cohort", "slide_id", column).join(stored, on=["cohort", "slide_id"])
        copies = here.join(links.select(column, "fold"), on=column).select("person", "fold")
        found.append(asked.join(copies, on="person").select(*PATIENT, "fold"))
    return pl.concat(found).unique()


def _to_score(run: Fitted, snapshot: Snapshot, cohort: Cohorts, where: str | None) -> Participants:
    """The selected patients, with the run's labels if they have them. Those only serve the metrics."""
    if _is_of_tiles(run):
        return Participants.of(snapshot, cohort, where, without_normal=run.leaves_normal_out)
    try:
        labelled = Participants.of(snapshot, cohort, where, {"label": run.label}, run.status, run.leaves_normal_out)
    except QueryError:
        return Participants.of(snapshot, cohort, where, without_normal=run.leaves_normal_out)
    try:
        return targets.respelled(labelled, run.objective).with_events()
    except InputError as error:
        log.warning(f"No metrics: {error}")
        return replace(labelled, slides=labelled.slides.with_columns(event=pl.lit(None, pl.String)))


@takes(PredictOptions)
def predict(bank: Bank, options: PredictOptions) -> pl.DataFrame:
    """Score each patient by the mean of the folds that never trained on them. `folds` counts those.

    `model` is this store's name for the run's model, if it has another. A patient without tiles gets no row. Normal
    tissue is left out if training left it out. `unfamiliarity` is over 1 where a slide is unlike the training slides.

    A probe of tiles needs a `column`. It stores each tile's likeliest class there and its probabilities as
    `column_CLASS`, and returns each slide's shares of the classes. Of a probe's several models, `model` chooses one.
    """
    run, snapshot = open_fitted(options), version_to_read(bank, options.cohort)
    out = output_file(run, options.out)
    participants, seen = to_predict(run, snapshot, options)
    if isinstance(run, SavedProbe) and options.column is not None:
        steps = [*participants.steps, *([f"where {options.where}"] if options.where else [])]
        table = probe_scores.as_tile_column(bank, run, participants, seen, options.column, steps)
    else:
        table = scored(run, participants, seen, options.device)
    if out is not None:
        write_csv(table, out)
    if "label" in table.columns:
        _report_metrics(run, snapshot, table.drop_nulls(), took_part=not seen.join(table, on=PATIENT).is_empty())
    return table


def output_file(run: Fitted, path: FilePath | None) -> Path | None:
    """Where the predictions may be written."""
    out = None if path is None else Path(path).expanduser()
    if out is not None:
        if out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".tsv", ".json"):
            raise UsageError(f"Predictions are written as CSV, so {out.name} would be misnamed. End it in .csv.")
        own = {*FILES, *run.hashes}
        if out.is_dir() or any(out.resolve() == (run.path / name).resolve() for name in own):
            raise InputError(f"{out} is a folder, or one of the run's own files. Give another file as --out.")
    return out


def to_predict(run: Fitted, snapshot: Snapshot, options: PredictOptions) -> tuple[Participants, pl.DataFrame]:
    """Who can be scored, and which folds learned from them."""
    if run.settings.get("covariate"):
        log.warning("These scores are of the slides alone. The run's covariates served only its comparison.")
    participants = _to_score(run, snapshot, options.cohort, options.where)
    seen = trained_on(run, snapshot, participants.cohort.ids)
    unusable = seen.filter(pl.len().over(PATIENT) == len(run.folds))
    participants = with_features(run, participants, options.model, options.trust_model)
    participants = participants.keep(
        participants.slides.join(unusable, on=PATIENT, how="anti"), "every fold trained on them"
    )
    log.info(participants.summary())
    if known := seen.join(participants.slides, on=PATIENT, how="semi").n_unique(PATIENT):
        log.info(f"{count(known, 'patient')} took part in the run, and only folds that held them out score them.")
    return participants, seen


def scored(run: Fitted, participants: Participants, seen: pl.DataFrame, device: str | None) -> pl.DataFrame:
    """The participants' samples with their scores."""
    samples, objective = Samples.of_bags(participants), run.learned if isinstance(run, Run) else run.objective
    if isinstance(run, SavedProbe):
        scores, votes = probe_scores.of_samples(run, samples, seen)
    else:
        scores, votes = _network_scores(run, samples, seen, device)
    table = samples.table.with_columns(**dict(zip(objective.columns, scores.T, strict=True)))
    if isinstance(objective, Classes):
        table = table.with_columns(predicted=np.array(objective.names)[scores.argmax(1)])
    if isinstance(objective, SeveralLabels):
        for name, part, place in zip(objective.names, objective.parts, objective.places, strict=True):
            if isinstance(part, Classes):
                table = table.with_columns(pl.Series(f"{name}_predicted", part.names)[scores[:, place].argmax(1)])
    table = table.with_columns(folds=votes)
    if isinstance(run, Run):
        table = familiarity.with_distances(table, run, samples)
    # An older run gives the event as typed, like its own table.
    return events.as_numbers(table) if "censored" in run.settings else table


def score_of_patient(
    run: Run, snapshot: Snapshot, slide: Slide, device: str | None, **features: Any
) -> dict[str, Any] | None:
    """The scores that `predict` gives a slide's patient, and their number of `slides`, if several make one bag."""
    everyone = _to_score(run, snapshot, slide.cohort, None)
    slides = everyone.slides.filter(patient_id=slide.patient_id)
    own = with_features(run, replace(everyone, slides=slides, dropped=everyone.dropped.clear()), **features)
    samples = Samples.of_bags(own)
    if "slide_id" in samples.table or len(own.slides) == 1:
        return None
    [scores], _ = _network_scores(run, samples, trained_on(run, snapshot, own.slides), device)
    return dict(zip(run.objective.columns, scores, strict=True)) | {"slides": len(own.slides)}


def _network_scores(run: Run, samples: Samples, seen: pl.DataFrame, device: str | None) -> tuple[Rows, Rows]:
    """Each bag's mean scores, and the number of folds that gave them."""
    from tilebank.evaluate.feed import Feed
    from tilebank.evaluate.trainer import predict_outputs

    table, read = samples.table.with_row_index(), samples.bags()
    feed = Feed(read.sizes, read.read, device, read.positions)
    sums, votes = np.zeros((len(table), len(run.learned.columns))), np.zeros(len(table), int)
    for fold in run.folds:
        bags = table.join(seen.filter(fold=fold), on=PATIENT, how="anti")["index"].sort().to_numpy()
        if len(bags):
            sums[bags] += run.learned.scores(predict_outputs(run.network(fold), feed, bags, run.preset))
            votes[bags] += 1
    return sums / votes[:, None], votes


def _report_metrics(run: Fitted, snapshot: Snapshot, table: pl.DataFrame, took_part: bool) -> None:
    objective = run.objective
    if isinstance(objective, Classes):
        table = table.filter(pl.col("label").is_in(objective.names))
    if table.is_empty():
        return
    table = table.with_columns(people.person_key(table, snapshot).alias(COUNTED_AS))
    try:
        figures = {name: estimate(table, objective, name) for name in metrics_of(objective.task)}
    except InputError as error:  # the predictions stand without the labels
        return log.warning(f"No metrics: {error}")
    shown = ", ".join(f"{name} {replace(figure, cross_validated=took_part)}" for name, figure in figures.items())
    positive = f" The positive class is {run.positive}." if run.positive else ""
    who = count(table.n_unique(COUNTED_AS), "labelled patient")
    log.info(f"On {who}: {shown}, with 95% intervals over patients.{positive}")
    log.info("These score the folds' mean prediction. The run's own figures are means of each fold's score.")
