"""The probes' solvers beside their baselines, on synthetic vectors: one thread each, by CPU time."""

import signal
import time
from functools import cache, partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold
from threadpoolctl import threadpool_limits

from benchmarks.harness import speedup
from tests.evaluate.probes import oracles
from tests.evaluate.probes.vectors import embeddings
from tilebank.evaluate.presets import SgdSchedule
from tilebank.evaluate.probes import sgd
from tilebank.evaluate.probes.logistic import LogisticProbe

HELD_OUT, GOAL = 10_000, 3
SGD_GOALS = {2: 10, 32: 6}  # by classes
SEARCHES = ("LogisticRegressionCV", "GridSearchCV")


def timed(work):
    torch.set_num_threads(1)
    with threadpool_limits(1):
        start = time.process_time()
        return work(), time.process_time() - start


@cache
def problem(rows, width, classes):
    x, y, patients = embeddings(rows + HELD_OUT, width, classes, signal=1 if classes == 2 else 2.5)
    name = f"{rows:,} x {width:,}, {classes} classes"
    return name, x[:rows], y[:rows], patients[:rows], x[rows:].astype(np.float32), y[rows:]


def timed_until(seconds, work):
    """Its seconds of CPU, and whether it finished before it was stopped."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return timed(work)[1], True
    except TimeoutError:
        return seconds, False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@cache
def patient_folds(rows, width, classes):
    _, stored, y, patients, *_ = problem(rows, width, classes)
    return list(StratifiedGroupKFold(5).split(stored, y, patients))


def search(name, folds, refit):
    """One of scikit-learn's two ways to choose the strength."""
    if name == "GridSearchCV":
        return oracles.grid_search(folds).set_params(refit=refit)
    options = {"class_weight": "balanced", "scoring": "balanced_accuracy", "max_iter": 10_000, "refit": refit}
    return LogisticRegressionCV(Cs=oracles.STRENGTHS, l1_ratios=(0,), cv=folds, use_legacy_attributes=False, **options)


def our_logistic(*shape):
    """The row's name, and our seconds."""
    (name, stored, y, _, test_x, test_y), folds = problem(*shape), patient_folds(*shape)
    fitted, seconds = timed(lambda: LogisticProbe(cv=folds).fit(stored, y))
    return (
        f"`logistic`, {name}; balanced accuracy {balanced_accuracy_score(test_y, fitted.predict(test_x)):.4f}",
        seconds,
    )


def first_fold(name, limit, *shape):
    """The seconds of a search's first fold, without the refit, and whether it finished within `limit`."""
    _, stored, y, *_ = problem(*shape)
    return timed_until(limit, partial(search(name, patient_folds(*shape)[:1], False).fit, stored.astype("f4"), y))


def logistic(*shape):
    """Against the faster of the two whole searches. `GridSearchCV` is stopped once it is the slower."""
    (work, ours), (_, stored, y, _, test_x, test_y) = our_logistic(*shape), problem(*shape)
    x, (path, grid) = stored.astype("f4"), (search(name, patient_folds(*shape), True) for name in SEARCHES)
    _, theirs = timed(lambda: path.fit(x, y))
    theirs, grid_won = timed_until(theirs, lambda: grid.fit(x, y))
    rival = "`GridSearchCV`" if grid_won else "`LogisticRegressionCV` (`GridSearchCV` was slower)"
    accuracy = balanced_accuracy_score(test_y, (grid if grid_won else path).predict(test_x))
    return speedup(f"{work} against {accuracy:.4f}", ours, rival, theirs, GOAL)


def linear(rows, width, classes, steps):
    name, stored, y, _, test_x, test_y = problem(rows, width, classes)
    x = stored.astype(np.float32)
    runs = [sgd.Fit(np.arange(rows), np.arange(0), seed) for seed in range(5)]
    schedule = SgdSchedule(adamw=False, cosine_by_epoch=False, steps=steps)
    oracles.torch_loop(x[:512], y[:512], steps=1)  # torch's optimisers import a compiler on first use
    weights, our_time = timed(lambda: sgd.fit_linear(stored, y, runs, schedule))
    layers, their_time = timed(lambda: [oracles.torch_loop(x, y, seed=seed, steps=steps) for seed in range(5)])
    ours = np.mean([balanced_accuracy_score(test_y, sgd.predict_proba(w, test_x).argmax(1)) for w in weights])
    theirs = np.mean([balanced_accuracy_score(test_y, oracles.layer_predictions(one, test_x)) for one in layers])
    work = f"`sgd`, 5 seeds of {steps:,} steps, {name}; balanced accuracy {ours:.4f} against {theirs:.4f}"
    return speedup(work, our_time, "`DataLoader` loop", their_time, SGD_GOALS[classes])
