"""The four protocols. Each takes one model and all the folds, and yields a result for each fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from tilebank.errors import UsageError, listing
from tilebank.evaluate.experiment.targets import classes
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.probes.logistic import STRENGTHS, LogisticProbe
from tilebank.evaluate.probes.ridge import COMPONENTS, ridge_pipeline, variable_genes
from tilebank.evaluate.probes.samples import Samples
from tilebank.evaluate.probes.splits import NO_ROWS, Fold, Rows, grouped_folds, groups_by_class
from tilebank.output.progress import log

INNER_FOLDS, MOST_SEEDS = 5, 1000


@dataclass(frozen=True)
class Task:
    """`y` is class numbers and `names` the classes; or `y` has a column for each of `names`, to be regressed."""

    samples: Samples
    y: Rows
    names: list[str]
    options: dict[str, Any]
    choose_genes: bool = False
    positive: str | None = None

    @property
    def objective(self) -> Classes:
        return Classes(tuple(self.names), self.names.index(self.positive)) if self.positive else classes(self.names)


@dataclass(frozen=True)
class Result:
    """Scores for a fold's test rows: a column for each class, or for each of the targets numbered `columns`."""

    scores: Rows
    columns: Rows | None = None
    chosen: dict[str, float] = field(default_factory=dict)


def _logistic(task: Task, model: str, folds: Sequence[Fold]) -> Iterator[Result]:
    x = task.samples.vectors(model)
    for fold in folds:
        rows = np.concatenate([fold.train, fold.validation])
        y, groups = task.y[rows], task.samples.groups[rows]
        if len(fold.validation):
            probe = LogisticProbe(cv=[np.split(np.arange(len(rows)), [len(fold.train)])])
        elif (fewest := groups_by_class(y, groups)[np.unique(y)].min()) > 1:
            probe = LogisticProbe(cv=grouped_folds(y, groups, min(INNER_FOLDS, fewest), None))
        else:  # a class with one patient cannot be cross-validated
            probe = LogisticProbe(strengths=[1.0])
        probe.fit(x[rows], y)
        scores = np.zeros((len(fold.test), len(task.names)))
        scores[:, probe.classes_] = probe.predict_proba(x[fold.test])
        yield Result(scores, chosen={"c": probe.C_})


def _schedule(options: dict[str, Any]) -> Any:
    from tilebank.evaluate.presets import SGD_PRESETS as PRESETS

    if (name := options.get("preset", "paper")) not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. Choose from {listing(PRESETS)}.")
    return replace(PRESETS[name], **{key: value for key, value in options.items() if key not in ("preset", "device")})


def _sgd(task: Task, model: str, folds: Sequence[Fold]) -> Iterator[Result]:
    from tilebank.evaluate.feed import pick_device
    from tilebank.evaluate.probes import sgd

    as_eva = task.options.get("preset") == "eva"
    if as_eva and not all(len(fold.validation) for fold in folds):
        log.warning("As in eva, the best epoch is chosen on the split that is reported, which flatters the score.")
    runs = [sgd.Run(f.train, f.test if as_eva and not len(f.validation) else f.validation, f.seed) for f in folds]
    x, device = task.samples.vectors(model), pick_device(task.options.get("device", "cpu"))
    for fold, weights in zip(folds, sgd.fit_linear(x, task.y, runs, _schedule(task.options), device), strict=True):
        yield Result(sgd.predict_proba(weights, x[fold.test]))


def _ridge(task: Task, model: str, folds: Sequence[Fold]) -> Iterator[Result]:
    x = task.samples.vectors(model)
    sections = task.samples.ids.select("cohort", task.samples.ids.columns[:3][-1]).to_struct().rank("dense").to_numpy()
    for fold in folds:
        train = np.concatenate([fold.train, fold.validation])
        columns = variable_genes(task.y, train, sections) if task.choose_genes else np.arange(len(task.names))
        pipeline = ridge_pipeline(len(train), x.shape[1], len(columns))
        pipeline.fit(x[train].astype(float), task.y[np.ix_(train, columns)].astype(float))
        yield Result(pipeline.predict(x[fold.test].astype(float)).reshape(len(fold.test), -1), columns)


def _eva_preset(options: dict[str, Any]) -> Any:
    from tilebank.evaluate.presets import preset

    return replace(preset("eva"), **{key: value for key, value in options.items() if key != "device"})


def _abmil(task: Task, model: str, folds: Sequence[Fold]) -> Iterator[Result]:
    from tilebank.evaluate.feed import Feed
    from tilebank.evaluate.trainer import fit, predict_outputs

    bags, preset, objective = task.samples.bags(model), _eva_preset(task.options), task.objective
    feed = Feed(bags.sizes, bags.read, task.options.get("device"))
    for fold in folds:
        train, validation, y, groups = fold.train, fold.validation, task.y[fold.train], task.samples.groups[fold.train]
        if not len(validation):  # a quarter of the training patients choose the epoch, if every class can spare one
            spare = groups_by_class(y, groups)[np.unique(y)].min() >= 4
            inner = grouped_folds(y, groups, 4, fold.seed)[0] if spare else (slice(None), NO_ROWS)
            train, validation = train[inner[0]], train[inner[1]]
        fitted = fit(feed, task.y, train, validation, objective, preset, seed=fold.seed)
        scores = objective.scores(predict_outputs(fitted.network, feed, fold.test, preset))
        yield Result(scores, chosen={"epoch": fitted.best_epoch})


@dataclass(frozen=True)
class Protocol:
    """`describe` turns the options given into every setting, for the record. An unseeded fit is made once a split."""

    fit: Callable[[Task, str, Sequence[Fold]], Iterator[Result]]
    describe: Callable[[dict[str, Any]], dict[str, Any]]
    options: tuple[str, ...] = ()
    seeded: bool = False


_TRAINING = ("learning_rate", "batch_size", "patience", "device")
PROTOCOLS = {
    "logistic": Protocol(_logistic, lambda _: {"strengths": STRENGTHS, "inner_folds": INNER_FOLDS}),
    "sgd": Protocol(_sgd, lambda options: asdict(_schedule(options)), ("preset", "steps", *_TRAINING), seeded=True),
    "ridge": Protocol(_ridge, lambda _: {"components": COMPONENTS}, ("genes",)),
    "abmil": Protocol(_abmil, lambda o: asdict(_eva_preset(o)), ("epochs", "bag_size", *_TRAINING), seeded=True),
}


def spellings(training: dict[str, Any]) -> list[dict[str, Any]]:
    """A protocol's settings, and the same as tilebank 0.2.0 recorded them on a processor with AVX-512."""
    if "strengths" not in training:
        return [training]
    return [training, training | {"strengths": (*STRENGTHS[:13], 1389.495494373136, *STRENGTHS[14:])}]


def checked_protocol(
    protocol: str, options: dict[str, Any], *, folds: int, seeds: int, seed: int, shots: list[int]
) -> Protocol:
    if protocol not in PROTOCOLS:
        raise UsageError(f"There is no protocol {protocol!r}. Choose from {listing(PROTOCOLS)}.")
    allowed = {"device", *PROTOCOLS[protocol].options}
    if extra := [name for name in options if name not in allowed] + ["shots"] * (protocol == "ridge" and bool(shots)):
        raise UsageError(f"--{extra[0].replace('_', '-')} is not an option of the {protocol} protocol. Leave it out.")
    if folds < 2 or not 1 <= seeds <= MOST_SEEDS or not 0 <= seed < 2**31:
        raise UsageError(f"A probe needs 2 or more --folds, 1 to {MOST_SEEDS:,} --seeds, and a --seed from 0.")
    for name, value in [*options.items(), *(("shots", number) for number in shots)]:
        if isinstance(value, int | float) and not 0 < value <= 1_000_000:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {value}. It must be above 0, up to a million.")
    return PROTOCOLS[protocol]
