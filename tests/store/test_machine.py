"""Random operations on a store, and rough treatment of it, held to a plain dict."""

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.store.lab import ORDINARY, ROUGH, Lab, play

pytestmark = pytest.mark.usefixtures("no_rival")


class StoreActsLikeADict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.lab = Lab()

    def teardown(self):
        self.lab.close()

    @rule(event=st.sampled_from([*ORDINARY, *ROUGH]), rng=st.randoms(use_true_random=True))
    def happen(self, event, rng):
        event(self.lab, rng)

    @invariant()
    def reads_match(self):
        self.lab.check()


TestStoreActsLikeADict = StoreActsLikeADict.TestCase
TestStoreActsLikeADict.settings = settings(max_examples=5, stateful_step_count=20, phases=[Phase.generate])


@pytest.mark.parametrize("seed", range(2 * len(ROUGH)))
def test_a_rough_round_ends_with_the_right_data_or_a_named_error(seed):
    assert play(seed)
