"""Probes at the Atlas paper's size.

Synthetic vectors with a power-law spectrum, unequal classes and patient effects, scored on 10,000 further rows. Two
timings run at a time, on one thread each, by CPU time. In full the baselines would take 40 minutes, so they are timed
in part. For `logistic`, tilebank does all five patient folds and the refit. `LogisticRegressionCV` and `GridSearchCV`
each do the first fold to their own tolerance, and the faster counts five times, with no refit. Where both are stopped
unfinished, the result is a lower bound.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.harness import Figure, speedup
from benchmarks.probe_races import GOAL, SEARCHES, first_fold, our_logistic

# By classes: a baseline is stopped once its five folds would take so many times our time.
STOP_AT = {2: 40, 32: 3}


def run(size=(56_000, 1280)):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        ours = {classes: pool.submit(our_logistic, *size, classes) for classes in reversed(STOP_AT)}
        theirs = {}
        for classes, times in STOP_AT.items():
            limit = times * ours[classes].result()[1] / 5
            theirs[classes] = {name: pool.submit(first_fold, name, limit, *size, classes) for name in SEARCHES}
        for classes, times in STOP_AT.items():
            work, seconds = ours[classes].result()
            (fold, finished), rival = min((timing.result(), name) for name, timing in theirs[classes].items())
            if finished:
                yield speedup(work, seconds, f"`{rival}`, 5 x its first fold", 5 * fold, GOAL)
            else:
                stopped = f"both stopped after {fold:.0f} s of their first fold: over {5 * fold:.0f} s"
                yield Figure(work, f"{seconds:.3g} s", stopped, f"over {times}x", f"{GOAL}x", times >= GOAL)
