"""Training a run's folds, and their outputs. What the folder holds already is not computed again."""

import io
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import count
from tilebank.evaluate.experiment.experiment import Experiment, short_hash
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.fitting.search import Chosen, Lesson
from tilebank.evaluate.objectives import Learned
from tilebank.evaluate.runs.tables import csv_bytes
from tilebank.evaluate.runs.training_run import Run, history_name, search_name, weights_name
from tilebank.evaluate.trainer import predict_outputs
from tilebank.evaluate.trainer.crew import side_by_side
from tilebank.output.progress import log


def scored_rows(experiment: Experiment[Learned], samples: Samples, fold: FoldRows) -> NDArray:
    """A fold's held-out samples, or all of a test cohort."""
    return fold.test if samples is experiment.samples else np.arange(len(samples.table))


@dataclass(frozen=True)
class Folds:
    """The folds of an unfinished run."""

    run: Run
    experiment: Experiment[Learned]
    _feeds: dict[int, Feed] = field(default_factory=dict, init=False)

    def train(self) -> None:
        """Train the folds that have no network, and save each as it ends."""
        run, experiment = self.run, self.experiment
        left = [fold for fold in experiment.folds if weights_name(fold.number) not in run.hashes]
        if not left:
            return
        feed, lessons = self._feed(experiment.samples), [Lesson.of(experiment, fold, run.preset) for fold in left]
        jobs = [partial(lesson.fit, feed) for lesson in lessons]
        with closing(side_by_side(jobs, feed, run.preset.architecture)) as ended:
            for number, chosen in ended:
                self._save(lessons[number], chosen)

    def outputs(self, samples: Samples) -> list[NDArray]:
        """Each fold's outputs for its `scored_rows` of these samples."""
        return self._outputs(samples, [scored_rows(self.experiment, samples, fold) for fold in self.experiment.folds])

    def training_outputs(self) -> list[NDArray]:
        """Each fold's outputs for the samples that it learned from."""
        return self._outputs(self.experiment.samples, [fold.learning for fold in self.experiment.folds], "training-")

    def inner_outputs(self, fits: list[FoldRows]) -> list[NDArray]:
        """Every cohort's outputs by a network of each inner fold, which is not kept."""
        run, experiment = self.run, self.experiment
        cohorts = experiment.samples, *experiment.external
        digests = [each.digest() for each in cohorts]
        keys = [short_hash(digests, inner.train.tolist(), inner.validation.tolist()) for inner in fits]

        def outputs(lesson: Lesson, feeds: list[Feed]) -> NDArray:
            network = lesson.fit(feeds[0]).fitted.network
            return np.vstack([predict_outputs(network, each, np.arange(len(each.sizes)), run.preset) for each in feeds])

        def job(number: int) -> Callable[[], NDArray]:
            lesson = Lesson.of(experiment, fits[number], run.preset_of(fits[number].number), ", for the covariates")
            return partial(outputs, lesson, [self._feed(each) for each in cohorts])

        names = [f"fold-{inner.number}/outputs-inner-{key}.npy" for inner, key in zip(fits, keys, strict=True)]
        return self._saved(names, job, cohorts)

    def _save(self, lesson: Lesson, chosen: Chosen) -> None:
        run, fold, (fitted, tried) = self.run, lesson.fold, chosen
        for stale in run.weights(fold.number).parent.glob("outputs-*.npy"):
            stale.unlink()
        history = pl.DataFrame(fitted.history).with_columns(kept=pl.col("epoch") == fitted.best_epoch)
        run.write({history_name(fold.number): csv_bytes(history)})
        if tried:
            run.write({search_name(fold.number): csv_bytes(pl.DataFrame(tried))})
        run.save(fold.number, fitted.network)
        watched = len(fold.validation)
        stopping = f"; epoch {fitted.best_epoch} did best on {watched:,} more" if watched else ""
        log.info(f"{lesson.title}: {count(len(history), 'epoch')} on {count(len(fold.train), 'bag')}{stopping}.")

    def _feed(self, samples: Samples) -> Feed:
        """The samples' feed, made when it is first called for: a finished run needs none."""
        if id(samples) not in self._feeds:
            bags = samples.bags()
            self._feeds[id(samples)] = Feed(bags.sizes, bags.read, self.experiment.options.device, bags.positions)
        return self._feeds[id(samples)]

    def _outputs(self, samples: Samples, rows: list[NDArray], part: str = "") -> list[NDArray]:
        """Each fold's outputs for its rows of these samples, computed once for each state of their vectors."""
        run, folds, digest = self.run, self.experiment.folds, samples.digest()

        def job(number: int) -> Callable[[], NDArray]:
            return partial(
                predict_outputs, run.network(folds[number].number), self._feed(samples), rows[number], run.preset
            )

        return self._saved([f"fold-{fold.number}/outputs-{part}{digest}.npy" for fold in folds], job, [samples])

    def _saved(
        self, names: list[str], job: Callable[[int], Callable[[], NDArray]], read: Sequence[Samples]
    ) -> list[NDArray]:
        """The run's arrays of these names. One that it lacks is computed first, by the job of its number."""
        if left := [number for number, name in enumerate(names) if name not in self.run.hashes]:
            largest = max(map(self._feed, read), key=lambda feed: feed.sizes.max())
            with closing(side_by_side([*map(job, left)], largest, self.run.preset.architecture)) as ended:
                for at, outputs in ended:
                    np.save(content := io.BytesIO(), outputs)
                    self.run.write({names[left[at]]: content.getvalue()})
        return [np.load(io.BytesIO(self.run.read(name))) for name in names]
