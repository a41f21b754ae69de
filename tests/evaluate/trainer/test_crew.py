import signal
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

from tests.evaluate.bags import narrow, planted
from tests.evaluate.cores import cores
from tilebank.errors import InputError
from tilebank.evaluate import feed as feeds
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes, Survival
from tilebank.evaluate.presets import DEFAULTS
from tilebank.evaluate.trainer import crew, fit
from tilebank.evaluate.trainer.crew import each, side_by_side, with_crew

FEED, SHAPE = Feed.of([np.ones((100, 4))], "cpu"), DEFAULTS["abmil"].architecture


@pytest.mark.parametrize("kind, survival", [*((kind, False) for kind in DEFAULTS), ("abmil", True)])
def test_a_seed_gives_the_same_bits_on_any_number_of_cores_alone_or_beside_others(kind, survival, monkeypatch):
    monkeypatch.setattr(feeds, "pass_tiles", lambda _: 200)
    random = np.random.default_rng(0)
    feed = Feed.of([planted(random, bag % 2, random.integers(3, 150)) for bag in range(12)], "cpu")
    settings = narrow(aggregator=kind, epochs=2, min_batches=1, bag_size=100)
    settings = replace(settings, architecture=replace(settings.architecture, dropout=0.1))
    targets = np.c_[random.random(12), np.ones(12)] if survival else np.arange(12) % 2

    def weights(seed):
        objective = Survival() if survival else Classes(("a", "b"))
        fitted = fit(feed, targets, range(8), range(8, 12), objective, settings, seed=seed)
        return fitted.history, [tensor.tolist() for tensor in fitted.network.state_dict().values()]

    with cores(1):
        expected = weights(1)
    with cores(4):
        ended = dict(side_by_side([partial(weights, seed) for seed in (2, 1)], feed, settings.architecture))
    assert ended[1] == expected != ended[0]


def test_idle_threads_take_parts_of_a_job_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=60)

    def part(number):
        if number < 3:
            together.wait()
        return number, torch.get_num_threads()

    with cores(3):
        assert with_crew(lambda: list(each(part, range(50))), FEED, SHAPE) == [(number, 1) for number in range(50)]


def endless():
    for _ in each(int, count()):
        pass


def test_a_result_comes_while_other_jobs_run_and_an_error_stops_them():
    saved = threading.Event()

    def failing():
        saved.wait(60)
        raise InputError("diverged")

    with cores(2), closing(side_by_side([endless, lambda: "first", failing, endless], FEED, SHAPE)) as ended:
        assert next(ended) == (1, "first")
        saved.set()
        with pytest.raises(InputError, match="diverged"):
            next(ended)


def test_ctrl_c_stops_every_thread():
    before, handler = set(threading.enumerate()), signal.signal(signal.SIGINT, signal.default_int_handler)
    together = threading.Barrier(3, partial(signal.raise_signal, signal.SIGINT), timeout=60)
    jobs = [lambda: "first", *[lambda: (together.wait(), endless())] * 2]
    with cores(2), pytest.raises(KeyboardInterrupt), closing(side_by_side(jobs, FEED, SHAPE)) as ended:
        next(ended)
        threading.Timer(0.1, together.wait).start()
        next(ended)
    signal.signal(signal.SIGINT, handler)
    assert {thread for thread in threading.enumerate() if not isinstance(thread, threading.Timer)} <= before


def test_bags_that_fill_the_memory_go_one_at_a_time_and_none_is_kept(monkeypatch):
    reads = []

    def reads_of_two_passes():
        feed = Feed([100] * 3, lambda bag, rows: reads.append(bag) or np.ones((100, 4)), "cpu")
        reads.clear()
        for bag in [0, 1, 2] * 2:
            feed.fetch(bag, None)
        return len(reads)

    assert reads_of_two_passes() == 3
    for module in crew, feeds:
        monkeypatch.setattr(module, "available_memory", lambda: 1000)
    assert reads_of_two_passes() == 6
    with cores(2):
        assert with_crew(threading.current_thread, FEED, SHAPE) is threading.current_thread()
