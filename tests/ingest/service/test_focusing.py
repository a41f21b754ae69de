"""`eagle` has its second encoder run on 25 tiles. Both tile encoders are stand-ins, and its weights are random."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tilebank
from tests.ingest.service.tools import ingest, states
from tests.ingest.slides import make_slide
from tests.models.makers import stub
from tests.models.slide.test_slide_encoders import small

TILES = {"tile_um": 128, "tile_px": 64, "background": "none"}
CHEAP = stub(lambda images: torch.nn.functional.adaptive_avg_pool2d(images, 16).flatten(1), "cheap")
DEAR = stub(lambda images: images.std((2, 3)), "dear")


def sizes(store):
    return {(m, "eagle" in t, n) for m, t, n in store.sql("select model, tiling, tiles from features").rows()}


def vectors(store, model):
    return store.cohort("c").tiles(model).vectors


@pytest.mark.parametrize("later", [False, True])
def test_eagle_encodes_25_tiles_and_gives_what_all_would(store, tmp_path, later):
    eagle, network = small("eagle", tmp_path)
    eagle = replace(eagle, reads=["cheap", "dear"], expects=())
    slide = make_slide(tmp_path / "a.tif", mpp=2.0, tiles=(4, 3))
    whole = tilebank.open(tmp_path / "whole", create=True)
    ingest(whole, slide, models=[CHEAP, DEAR], **TILES)
    ingest(whole, slide, models=[CHEAP, DEAR, eagle], **TILES)
    assert sizes(whole) == {("cheap", False, 48), ("dear", False, 48), ("eagle", False, 1)}

    if later:
        ingest(store, slide, models=CHEAP, **TILES)
    options = (
        {"models": [DEAR, eagle], "tiling": "128um-64px-all"} if later else {"models": [CHEAP, DEAR, eagle]} | TILES
    )
    assert states(ingest(store, () if later else slide, **options)) == {"a": "stored"}
    assert sizes(store) == {("cheap", False, 48), ("dear", True, 25), ("eagle", False, 1)}
    np.testing.assert_array_equal(vectors(store, "eagle"), vectors(whole, "eagle"))
    everything = vectors(whole, "cheap+dear")
    attention = network.score(network.hidden(torch.tensor(everything[:, :768]).float()).relu())
    np.testing.assert_array_equal(vectors(store, "cheap+dear"), everything[np.sort(attention.argsort()[-25:])])
    assert states(ingest(store, slide, **options)) == {"a": "already stored"}
