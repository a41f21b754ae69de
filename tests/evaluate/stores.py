"""Small stores of synthetic bags."""

import numpy as np
import polars as pl

from tests.evaluate.bags import planted

RECIPE = {"weights": "synthetic"}
QUICK = {"aggregator": "mean", "epochs": 8, "learning_rate": 0.1}


def add_cohort(store, cohort, strengths, seed=0, model="m", recipe=RECIPE, **labels):
    """Patient `00i` has one slide of 12 tiles in a row of 4, the last three of them shifted by `strengths[i]`."""
    random, ids = np.random.default_rng([seed, *cohort.encode()]), [f"{i:03}" for i in range(len(strengths))]
    xy = np.array([(256.0 * (tile % 4), 256.0 * (tile // 4)) for tile in range(12)])
    with store.batch():
        for patient, strength in zip(ids, strengths, strict=True):
            names = {"cohort": cohort, "patient_id": patient, "slide_id": f"{cohort}-{patient}", "model": model}
            store.add(**names, vectors=planted(random, strength, 12), xy=xy, tile_um=256, recipe=recipe)
    if labels:
        store.add_labels(pl.DataFrame({"patient_id": ids, **labels}), cohort=cohort)
