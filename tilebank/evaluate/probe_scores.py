"""A saved probe's scores for tiles, slides or patients, each from the folds that never saw the patient."""

from functools import cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tilebank.errors import count
from tilebank.evaluate.classifiers import Ensemble
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.evaluate.runs.probe_run import CLASSIFIERS
from tilebank.evaluate.runs.saved_probe import SavedProbe
from tilebank.names import identifier, split_names
from tilebank.output.progress import log
from tilebank.query.bags.gather import SlideTiles
from tilebank.query.bags.scanning import map_tiles
from tilebank.query.labels.catalog import IDS, PATIENT
from tilebank.query.model_columns import grids_of, require_replaceable, store_column
from tilebank.store.bank import Bank
from tilebank.store.records import Computation

COMMAND = "predict"


class Voters:
    """Which of a probe's folds may score a patient. `seen` has a row for each patient and `fold` that may not."""

    def __init__(self, probe: SavedProbe, seen: pl.DataFrame) -> None:
        barred = seen.group_by(PATIENT).agg("fold").rows()
        self._all = tuple(probe.folds)
        self._own = {(cohort, patient): tuple(sorted({*self._all} - {*folds})) for cohort, patient, folds in barred}
        self._ensemble = cache(lambda folds: Ensemble.of(probe.layers, folds))

    def folds(self, cohort: str, patient_id: str) -> tuple[int, ...]:
        return self._own.get((cohort, patient_id), self._all)

    def ensemble(self, cohort: str, patient_id: str) -> Ensemble:
        return self._ensemble(self.folds(cohort, patient_id))


def of_samples(probe: SavedProbe, samples: Samples, seen: pl.DataFrame) -> tuple[Rows, Rows]:
    """The probabilities for each patient's or slide's mean vector, and the number of folds that gave them."""
    voters, patients = Voters(probe, seen), samples.table[PATIENT].rows()
    vectors = samples.vectors("+".join(samples.participants[0].models))
    scores = [voters.ensemble(*ids).probabilities(vector[None]) for ids, vector in zip(patients, vectors, strict=True)]
    return np.concatenate(scores).astype(float), np.array([len(voters.folds(*ids)) for ids in patients])


def as_tile_column(
    bank: Bank, probe: SavedProbe, participants: Participants, seen: pl.DataFrame, column: str, steps: list[str]
) -> pl.DataFrame:
    """Store each tile's likeliest class and probabilities. Returns each slide's shares of the classes.

    `steps` are those that narrowed the cohort. The other slides then keep their values, if this probe gave them.
    """
    name, classes, snapshot = identifier(column), probe.classes, participants.everyone.snapshot
    cohorts = sorted(split_names(participants.name))
    require_replaceable(bank, name, cohorts, COMMAND)
    tiles = participants.cohort.tiles(participants.models, tiling=participants.tiling)
    voters, names = Voters(probe, seen), pa.array(classes)
    counts: dict[Any, Rows] = {}

    def score(slide: SlideTiles) -> pa.Table:
        scores = map_tiles(slide, voters.ensemble(slide.cohort, slide.patient_id).probabilities)
        likeliest = scores.argmax(1)
        counts[slide[:3]] = np.bincount(likeliest, minlength=len(classes))
        return pa.table([names.take(likeliest), *scores.T], [name, *(f"{name}_{each}" for each in classes)])

    model = {"classifiers": probe.hashes[CLASSIFIERS], "models": probe.models, "tiling": probe.tiling}
    run = {"name": probe.path.resolve().name, "fingerprint": probe.record["fingerprint"], "protocol": probe.method}
    made_by = {"command": COMMAND, "version": snapshot.version, "cohorts": cohorts, "selection": steps}
    made_by |= {"run": run, "seeds": probe.settings["seeds"], "probe": model}
    earlier = bank.snapshot.find(Computation, cohort=cohorts, name=name)
    keep_others = bool(steps) and all(each.made_by.get("probe") == model for each in earlier)
    grids = grids_of(snapshot, tiles.pieces, tiles.tiling)
    store_column(bank, name, cohorts, tiles.pieces, grids, score, made_by, keep_others=keep_others)
    log.info(f"Stored {name} and {name}_CLASS for {count(len(tiles), 'tile')} of {count(len(grids), 'slide')}.")

    slides = pl.DataFrame([slide[:3] for slide in tiles.pieces], IDS, orient="row")
    sizes = np.array([counts[ids] for ids in slides.rows()])
    shares = dict(zip((f"share_{each}" for each in classes), (sizes.T / sizes.sum(1)).round(4), strict=True))
    folds = pl.Series([len(voters.folds(*ids)) for ids in slides[PATIENT].rows()])
    return slides.with_columns(tiles=sizes.sum(1), folds=folds, **shares)
