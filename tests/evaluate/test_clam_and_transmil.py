import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.profiler import profile

from tests.evaluate.bags import DIM, narrow, planted
from tilebank.evaluate.feed import Feed
from tilebank.evaluate.heatmaps.saliency import explain
from tilebank.evaluate.objectives import Classes, Regression, SeveralLabels, Survival
from tilebank.evaluate.trainer import fit, predict_outputs
from tilebank.models.aggregators import Aggregator
from tilebank.models.aggregators.transmil import NystromLayer, nystrom_attention

both = pytest.mark.parametrize("kind", ["clam", "transmil"])
TWO = Classes(("a", "b"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network_of(kind, outputs=2):
    return Aggregator(narrow(aggregator=kind).architecture, DIM, outputs).eval()


def padded(bags):
    """Padding that would show if it were let in."""
    vectors = torch.nn.utils.rnn.pad_sequence(bags, batch_first=True, padding_value=50)
    return vectors, torch.arange(vectors.shape[1]) < torch.tensor([len(bag) for bag in bags])[:, None]


def exact_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def test_clam_has_the_outputs_and_losses_of_its_formula():
    network = network_of("clam", 3)
    w = {name: value.numpy() for name, value in network.state_dict().items()}
    bags, classes = [torch.randn(tiles, DIM) for tiles in (40, 1, 2, 7, 16, 17)], [2, 0, 1, 1, 0, 2]

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def smooth_svm(scores, truth):
        return np.log(np.exp((np.arange(2) != truth) + scores - scores[:, [truth]]).sum(1))

    outputs, losses = network.with_tile_losses(*padded(bags), torch.tensor(classes))
    for bag, own, output, loss in zip(bags, classes, outputs.detach(), losses.detach(), strict=True):
        h = np.maximum(linear("pool.embed.0", bag.numpy()), 0)
        attention = np.exp(
            linear("pool.score", np.tanh(linear("pool.hidden", h)) / (1 + np.exp(-linear("pool.gate", h))))
        )
        np.testing.assert_allclose(output, linear("head", (attention * h).sum(0) / attention.sum()), atol=1e-6)
        scores, ends = linear("pool.clusters", h)[np.argsort(attention[:, 0])].reshape(-1, 3, 2), min(8, len(bag) // 2)
        by_class = [
            np.r_[smooth_svm(scores[-ends:, c], 1), smooth_svm(scores[:ends, c], 0)]
            if c == own
            else smooth_svm(scores[-ends:, c], 0)
            for c in range(3)
        ]
        assert loss == pytest.approx(np.mean([each.mean() for each in by_class]) * 3 / 7 if ends else 0, abs=1e-6)


def test_nystrom_attention_is_exact_where_its_landmarks_lose_nothing():
    # Six kinds of query and of key, in runs of five, the last of which is cut short.
    q, k = (torch.randn(2, 3, 6, 16, dtype=torch.float32).repeat_interleave(5, 2)[:, :, :28] for _ in range(2))
    v = torch.randn(2, 3, 28, 16)
    torch.testing.assert_close(
        nystrom_attention(q, k, v, landmarks=6, steps=20), exact_attention(q, k, v), atol=1e-3, rtol=0
    )


def test_nystrom_attention_equals_torchmils():
    from torchmil.nn.attention import NystromAttention

    theirs, tokens = NystromAttention(16, att_dim=16, n_heads=1), 3 * torch.randn(1, 768, 16)
    q, k, v = theirs.qkv_nn(tokens)[:, None].chunk(3, 3)
    torch.testing.assert_close(nystrom_attention(q, k, v)[:, 0], theirs(tokens), atol=1e-5, rtol=0)


def test_transmil_equals_torchmils_without_the_layers_that_it_lacks(monkeypatch):
    from torchmil.models import TransMIL
    from torchmil.nn.attention import nystrom_attention as module

    # It scales the inverse's first guess by the largest value of all bags and heads, so give it one head at a time.
    inverse = module.moore_penrose_iter_pinv
    monkeypatch.setattr(module, "moore_penrose_iter_pinv", lambda x, n: torch.cat([inverse(h, n) for h in x[0]])[None])
    ours = network_of("transmil", 1)
    pool, bag = ours.pool, torch.randn(1, 270, DIM)  # a square of 17 and the class token: 145 runs of two
    theirs = TransMIL((DIM,), att_dim=32, n_heads=8, n_landmarks=145, feat_ext=pool.embed).eval()
    theirs.cls_token.data, theirs.classifier = pool.token.data[None, None], ours.head
    theirs.pos_layer.proj, theirs.pos_layer.proj1, theirs.pos_layer.proj2 = pool.positions.convolutions
    for own, their in zip((pool.first, pool.last), theirs.layers, strict=True):
        their.att_module.qkv_nn, their.att_module.out_proj = own.qkv, own.out
        own.nearby.weight.data.zero_()
    torch.testing.assert_close(ours(bag)[:, 0], theirs(bag), atol=1e-5, rtol=0)


def test_a_transmil_layer_follows_its_formula_for_all_tokens_and_for_the_first():
    layer, tokens = NystromLayer(32, 0), torch.randn(50, 32)
    q, k, v = (each.view(50, 8, 4).transpose(0, 1) for each in layer.qkv(layer.norm(tokens)).chunk(3, 1))
    nearby = sum(F.pad(v, (0, 0, 16, 16))[:, i : i + 50] * layer.nearby.weight[:, :, [i], 0] for i in range(33))
    expected = tokens + layer.out((exact_attention(q, k, v) + nearby).transpose(0, 1).flatten(1))
    torch.testing.assert_close(layer(tokens[None])[0], expected)
    torch.testing.assert_close(layer(tokens[None], first=1)[0], expected[:1])


@both
def test_a_bag_is_scored_without_its_padding_and_its_neighbours(kind):
    network = network_of(kind)
    bags = [torch.randn(tiles, DIM) * scale for tiles, scale in [(5, 1), (300, 9), (1, 1), (9, 3), (290, 1), (2, 1)]]
    torch.testing.assert_close(network(*padded(bags)), torch.cat([network(bag[None]) for bag in bags]))


@both
def test_memory_grows_in_step_with_the_tiles(kind):
    network, bag = network_of(kind), torch.randn(1, 50_000, DIM)
    with torch.no_grad(), profile(profile_memory=True) as profiled:
        assert network(bag).isfinite().all()
    # Each tile's attention to the landmarks alone would take 8,192 bytes.
    assert max(event.self_cpu_memory_usage for event in profiled.events()) < 50_000 * 1024


@both
@pytest.mark.parametrize("objective", [TWO, Regression(), Survival(), SeveralLabels(("x", "y"), (TWO, Regression()))])
def test_every_objective_is_learned(kind, objective):
    random, classes = np.random.default_rng(0), np.arange(64) % 2
    feed = Feed.of([planted(random, 4 * each, tiles=8) for each in classes], "cpu")
    targets = {"survival": np.c_[2 - classes, np.ones(64)], "labels": np.c_[classes, 1.0 * classes]}
    settings = narrow(aggregator=kind, epochs=8, min_batches=3, learning_rate=1e-2)
    network = fit(feed, targets.get(objective.task, classes), range(48), [], objective, settings).network
    scores = objective.scores(predict_outputs(network, feed, range(48, 64), settings))[:, -1]
    assert np.corrcoef(scores, classes[48:])[0, 1] > 0.7


def test_clams_tile_loss_is_learned_from_classes_alone():
    feed = Feed.of(list(np.random.default_rng(0).standard_normal((8, 20, DIM))), "cpu")

    def clusters(objective, epochs):
        settings = narrow(aggregator="clam", epochs=epochs, weight_decay=0)
        return fit(feed, np.arange(8) % 2, range(8), [], objective, settings).network.pool.clusters.weight

    assert not torch.equal(clusters(TWO, 1), clusters(TWO, 2))
    assert torch.equal(clusters(Regression(), 1), clusters(Regression(), 2))


@both
@pytest.mark.parametrize("tiles", [1, 300])
def test_heatmaps_score_each_tile_alone(kind, tiles):
    network, bag = network_of(kind), torch.randn(tiles, DIM)
    saliency = explain(network, bag.numpy(), torch.device("cpu"))
    np.testing.assert_allclose(saliency.alone[-1], network(bag[None, -1:]).softmax(1)[0], atol=1e-6)
    assert np.isfinite(saliency.evidence).all() and saliency.evidence.any()
    assert saliency.attention is None if kind == "transmil" else saliency.attention.mean() == pytest.approx(1)
