"""Small encoders and random checkpoints."""

import dataclasses

import numpy as np
import torch

from tilebank.models import Encoder
from tilebank.models.catalogue import resolve
from tilebank.models.tile.loaders import create_timm
from tilebank.models.tile.runner import Runner

SHRUNK = {
    "resnet": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)},
    "swin_t": {"embed_dim": 24, "depths": (2, 1, 1, 1)},
}


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def stub(function, name="stub", **fields):
    """An encoder that applies `function` to RGB scaled to 0..1."""
    defaults = {"mean": (0, 0, 0), "std": (1, 1, 1), "input_px": None}
    return Encoder(name=name, build=lambda: Apply(function), **defaults | fields)


def tiles(number, px=224, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (number, px // 8, px // 8, 3), np.uint8)
    return blocks.repeat(8, 1).repeat(8, 2)


def normalised(batch, encoder):
    return torch.tensor((batch / 255 - encoder.mean) / encoder.std).permute(0, 3, 1, 2).float()


def encode(encoder, batch, **options):
    return {name: result.vectors for name, result in Runner([encoder], **options).encode([batch]).items()}


def randomised(module, seed=0):
    """Every tensor matters: no layer scale near 0, no bias at 0."""
    torch.manual_seed(seed)
    module = module.to_empty(device="cpu") if any(tensor.is_meta for tensor in module.parameters()) else module
    for name, tensor in module.requires_grad_(False).named_parameters():
        if tensor.ndim == 1 and name.endswith(("weight", "gamma", "lambda1")):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5 if name.endswith("weight") else 0.2)
    return module.eval()


def shrunk(encoder):
    return {**encoder.arguments, **SHRUNK.get(encoder.architecture[:6], {"depth": 2, "embed_dim": 48, "num_heads": 2})}


def small(name, folder, seed=0, **arguments):
    """A timm encoder of the catalogue, shrunk, and the plain model that holds its random weights."""
    encoder, path = resolve(name), folder / f"{name}.pth"
    encoder = dataclasses.replace(encoder, dim=None, weights=path, arguments=shrunk(encoder) | arguments)
    model = randomised(create_timm(encoder), seed)
    torch.save(model.state_dict(), path)
    return encoder, model


def cosines(ours, theirs):
    return torch.cosine_similarity(torch.as_tensor(ours).float(), torch.as_tensor(theirs).float())
