import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test

from tilebank.evaluate.survival.cox import fit_cox, search_cox
from tilebank.evaluate.survival.curves import hazard_ratio, kaplan_meier, log_rank

EXACT = {"precision": 1e-12, "r_precision": 1e-15}


def cohort(seed, patients=60, width=4, tied=True, effect=1.0):
    random = np.random.default_rng(seed)
    x = random.normal(3, 1, (patients, width)) * random.uniform(0.5, 2, width)
    time = random.exponential(5 * np.exp(-effect * (x[:, 0] - x[:, 0].mean())))
    return x, np.floor(time) if tied else time, random.random(patients) < 0.7


@pytest.mark.parametrize(("seed", "tied"), [(0, True), (1, True), (2, False)])
def test_curves_log_rank_and_hazard_ratio_equal_lifelines(seed, tied):
    x, time, event = cohort(seed, tied=tied)
    group = x[:, 0] > np.median(x[:, 0])
    for own in group, ~group:
        ours, theirs = kaplan_meier(time[own], event[own]), KaplanMeierFitter().fit(time[own], event[own])
        assert ours["time"].to_list() == list(theirs.timeline)
        counts = theirs.event_table[["at_risk", "observed", "censored"]].to_numpy()
        np.testing.assert_array_equal(ours["at_risk", "events", "censored"], counts)
        curve = np.c_[theirs.survival_function_, theirs.confidence_interval_]
        np.testing.assert_allclose(ours["survival", "low", "high"], curve, atol=1e-12)
    test = logrank_test(time[group], time[~group], event[group], event[~group])
    assert log_rank(time, event, group) == pytest.approx((test.test_statistic, test.p_value), rel=1e-9)
    fitted = CoxPHFitter().fit(pd.DataFrame({"t": time, "e": event, "g": group}), "t", "e", fit_options=EXACT)
    expected = np.exp([*fitted.params_, *fitted.confidence_intervals_.iloc[0]])
    assert hazard_ratio(time, event, group) == pytest.approx(expected, rel=1e-6)


def test_what_the_events_cannot_tell_is_undefined():
    time, early = np.arange(1.0, 7), np.arange(6) < 3
    everyone, nobody = np.ones(6, bool), np.zeros(6, bool)
    for event, group in (early, early), (early, ~early), (everyone, early), (nobody, early), (early, everyone):
        assert np.isnan(hazard_ratio(time, event, group)).all()
    assert np.isnan([*log_rank(time, nobody, early), *log_rank(time, early, everyone)]).all()


@pytest.mark.parametrize(("patients", "width", "penalty"), [(60, 4, 0.01), (20, 30, 1.0)])
def test_penalised_risks_equal_lifelines(patients, width, penalty):
    x, time, event = cohort(3, patients, width)
    table = pd.DataFrame(x).assign(t=time, e=event)
    theirs = CoxPHFitter(penalizer=penalty).fit(table, "t", "e", fit_options=EXACT)
    ours = fit_cox(np.c_[x, np.ones(patients)], np.c_[time, event], penalty)  # a constant column changes nothing
    np.testing.assert_allclose(ours.weights, [*theirs.params_, 0], atol=1e-5)
    np.testing.assert_allclose(
        ours.risk(np.c_[x, np.ones(patients)]), theirs.predict_log_partial_hazard(table), atol=1e-4
    )


def test_noise_gets_a_heavier_penalty_than_signal():
    inner = [np.flatnonzero(np.arange(150) % 5 != fold) for fold in range(5)]
    noise, signal = (cohort(4, 150, 10, False, effect) for effect in (0, 2))
    heavy, light = (search_cox(x, np.c_[time, event], inner).penalty for x, time, event in (noise, signal))
    assert heavy >= 1 and light <= 0.1
