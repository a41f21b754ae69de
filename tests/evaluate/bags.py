"""Synthetic bags with a known signal."""

from dataclasses import replace

import numpy as np

from tilebank.evaluate.presets import preset

DIM = 16


def planted(random, strength, tiles=20, dim=DIM):
    """A bag of noise whose last three tiles are shifted along the first four features."""
    vectors = random.standard_normal((tiles, dim)).astype(np.float32)
    vectors[-3:, :4] += strength
    return vectors


def narrow(name="default", aggregator=None, **changes):
    """A preset with a small network, to keep the tests quick."""
    settings = preset(name, aggregator)
    return replace(settings, architecture=replace(settings.architecture, width=32, attention_width=16), **changes)
