"""The `sgd` probe at the Atlas paper's size.

Synthetic vectors with a power-law spectrum, unequal classes and patient effects, scored on 10,000 further rows. Both
sides do 2,500 of the protocol's 12,500 steps, on one thread, by CPU time. A step with 32 classes is two products of 21
million operations each, which the loop does with a like kernel; the last row times them alone, and so bounds the gain.
"""

import numpy as np

from benchmarks.harness import Figure
from benchmarks.probe_races import SGD_GOALS, linear, timed


def products(width, classes, steps):
    x, weights = np.ones((256, width), np.float32), np.ones((width, classes), np.float32)
    _, seconds = timed(lambda: sum(x.T.dot(x.dot(weights))[0, 0] for _ in range(steps)))
    return Figure(
        f"`sgd`, {classes} classes, the floor: only the products, on a batch in the cache", f"{5 * seconds:.3g} s"
    )


def run(size=(56_000, 1280), steps=2500):
    for classes in SGD_GOALS:
        yield linear(*size, classes, steps)
    yield products(size[1], max(SGD_GOALS), steps)
