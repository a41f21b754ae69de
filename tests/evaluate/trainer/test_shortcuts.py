"""Each quick way to compute, against the plain one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests.evaluate.bags import DIM, narrow, planted
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.trainer import Trainer, fit, passes, predict_outputs
from tilebank.evaluate.trainer.optimiser import AdamW
from tilebank.models.aggregators import Aggregator, chance, packed

BINARY = Classes(("a", "b"))
COUNTS = np.array([1, 60, 7, 200, 33])


def abmil(kind="abmil", dropout=0.0):
    torch.manual_seed(0)
    network = Aggregator(replace(narrow(aggregator=kind).architecture, dropout=dropout), DIM, 2)
    network.pool.score.weight.data *= 10  # uneven attention
    network.centre += 0.3
    network.gain *= 2
    return network, torch.randn(COUNTS.sum(), DIM), torch.randn(len(COUNTS), 2)


def gradient(network, outputs, slopes):
    parameters = [each for name, each in network.named_parameters() if name != "pool.score.bias"]  # it cancels
    return torch.cat([each.flatten() for each in torch.autograd.grad(outputs, parameters, slopes)])


@pytest.mark.parametrize("kind", ["abmil", "abmil-plain"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_packed_bags_give_the_outputs_and_from_all_tiles_the_gradient_of_single_ones(kind, dropout, monkeypatch):
    network, vectors, slopes = abmil(kind, dropout)
    mask = torch.rand(len(vectors), 32) >= dropout
    masks = iter(mask.split(COUNTS.tolist()))
    monkeypatch.setattr(chance, "survivors", lambda *_: next(masks))
    monkeypatch.setattr(packed, "survivors", lambda *_: mask)
    monkeypatch.setattr(packed, "SHARE", 1)
    monkeypatch.setattr(packed, "CHUNK", 64)

    def both():
        return network.packed(vectors, COUNTS), torch.cat([network(b[None]) for b in vectors.split(COUNTS.tolist())])

    outputs = both()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(gradient(network, each, slopes) for each in outputs), atol=1e-4, rtol=1e-4)
    network.eval().requires_grad_(False)
    torch.testing.assert_close(*both())


@pytest.mark.parametrize("last", [1, 51, 52, 53])  # either side of 320 rows
def test_rows_that_fill_up_a_bfloat16_product_reach_no_bag(last):
    network, _, _ = abmil()
    counts = np.array([*COUNTS[:-1], last])
    vectors = torch.randn(counts.sum(), DIM)
    with torch.autocast("cpu", torch.bfloat16):
        half = network.packed(vectors, counts)
    torch.testing.assert_close(half, network.packed(vectors, counts), atol=0.05, rtol=0.05)


def test_the_sampled_gradient_is_unbiased(monkeypatch):
    network, vectors, slopes = abmil()
    draws = torch.stack([gradient(network, network.packed(vectors, COUNTS), slopes) for _ in range(400)])
    monkeypatch.setattr(packed, "SHARE", 1)
    exact = gradient(network, network.packed(vectors, COUNTS), slopes)
    typical = (draws - exact).norm(dim=1).mean()
    assert 1e-3 < typical / exact.norm() < 0.5
    assert (draws.mean(0) - exact).norm() < 2.5 * typical / 400**0.5


@pytest.mark.parametrize("share", [0.1, 0.25, 0.5, 0.999])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    with chance.drawing_from(0):
        first, second = (chance.Dropout(share)(torch.ones(999, 1001)) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(share, abs=2e-3)
    assert first.max() == pytest.approx(1 / (1 - share), rel=1e-4)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(share**2, abs=2e-3)


def test_the_optimiser_is_torchs_adamw():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(3, 4, dtype=dtype)) for dtype in (torch.float32, torch.float64) * 2]
    theirs = [torch.nn.Parameter(each.detach().clone()) for each in ours]
    optimiser, oracle = AdamW(ours, 0.1), torch.optim.AdamW(theirs, weight_decay=0.1)
    for step in range(1, 6):
        for a, b in list(zip(ours, theirs, strict=True))[: 2 + step % 3]:  # some have no gradient at some steps
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimiser.step(0.01 * step, 0.8 + step / 50)
        oracle.param_groups[0].update(lr=0.01 * step, betas=(0.8 + step / 50, 0.999))
        oracle.step()
        oracle.zero_grad()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["abmil", "transformer"])
def test_a_cpu_with_bfloat16_trains_in_it_and_scores_in_float32(kind, monkeypatch):
    labels, random = np.arange(40) % 2, np.random.default_rng(0)
    feed = Feed.of([planted(random, 5 * label, 8) for label in labels], "cpu")
    settings = narrow(aggregator=kind, learning_rate=3e-3, epochs=6, min_batches=4)
    fitted = {}
    for has_it in False, True:
        monkeypatch.setattr(passes, "has_fast_bfloat16", lambda _, has_it=has_it: has_it)
        fitted[has_it] = fit(feed, labels, range(20), [], BINARY, settings)
    full, half = (each.history[0]["train_loss"] for each in fitted.values())
    assert full != half == pytest.approx(full, rel=0.03)
    outputs = predict_outputs(fitted[True].network, feed, range(20, 40), settings)
    assert roc_auc_score(labels[20:], outputs[:, 1] - outputs[:, 0]) > 0.9
    monkeypatch.undo()
    assert np.array_equal(outputs, predict_outputs(fitted[True].network, feed, range(20, 40), settings))


@pytest.mark.parametrize("name", ["stamp", "eva"])
def test_the_published_presets_take_no_shortcut(name, monkeypatch):
    monkeypatch.setattr(passes, "has_fast_bfloat16", lambda _: True)
    random, labels = np.random.default_rng(0), np.arange(4) % 2
    bags = [planted(random, label, 90) for label in labels]
    settings = narrow(name, "abmil", balance_classes=False)
    trainer = Trainer(Feed.of(bags, "cpu"), labels, np.arange(4), BINARY, settings, seed=0)
    trainer.backward(np.arange(4), [None] * 4)
    loss = torch.nn.functional.cross_entropy(trainer.network(torch.tensor(np.stack(bags))), torch.tensor(labels))
    torch.testing.assert_close(
        tuple(each.grad for each in trainer.parameters), torch.autograd.grad(loss, trainer.parameters)
    )
