from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as oracle

from tilebank.evaluate import metrics
from tilebank.evaluate.objectives import Classes, Regression, Survival


def c_index(time, event, risk):
    return Survival().score("c_index", np.c_[time, event], np.c_[list(risk)]).value


def test_binary_metrics_are_for_the_positive_class():
    random = np.random.default_rng(0)
    truth, scores = (random.random(80) < 0.3).astype(int), random.dirichlet([1, 1], 80).round(1)
    for positive in 0, 1:
        assert Classes(("a", "b"), positive).metrics(truth, scores) == pytest.approx(
            {
                "auroc": oracle.roc_auc_score(truth, scores[:, 1]),
                "auprc": oracle.average_precision_score(truth, scores[:, positive], pos_label=positive),
                "balanced_accuracy": oracle.balanced_accuracy_score(truth, scores.argmax(1)),
                "f1": oracle.f1_score(truth, scores.argmax(1), pos_label=positive),
            }
        )


def test_several_classes_are_averaged_one_against_the_rest():
    random = np.random.default_rng(0)
    truth, scores = random.integers(3, size=80), random.dirichlet([1, 1, 1], 80)
    result = Classes(("a", "b", "c")).metrics(truth, scores)
    assert result["auroc"] == pytest.approx(oracle.roc_auc_score(truth, scores, multi_class="ovr"))
    assert result["auprc"] == pytest.approx(oracle.average_precision_score(truth, scores))
    assert result["f1"] == pytest.approx(oracle.f1_score(truth, scores.argmax(1), average="macro"))


def test_what_the_data_cannot_define_is_nan():
    assert np.isnan(list(Classes(("a", "b")).metrics(np.ones(2), np.array([[0.2, 0.8], [0.6, 0.4]])).values())).all()
    assert np.isnan(c_index([1, 2], [0, 0], [3, 4]))
    assert np.isnan(Regression().metrics(np.full(3, 0.1), np.c_[[1, 2, 3]])["pearson"])


def test_metrics_of_numbers_equal_their_oracles():
    a, b = np.random.default_rng(0).random((2, 5, 3))
    np.testing.assert_allclose(metrics.correlations(a, b), stats.pearsonr(a, b).statistic)
    assert metrics.pearson(a, b).value == pytest.approx(stats.pearsonr(a, b).statistic.mean())
    found = Regression().metrics(a[:, 0], b[:, :1])
    assert found["r2"] == pytest.approx(oracle.r2_score(a[:, 0], b[:, 0]))
    assert found["mae"] == pytest.approx(oracle.mean_absolute_error(a[:, 0], b[:, 0]))


@pytest.mark.parametrize("name", metrics.METRICS)
def test_a_samples_influence_is_what_leaving_it_out_changes(name):
    random, metric = np.random.default_rng(0), metrics.METRICS[name]
    truth, scores = random.integers(3, size=300), random.random((300, 3))
    scores[np.arange(300), truth] += 0.3
    if "classification" not in metric.tasks:
        truth, scores = scores[:, 0] + random.random(300), scores[:, :1]
    if name == "c_index":
        truth = np.c_[truth, random.random(300) < 0.6]
    whole = metric.score(truth, scores, 1)
    without = [metric.score(np.delete(truth, n, 0), np.delete(scores, n, 0), 1).value for n in range(0, 300, 5)]
    change = whole.value - np.array(without)
    np.testing.assert_allclose(whole.influence[::5], change, atol=0.15 * change.std(), rtol=0.1)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 3)), min_size=2, max_size=20))
def test_concordance_counts_comparable_pairs(patients):
    pairs = [
        1 if r1 > r2 else 0.5 if r1 == r2 else 0
        for (t1, e1, r1), (t2, e2, r2) in permutations(patients, 2)
        if e1 and (t1 < t2 or (t1 == t2 and not e2))
    ]
    expected = np.mean(pairs) if pairs else np.nan
    assert c_index(*zip(*patients, strict=True)) == pytest.approx(expected, nan_ok=True)
