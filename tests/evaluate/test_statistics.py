import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from tilebank.errors import InputError
from tilebank.evaluate import delong
from tilebank.evaluate.statistics import auc_covariance, holm, kappas, wilson

# pROC's own results on aSAH: AUC and variance; then Z, p, covariance and the interval of the difference.
MARKERS = {
    "wfns": (0.823678861788618, 0.00146991470882363),
    "ndka": (0.611957994579946, 0.0031908105493913),
    "s100b": (0.731368563685637, 0.00266868245717244),
}
PAIRS = {
    ("wfns", "s100b"): (
        2.20898359144091,
        0.0271757822291882,
        0.00119615567376754,
        0.0104061769564846,
        0.174214419249478,
    ),
    ("wfns", "ndka"): (
        2.79777591868904,
        0.00514557970691098,
        -0.000532967856762438,
        0.0634011709339876,
        0.360040563483357,
    ),
    ("ndka", "s100b"): (
        -1.39077002573558,
        0.164295175223054,
        -0.000756164938056579,
        -0.287691744634191,
        0.0488706064228094,
    ),
}


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_delong_equals_proc(data, a, b):
    frame = pl.read_csv(data / "stats" / "aSAH.csv")
    found = delong(frame["outcome"], frame[a], frame[b])
    assert (found.z, found.p, found.covariance, found.low, found.high) == pytest.approx(PAIRS[a, b], abs=1e-9)
    both = found.auc_a, found.variance_a, found.auc_b, found.variance_b
    assert both == pytest.approx(MARKERS[a] + MARKERS[b], abs=1e-9)
    assert delong(frame["outcome"], frame[a], frame[b], positive="Good").z == pytest.approx(-found.z)


@given(st.integers(0, 10**6), st.integers(2, 20), st.integers(2, 20))
def test_ranks_give_what_comparing_every_pair_gives(seed, cases, controls):
    scores, positive = (
        np.random.default_rng(seed).integers(0, 5, (3, cases + controls)),
        np.arange(cases + controls) < cases,
    )
    pairs = (1 + np.sign(scores[:, :cases, None] - scores[:, None, cases:])) / 2
    auc, covariance = auc_covariance(positive, scores)
    assert auc == pytest.approx([roc_auc_score(positive, row) for row in scores])
    assert covariance == pytest.approx(np.cov(pairs.mean(2)) / cases + np.cov(pairs.mean(1)) / controls)


def test_delong_at_its_edges():
    same = delong([0, 0, 1, 1], [1, 3, 2, 4], [1, 3, 2, 4])
    assert (same.auc_a, same.z, same.p) == (0.75, 0, 1)
    alone = delong([False, False, True], [1, 2, 3], [3, 1, 2])
    assert (alone.auc_a, alone.auc_b) == (1, 0.5) and np.isnan(alone.p)


@pytest.mark.parametrize(
    ("labels", "scores"),
    [
        ([1, 1], [1, 2]),
        ([0, 1, 2], [1, 2, 3]),
        ([0, 1], [1, np.nan]),
        ([0, 1, 1], [1, 2]),
        ([0, np.nan], [1, 2]),
        (["a", None], [1, 2]),
    ],
)
def test_delong_refuses_what_it_cannot_test(labels, scores):
    with pytest.raises(InputError):
        delong(labels, scores, scores)


@given(st.integers(0, 10**6), st.integers(2, 4))
def test_kappa_equals_scikit_learns(seed, classes):
    calls = np.random.default_rng(seed).integers(0, classes, (2, 40))
    assert kappas(calls)[0, 1] == pytest.approx(cohen_kappa_score(*calls), abs=1e-12)


def test_kappa_of_two_raters_with_one_answer_is_undefined():
    kappa = kappas(np.array([[1, 1, 1], [1, 1, 1], [0, 0, 0]]))
    assert np.isnan(kappa[0, 1]) and kappa[0, 2] == 0


def test_holm_and_wilson():
    corrected = holm(np.array([0.04, 0.01, np.nan, 0.03, 0.005, 0.6]))
    assert corrected == pytest.approx([0.09, 0.04, np.nan, 0.09, 0.025, 0.6], nan_ok=True)
    for right in 0, 7, 20:
        assert wilson(right, 20) == pytest.approx(tuple(stats.binomtest(right, 20).proportion_ci(method="wilson")))


def test_the_package_loads_scipy_only_for_delong():
    subprocess.run(
        [sys.executable, "-c", "import sys, tilebank.evaluate; assert 'scipy' not in sys.modules"], check=True
    )
