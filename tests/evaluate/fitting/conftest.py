import numpy as np
import pytest

import tilebank
from tests.evaluate.stores import add_cohort

N = 120


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """`msi` and `score` follow the planted tiles, `braf` follows them too but is often missing, and `noise` nothing."""
    store = tilebank.open(tmp_path_factory.mktemp("fitting") / "study.bank", create=True)
    for cohort, patients in ("tcga", N), ("small", 30):
        high = np.arange(patients) % 3 == 0
        strengths = 8.0 * high + np.arange(patients) / patients
        labels = {
            "msi": [None if i % 10 == 1 else "MSI" if h else "MSS" for i, h in enumerate(high)],
            "braf": [None if i % 4 == 0 else "WT" if h else "MUT" for i, h in enumerate(high)],
            "noise": np.random.default_rng(0).choice(["a", "b", "c"], patients),
            "score": 1000 * strengths + 0.5,
            "level": [None if i % 5 == 0 else -s / 100 for i, s in enumerate(strengths)],
            "months": 50 * np.exp(-strengths / 3),
            "dead": [int(i % 4 > 0) for i in range(patients)],
            "CD8+ cells": ["many" if h else "few" for h in high],
        }
        add_cohort(store, cohort, strengths, **labels)
    return store
