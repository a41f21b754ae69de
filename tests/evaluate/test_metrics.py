from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as oracle

from tilebank.evaluate import metrics


def test_binary_metrics_are_for_the_positive_class():
    random = np.random.default_rng(0)
    truth, scores = (random.random(80) < 0.3).astype(int), random.dirichlet([1, 1], 80)
    for positive in 0, 1:
        assert metrics.classification(truth, scores, positive) == pytest.approx(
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
    result = metrics.classification(truth, scores)
    assert result["auroc"] == pytest.approx(oracle.roc_auc_score(truth, scores, multi_class="ovr"))
    assert result["auprc"] == pytest.approx(oracle.average_precision_score(truth, scores))
    assert result["f1"] == pytest.approx(oracle.f1_score(truth, scores.argmax(1), average="macro"))


def test_what_the_data_cannot_define_is_nan():
    assert np.isnan(list(metrics.classification([1, 1], [[0.2, 0.8], [0.6, 0.4]]).values())).all()
    assert np.isnan(metrics.concordance([1, 2], [0, 0], [3, 4]))
    assert np.isnan(metrics.regression([0.1, 0.1, 0.1], [1, 2, 3])["pearson"])
    assert np.isnan(metrics.mean_interval([0.7, np.nan])[1:]).all()


def test_pearson_and_the_interval_equal_scipys():
    a, b = np.random.default_rng(0).random((2, 5, 3))
    np.testing.assert_allclose(metrics.pearson(a, b), stats.pearsonr(a, b).statistic)
    interval = stats.ttest_1samp(a[:, 0], 0).confidence_interval()
    assert metrics.mean_interval([*a[:, 0], np.nan]) == pytest.approx((a[:, 0].mean(), *interval))


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 3)), min_size=2, max_size=20))
def test_concordance_counts_comparable_pairs(patients):
    pairs = [
        1 if r1 > r2 else 0.5 if r1 == r2 else 0
        for (t1, e1, r1), (t2, e2, r2) in permutations(patients, 2)
        if e1 and (t1 < t2 or (t1 == t2 and not e2))
    ]
    expected = np.mean(pairs) if pairs else np.nan
    assert metrics.concordance(*zip(*patients, strict=True)) == pytest.approx(expected, nan_ok=True)
