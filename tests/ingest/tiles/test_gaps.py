"""A slide without a pyramid is surveyed with gaps, and must give what the whole survey gives."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.ingest.slides import difference, glass, save
from tilebank.demo.synthetic import draw_tissue
from tilebank.errors import SlideError
from tilebank.ingest.readers import OpenedSlide, SlideFile, open_slide
from tilebank.ingest.readers.resize import shrink
from tilebank.ingest.readers.scan import Level, Scan
from tilebank.ingest.tiles.cutting import cut_tiles, plan_tiles
from tilebank.ingest.tiles.glass import extremes, tile_window
from tilebank.ingest.tiles.prefetch import ReaderPool, ReadRequest, TilingPart
from tilebank.ingest.tiling import Tiling


def in_memory(image, mpp, block, decoded=None):
    def decode(column, row, reduction):
        if decoded is not None:
            decoded[column, row] += 1
        return image[row * block : (row + 1) * block, column * block : (column + 1) * block]

    level = Level(image.shape[1::-1], (1, 1), (block, block), decode)
    return OpenedSlide.of(Path("a.tif"), Scan("tiff", (level,), None, lambda: None, lambda: None), mpp)


@pytest.mark.parametrize("seed", range(12))
def test_a_tile_is_either_surveyed_exactly_or_truly_not_flat(seed):
    random = np.random.default_rng(seed)
    width, height = random.integers(500, 800, 2)
    image = draw_tissue(width, height, 4, seed, nuclei=300, margin=random.choice([0, 0.15]))
    for x, y, edge in random.integers((0, 0, 20), (width, height, 160), (6, 3)):
        image[y : y + edge, x : x + edge] = glass(width, height, seed)[y : y + edge, x : x + edge]
    tiling = Tiling(random.choice([256, 300]), 64, overlap=random.choice([0, 0.1]))
    slide = in_memory(image, tuple(random.uniform(3.7, 4.3, 2)), int(random.choice([8, 10, 12])))
    gapped, whole = plan_tiles(slide, tiling), plan_tiles(slide, tiling, whole=True)
    assert gapped.gaps.blocks.any()
    np.testing.assert_array_equal(gapped.xy, whole.xy)
    window = tile_window(tiling, max(slide.size_um) / max(whole.thumbnail.shape))
    ours, truth = (np.stack(extremes(p.thumbnail, gapped.gaps.tiles.shape[::-1], *window)) for p in (gapped, whole))
    varied = gapped.gaps.tiles.ravel()
    np.testing.assert_array_equal(ours[:, ~varied], truth[:, ~varied])
    assert ((ours[1] - ours[0])[varied].max(axis=1) > 8).all()
    assert ((truth[1] - truth[0])[varied].max(axis=1) > 8).all()


def test_most_blocks_of_tissue_are_decoded_once():
    decoded = Counter()
    slide = in_memory(draw_tissue(1290, 1290, 4, nuclei=300, margin=0), 4, 30, decoded)
    assert sum(len(batch.xy) for batch in cut_tiles(slide, Tiling(256, 64))) == 400
    assert decoded.total() < 1.4 * len(decoded)


def test_fluorescence_is_still_refused():
    image = np.random.default_rng(0).integers(0, 60, (600, 600, 3), np.uint8)
    with pytest.raises(SlideError, match="black background"):
        plan_tiles(in_memory(image, 4, 8), Tiling(256, 64))


@pytest.mark.parametrize("width", [900, 2800], ids=["its own thumbnail", "the survey"])
def test_the_tiles_fill_the_gaps_of_the_preview(tmp_path, width):
    image = draw_tissue(width, 700, 2, nuclei=300, margin=0)
    image[:, :, 2] //= (1 + np.arange(width) // 150 % 2).astype(np.uint8)  # stripes, which no one colour stands in for
    path = save(tmp_path / "a.tif", image, 2, downsamples=(1,), tile=(32, 32))
    file, tiling = SlideFile.of(path), Tiling(256, 112)
    with closing(ReaderPool(1, 60)) as readers:
        (header,) = readers.headers(tiling, [(file, None, None)])
        request = ReadRequest(file, header, [TilingPart(tiling, header.positions)])
        overview, *_ = (item for items in readers.read([request]) for _, item in items)
    assert overview.plan.gaps.blocks.mean() > 0.3
    with open_slide(path) as slide:
        truth = slide.thumbnail(max(overview.thumbnail.shape))
        assert difference(overview.thumbnail, truth) < 6  # tiles land on whole pixels
        assert plan_tiles(slide, replace(tiling, max_tiles=2)).gaps is None  # its tiles would not all be read


@pytest.mark.parametrize("factor", [2, 4, 8, 16])
@pytest.mark.parametrize("shape", [(32, 32), (30, 30), (64, 48)])
def test_shrinking_gives_pillows_values(shape, factor):
    pixels = np.random.default_rng(factor).integers(0, 256, (*shape, 3), np.uint8)
    np.testing.assert_array_equal(shrink(pixels, factor), Image.fromarray(pixels).reduce(factor))
