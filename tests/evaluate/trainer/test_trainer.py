import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.evaluate.bags import narrow, planted
from tilebank.errors import InputError
from tilebank.evaluate import feed as feeds
from tilebank.evaluate import metrics
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.heatmaps.saliency import explain
from tilebank.evaluate.objectives import Classes, Regression, Survival
from tilebank.evaluate.presets import preset
from tilebank.evaluate.trainer import Trainer, batches, fit, predict_outputs, rates

BINARY = Classes(("a", "b"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def cohort(strengths, device="cpu", **options):
    random = np.random.default_rng(0)
    return Feed.of([planted(random, strength, **options) for strength in strengths], device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["transformer", "abmil", "mean"])
def test_sixteen_patients_take_enough_steps_to_learn_features_of_any_scale(kind, device):
    labels, random = np.arange(76) % 2, np.random.default_rng(0)
    feed = Feed.of([0.7 + planted(random, 4 * label) / 100 for label in labels], device)
    settings = narrow(aggregator=kind, learning_rate=2e-3)
    network = fit(feed, labels, range(16), [], BINARY, settings).network
    scores = BINARY.scores(predict_outputs(network, feed, range(16, 76), settings))
    assert roc_auc_score(labels[16:], scores[:, 1]) > 0.9


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name, kind", [("default", "transformer"), ("default", "abmil"), ("stamp", "transformer")])
def test_a_seed_repeats_a_run_and_leaves_the_callers_generator_alone(name, kind, device):
    labels = np.arange(12) % 2
    feed = cohort(labels, device, tiles=60 if device == "cpu" else 900)
    settings = narrow(name, kind, epochs=2, bag_size=30) if device == "cpu" else preset(name, kind)

    def outputs(seed):
        network = fit(feed, labels, range(8), range(8, 12), BINARY, settings, seed=seed).network
        return predict_outputs(network, feed, range(12), settings)

    first = outputs(1)
    torch.rand(3)
    before = torch.get_rng_state()
    assert np.array_equal(first, outputs(1)) and not np.allclose(first, outputs(2))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name, kind", [("default", "transformer"), ("stamp", "transformer"), ("eva", "abmil")])
def test_a_gpu_gives_one_result_whether_or_not_the_bags_fit_and_agrees_with_the_cpu(name, kind, device, monkeypatch):
    random, labels, settings = np.random.default_rng(0), np.arange(24) % 2, preset(name, kind)
    bags = [planted(random, 3 * label, random.integers(5, 3000)).astype(np.float16) for label in labels]
    resident = Feed.of(bags, device)
    monkeypatch.setattr(feeds, "RESIDENT_SHARE", 0)
    streamed = Feed.of(bags, device)
    assert resident.resident is not None and streamed.resident is None

    a, b = (fit(feed, labels, range(16), range(16, 24), BINARY, settings) for feed in (resident, streamed))
    assert a.history == b.history
    scores = [
        BINARY.scores(predict_outputs(a.network, f, range(24), settings)) for f in (resident, Feed.of(bags, "cpu"))
    ]
    np.testing.assert_allclose(*scores, atol=3e-3)
    maps = [explain(a.network, bags[1], torch.device(name)).evidence for name in (device, "cpu")]
    np.testing.assert_allclose(*maps, atol=1e-2)


def test_training_stops_after_its_patience_and_restores_the_best_epoch():
    labels = np.random.default_rng(0).permutation(40) % 2
    feed, settings = cohort([0] * 40), narrow(aggregator="abmil", learning_rate=0.01, patience=3)
    fitted = fit(feed, labels, range(30), range(30, 40), BINARY, settings)

    losses = [row["validation_loss"] for row in fitted.history]
    assert fitted.best_epoch == np.argmin(losses) == len(losses) - 4
    scores = BINARY.scores(predict_outputs(fitted.network, feed, range(30, 40), settings))
    weights = 1 - np.bincount(labels[:30]) / 30
    assert min(losses) == pytest.approx(np.mean(-np.log(scores[range(10), labels[30:]]) * weights[labels[30:]]), 1e-5)


@pytest.mark.parametrize("name, samples", [("default", 3), ("eva", 1)])
def test_tiles_are_drawn_afresh_each_epoch_unless_fixed_and_other_bags_are_never_read(name, samples, monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.feed.SMALL_BAG_BYTES", 0)
    bag, seen = planted(np.random.default_rng(0), 0, tiles=200), {}

    def read(index, rows):
        seen.setdefault(index, set()).add(None if rows is None else tuple(rows))
        return bag if rows is None else bag[rows]

    feed = Feed([200] * 6, read, "cpu")
    fit(feed, [0, 1] * 3, [1, 2], [3, 4], BINARY, narrow(name, "abmil", epochs=3, bag_size=10, standardise=False))
    assert len(seen[1]) == samples and all(len(set(rows)) == 10 for rows in seen[1])
    assert (seen[3] == {None}) == (name == "default") and 5 not in seen


@pytest.mark.parametrize(
    "name, kind, trained, judged",
    [
        ("default", "abmil", [5, 8, 50, 512], [100, 2048]),
        ("default", "mean", [5, 12, 100, 512], [100, 2048]),
        ("stamp", "abmil", [5, 12, 100, 512], [100, 3000]),
    ],
)
def test_how_many_tiles_train_and_judge_an_epoch(name, kind, trained, judged, monkeypatch):
    monkeypatch.setattr("tilebank.evaluate.feed.SMALL_BAG_BYTES", 0)
    sizes, bag, seen = [5, 12, 100, 3000, 100, 3000], planted(np.random.default_rng(0), 0, tiles=3000), {}

    def read(index, rows):
        seen[index] = set(range(sizes[index]) if rows is None else rows)
        return bag[sorted(seen[index])]

    fit(Feed(sizes, read, "cpu"), [0, 1] * 3, range(4), [4, 5], BINARY, narrow(name, kind, epochs=1))
    assert [len(seen[index]) for index in range(6)] == trained + judged


def test_the_default_abmil_keeps_the_running_average_of_its_epochs():
    random, settings = np.random.default_rng(0), narrow("default", "abmil", epochs=6)
    feed, targets = Feed.of([planted(random, n % 2, tiles=20) for n in range(8)], "cpu"), np.arange(8) % 2
    trainer, epochs = Trainer(feed, targets, np.arange(8), BINARY, settings, seed=0), []
    for epoch in range(6):
        trainer.run_epoch(epoch)
        epochs.append(trainer.network.head.weight.detach().numpy().copy())
    expected = np.average(epochs, 0, [0.75**2 / 4] * 4 + [0.75 / 4, 1 / 4])
    kept = fit(feed, targets, range(8), [], BINARY, settings).network.head.weight.detach()
    np.testing.assert_allclose(kept, expected, atol=1e-6)


def test_the_stamp_schedule_is_one_cycle_and_drops_the_last_partial_batch():
    optimiser = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    oracle = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-4, 3200, pct_start=0.25, final_div_factor=4000)
    for step in range(3199):
        rate, beta = rates(preset("stamp"), step, 100)
        assert rate == pytest.approx(optimiser.param_groups[0]["lr"], abs=3e-7)
        assert beta == pytest.approx(optimiser.param_groups[0]["betas"][0], abs=3e-4)
        optimiser.step()
        oracle.step()
    sizes = {n: [len(batch) for batch in batches(np.arange(n), preset("stamp"), 1)] for n in (45, 90, 180)}
    assert sizes == {45: [45], 90: [64], 180: [64, 64]}


@pytest.mark.parametrize("device", DEVICES)
def test_regression_predicts_in_the_labels_own_units(device):
    strengths = np.random.default_rng(1).uniform(0, 6, 100)
    feed, targets = cohort(strengths, device), 5000 + 300 * strengths
    settings = narrow(aggregator="abmil", learning_rate=3e-3, epochs=16)
    network = fit(feed, targets, range(70), [], Regression(), settings).network
    assert metrics.r2(targets[70:], predict_outputs(network, feed, range(70, 100), settings)).value > 0.7


@pytest.mark.parametrize("device", DEVICES)
def test_survival_ranks_patients_by_risk(device):
    random = np.random.default_rng(1)
    strengths = random.uniform(0, 6, 140)
    targets = np.c_[random.exponential(np.exp(-strengths)), random.random(140) < 0.7]
    feed, settings = cohort(strengths, device), narrow(aggregator="abmil", learning_rate=3e-3, epochs=16)
    network = fit(feed, targets, range(80), range(80, 100), Survival(), settings).network
    risks = predict_outputs(network, feed, range(140), settings)[:, 0]
    assert metrics.concordance(targets[100:], risks[100:, None]).value > 0.7 and abs(risks[:80].mean()) < 0.01


def test_the_cox_loss_is_the_partial_likelihood_with_breslow_ties():
    hazards, targets = torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[5.0, 1], [5, 1], [2, 0], [9, 1]])
    likelihood = (1 / 7) * (2 / 7) * (4 / 4)
    assert Survival().losses(hazards.log(), targets).sum().item() == pytest.approx(-np.log(likelihood))


def test_unusable_bags_rates_and_devices_are_named():
    with pytest.raises(InputError, match="diverged"):
        fit(cohort([0, 1] * 2), [0, 1] * 2, range(4), [], BINARY, narrow(learning_rate=1e30))
    with pytest.raises(InputError, match="needs a tile"):
        Feed.of([np.ones((2, 3)), np.ones((0, 3))])
    with pytest.raises(InputError, match="no device 'tpu'"):
        Feed.of([np.ones((2, 3))], "tpu")
