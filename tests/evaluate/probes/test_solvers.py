import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

from tests.evaluate.probes import oracles
from tests.evaluate.probes.vectors import embeddings
from tilebank.errors import InputError
from tilebank.evaluate.presets import SGD_PRESETS
from tilebank.evaluate.probes import sgd
from tilebank.evaluate.probes.logistic import LogisticProbe
from tilebank.evaluate.probes.ridge import variable_genes

NO_ROWS = np.arange(0)


@given(
    rows=st.integers(30, 200),
    width=st.integers(1, 60),
    classes=st.integers(2, 4),
    strength=st.sampled_from([1e-8, 1e-4, 1e-2, 1.0]),
    scale=st.sampled_from([0.02, 1, 5]),
)
def test_one_strength_gives_scikit_learns_probabilities(rows, width, classes, strength, scale):
    x, y, _ = embeddings(rows, width, classes, seed=rows)
    x = x.astype(float) * scale
    theirs = LogisticRegression(C=strength, class_weight="balanced", solver="newton-cholesky", tol=1e-12)
    with warnings.catch_warnings(action="ignore"):
        expected = theirs.fit(x, y).predict_proba(x)
    np.testing.assert_allclose(LogisticProbe([strength]).fit(x, y).predict_proba(x), expected, atol=3e-3)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_search_scores_and_picks_like_a_converged_grid_search(classes):
    x, y, patients = embeddings(900, 16, classes)
    x, names = x.astype(float), np.array(list("dcba"))[y]
    theirs = oracles.grid_search(StratifiedGroupKFold(5), solver="newton-cholesky", tol=1e-12)
    theirs.fit(x, names, groups=patients)
    ours = clone(LogisticProbe(cv=StratifiedGroupKFold(5))).fit(x, names, patients)
    np.testing.assert_allclose(ours.scores_.mean(0), theirs.cv_results_["mean_test_score"], atol=0.004)
    assert theirs.best_params_["C"] == ours.C_
    assert (ours.predict(x) == theirs.predict(x)).all()


def test_constant_vectors_predict_every_class_alike():
    fitted = LogisticProbe().fit(np.full((40, 3), 0.5), np.arange(40) < 10)
    np.testing.assert_allclose(fitted.predict_proba(np.full((2, 3), 0.5)), 0.5, atol=1e-4)


@pytest.fixture(params=[0, sgd.LARGE_BATCH], ids=["a core each", "stacked"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(sgd, "LARGE_BATCH", request.param)


@pytest.mark.parametrize(("preset", "dtype"), [("paper", "float16"), ("paper", "float32"), ("eva", "float16")])
@pytest.mark.parametrize("classes", [2, 3])
def test_runs_end_at_the_weights_of_plain_torch_loops(preset, dtype, classes, either_way):
    x, y, _ = embeddings(700, 12, classes)
    x = x.astype(dtype)
    schedule = replace(SGD_PRESETS[preset], steps=40)
    runs = [sgd.Fit(np.arange(700), NO_ROWS, 0), sgd.Fit(np.arange(200, 500), NO_ROWS, 1)]
    for run, weights in zip(runs, sgd.fit_linear(x, y, runs, schedule), strict=True):
        start, rows = sgd.draw(run, weights.shape, schedule)
        assert sorted(rows[: -(-len(run.train) // 256)].ravel().tolist())[-len(run.train) :] == run.train.tolist()
        batches = Epochs(rows, -(-len(run.train) // 256))
        layer = oracles.torch_loop(x, y, steps=40, adamw=preset == "eva", start=start, batches=batches)
        np.testing.assert_allclose(weights[:, :-1], layer.weight.detach(), atol=1e-6)
        np.testing.assert_allclose(weights[:, -1], layer.bias.detach(), atol=1e-6)
        assert np.abs(weights - start).max() > 1e-3


class Epochs:
    """A batch sampler that hands out the next epoch of given batches on each pass."""

    def __init__(self, rows, per_epoch):
        self.epochs = (rows[first : first + per_epoch] for first in range(0, len(rows), per_epoch))

    def __iter__(self):
        for batch in next(self.epochs):
            yield batch[batch >= 0].tolist()


def test_validation_keeps_an_early_epoch_when_training_harms_it(either_way):
    x, y, _ = embeddings(400, 8, 2, signal=2)
    y[300:] = 1 - y[300:]
    schedule = replace(SGD_PRESETS["paper"], steps=300, learning_rate=0.003)
    runs = [sgd.Fit(np.arange(300), rows, 0) for rows in (np.arange(300, 400), NO_ROWS)]
    best, last = (
        balanced_accuracy_score(y[300:], sgd.predict_proba(weights, x[300:]).argmax(1))
        for weights in sgd.fit_linear(x, y, runs, schedule)
    )
    assert best > last + 0.1


def test_large_fits_end_at_the_same_weights_on_any_number_of_cores_and_leave_torchs_threads(monkeypatch):
    x, y, _ = embeddings(300, 512, 3)
    runs = [sgd.Fit(np.arange(seed, 300), NO_ROWS, seed) for seed in range(3)]
    schedule, threads, results = replace(SGD_PRESETS["paper"], steps=10), torch.get_num_threads(), []
    for cores in 1, 3:
        monkeypatch.setenv("TILEBANK_CPUS", str(cores))
        torch.set_num_threads(cores)
        results.append(sgd.fit_linear(x, y, runs, schedule))
        assert torch.get_num_threads() == cores
    torch.set_num_threads(threads)
    np.testing.assert_array_equal(*results)


def test_divergence_is_an_error(either_way):
    x, y, _ = embeddings(50, 4, 3)
    schedule = replace(SGD_PRESETS["paper"], steps=20, learning_rate=1e38)
    with pytest.raises(InputError, match="diverged"):
        sgd.fit_linear(x * 100, y, [sgd.Fit(np.arange(50), NO_ROWS, 0)], schedule)


def test_genes_are_ranked_by_variance_on_the_given_rows_among_those_seen_in_every_section():
    rng = np.random.default_rng(0)
    expression = (rng.random((90, 200)) * rng.permutation(200)).astype(np.float32)
    expression[:30, 0], expression[30:60, 0] = 0, 1000
    expression[60:, 1] *= 1000
    expected = 1 + np.argsort(-expression[:60, 1:].var(0))[:50]
    assert variable_genes(expression, np.arange(60), np.arange(90) // 30).tolist() == sorted(expected)


@pytest.mark.parametrize("scale", [0.1, 0.005])
def test_separable_vectors_of_small_spread_are_separated_under_the_heaviest_penalties(scale):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        y = rng.permutation(np.arange(200) % (2 + seed % 2))
        x = (0.5 + scale * (np.eye(3)[y] + rng.normal(0, 0.05, (200, 3)))).astype(np.float16)
        rows = 40 + 7 * seed
        assert (LogisticProbe().fit(x[:rows], y[:rows]).predict(x[rows:]) == y[rows:]).all()
