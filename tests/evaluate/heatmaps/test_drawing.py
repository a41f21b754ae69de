import numpy as np
import pytest
from PIL import Image

from tilebank.demo.synthetic import draw_tissue
from tilebank.evaluate.heatmaps.drawing import Panel, Sheet, draw, draw_slide, overlay, raster
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.evaluate.heatmaps.scales import evidence_scale
from tilebank.evaluate.heatmaps.top_tiles import top_tiles

XY = np.array([[0.0, 0], [300, 0], [600, 0]])


@pytest.fixture
def ground():
    pixels = np.full((300, 900, 3), (235, 170, 210), np.uint8)
    pixels[150:] = 90, 50, 130
    return Ground((0, 0, 900, 300), Image.fromarray(pixels), "The slide")


def test_the_tissue_shows_through_and_its_pink_is_not_taken_for_red(ground):
    panel = Panel("", XY, 300, np.array([1, np.nan, -1]), evidence_scale("no", "yes", ""))
    pale, dark = np.asarray(overlay(panel, ground), int)[[50, 250], 150::300]
    for red, bare, blue in pale, dark:
        assert red[0] > red[2] + 70 and blue[2] > blue[0] + 70 and np.ptp(bare) == 0
    assert (pale.mean(1) - dark.mean(1) > 30).all()


def test_the_scale_bar_has_its_length(ground):
    assert (np.asarray(draw_slide(ground).convert("L"))[325, :210] < 60).sum() == 200


def test_any_column_gets_a_scale(ground):
    words = Panel.of("kind", XY / 2, 300, ["tumour", None, "fat"])
    assert words.scale.names == ["fat", "tumour"]
    np.testing.assert_array_equal(raster(words, ground)[0, 75::150], [1, 1, 0, 0, np.nan, np.nan])
    assert Panel.of("flag", XY, 300, np.array([True, False, True])).scale.names == ["True", "False"]
    assert list(Panel.of("p", XY, 300, [0.2, None, 0.3]).scale.ticks) == [0, 0.5, 1]
    assert list(Panel.of("x", XY, 300, [1000.1, 1000.3, np.inf]).scale.ticks.values()) == ["1000.1", "1000.2", "1000.3"]
    many = Panel.of("name", np.zeros((50, 2)), 300, [f"n{number}" for number in range(50)])
    assert many.scale.names[-1] == "31 others" and (many.values == 19).sum() == 31
    odd = [Panel.of("odd", XY, 300, values) for values in ([None] * 3, [7] * 3, ["", "\n", "x" * 99])]
    assert draw(Sheet("Title", ground, [words, many, *odd])).width > 2700


def test_a_sliver_of_tissue_is_glass_unless_the_whole_slide_is_sparse():
    class Stripes:
        """The tile at x has tissue in its first x rows."""

        def tile(self, x, y, tile_um, tile_px):
            tile = np.full((tile_px, tile_px, 3), 242, np.uint8)
            tile[: int(x)] = draw_tissue(tile_px, tile_px, 0.57, margin=0)[: int(x)]
            return tile

    def top(rows):
        return top_tiles(Stripes(), np.c_[rows, rows], 256, np.array([0.9, 0.8, 0.7, 0.6, 0.5, -1]), 9)

    assert (top([40, 0, 448, 448, 448, 448]).rows, top([40, 0, 40, 40, 40, 40]).rows) == ([2, 3, 4], [0, 2, 3, 4])
