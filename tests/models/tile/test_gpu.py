"""What only a CUDA GPU can show. Nothing here needs Lance."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from tests.models.makers import cosines, normalised, randomised, small, tiles
from tilebank.models import SlideEncoder
from tilebank.models.slide.networks import NETWORKS
from tilebank.models.slide.runner import SlideRunner
from tilebank.models.tile.runner import Runner
from tilebank.parallel.cluster import Cluster

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("loader", "dim", "arguments"),
    [
        ("longnet", 1536, {"depth": 2}),
        ("madeleine", 512, {}),
        ("perceiver", 2560, {"depth": 1, "rounds": 3}),
        ("chief", 768, {}),
        ("eagle", 2048, {}),
        ("titan", 768, {"depth": 2, "attentional_pool": "cascade"}),
    ],
)
def test_a_slide_encoder_gives_the_cpus_vectors(loader, dim, arguments):
    encoder = SlideEncoder(name=loader, reads=["m"], build=lambda: randomised(NETWORKS[loader](**arguments)))
    vectors = np.random.default_rng(0).normal(size=(2500, dim)).astype(np.float16)
    positions = np.stack(np.divmod(np.arange(2500), 50), 1)
    on_gpu, on_cpu = (SlideRunner(encoder, {"m": (dim, {})}, d).encode(vectors, positions) for d in ("cuda", "cpu"))
    for ours, expected in zip(on_gpu, on_cpu, strict=True):
        assert ours.provenance["device"] == "cuda"
        np.testing.assert_allclose(ours.vectors, expected.vectors, rtol=2e-3, atol=2e-3)


def test_two_workers_can_share_a_gpu(tmp_path):
    def make(encoder):
        runner = Runner([encoder])
        return lambda batch: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], runner.encode([batch])["uni"])

    encoder, model = small("uni", tmp_path)
    with Cluster(partial(make, encoder)) as team:
        assert team.size == torch.cuda.device_count()
    with Cluster(partial(make, encoder), workers=2) as team:
        results = list(team.run(tiles(8, seed=seed) for seed in range(6)))
    assert len({worker for _, (worker, _, _) in results}) == 2
    for batch, (_, visible, encoded) in results:
        assert "," not in visible and encoded.provenance["device"] == torch.cuda.get_device_name()
        assert cosines(encoded.vectors, model(normalised(batch, encoder))).min() > 0.9995
