import numpy as np
import pytest
import torch

from benchmarks.stamp_loop import in_plain_names, plain_twin
from tests.evaluate.bags import DIM, narrow
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.presets import preset
from tilebank.evaluate.trainer import Trainer, fit, predict_outputs
from tilebank.models.aggregators import Aggregator

KINDS = ["transformer", "abmil", "abmil-plain", "mean", "clam", "transmil"]


def parameters(settings, dim, outputs):
    return sum(p.numel() for p in Aggregator(settings.architecture, dim, outputs).parameters())


def test_networks_have_the_published_sizes():
    assert parameters(preset("stamp"), 768, 2) == 3_552_258
    projection, attention, head = 385 * 128, 2 * 129 * 128 + 129, 129 * 128 + 129 * 64 + 65
    assert parameters(preset("eva"), 384, 2) == projection + attention + head


def test_a_stamp_step_has_the_loss_and_gradients_of_the_plain_transformer():
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    bags = [random.standard_normal((tiles, DIM)).astype(np.float16) for tiles in (400, 3, 120, 400, 1, 77, 400)]
    labels = np.array([0, 1, 2, 0, 0, 1, 0])
    settings = narrow("stamp", bag_size=400)
    trainer = Trainer(Feed.of(bags, "cpu"), labels, np.arange(7), Classes(tuple("abc")), settings, seed=0)
    for parameter in trainer.network.parameters():  # biases start at zero, which would hide a misplaced one
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain = plain_twin(trainer.network)

    total = trainer.backward(np.arange(7), [None] * 7)
    filled = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(bag).float() for bag in bags], batch_first=True)
    weights = torch.tensor([1 / 4, 1 / 2, 1]) / 1.75
    loss = torch.nn.functional.cross_entropy(plain(filled), torch.eye(3)[labels], weight=weights)
    loss.backward()

    assert total.item() / 7 == pytest.approx(loss.item(), abs=1e-6)
    gradients = in_plain_names(trainer.network, lambda parameter: parameter.grad)
    torch.testing.assert_close(gradients, {n: p.grad for n, p in plain.named_parameters()}, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("gated", [True, False])
def test_abmil_follows_its_formula(gated):
    network = Aggregator(narrow(aggregator="abmil" if gated else "abmil-plain").architecture, DIM, 2).eval()
    w = {name: value.numpy() for name, value in network.state_dict().items()}
    bag = np.random.default_rng(0).standard_normal((9, DIM), np.float32)

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    h = np.maximum(linear("pool.embed.0", bag), 0)
    hidden = np.tanh(linear("pool.hidden", h)) / (1 + np.exp(-linear("pool.gate", h)) if gated else 1)
    attention = np.exp(linear("pool.score", hidden))
    expected = linear("head", (attention * h).sum(0) / attention.sum())
    np.testing.assert_allclose(network(torch.from_numpy(bag)[None]).detach()[0], expected, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_bags_of_any_size_train_and_score_the_same_alone_and_padded(kind):
    random = np.random.default_rng(0)
    feed = Feed.of([random.standard_normal((tiles, DIM)) + 3 for tiles in (1, 2, 7, 5000, 300, 40)], "cpu")
    settings = narrow(aggregator=kind, epochs=2, min_batches=1)
    network = fit(feed, [0, 1] * 3, range(6), [], Classes(("a", "b")), settings).network

    together = predict_outputs(network, feed, range(6), settings)
    alone = np.concatenate([predict_outputs(network, feed, [bag], settings) for bag in range(6)])
    assert np.isfinite(together).all() and len(np.unique(together[:, 0])) == 6
    np.testing.assert_allclose(together, alone, atol=1e-5)
