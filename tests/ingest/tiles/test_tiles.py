import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.ingest.slides import cut, glass, make_blank, make_slide, reference_tile, save
from tilebank.demo.synthetic import draw_tissue
from tilebank.errors import InputError
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import TilePlan, cut_tiles, plan_tiles
from tilebank.ingest.tiles.tissue import _straight_edges, have_edges, judge_tiles
from tilebank.ingest.tiling import Tiling

PENS = {"blue": (25, 50, 170), "green": (30, 140, 90), "black": (30, 30, 35), "red": (205, 30, 40)}
STAMP = Tiling(background="stamp")

tilings = st.builds(
    Tiling,
    st.sampled_from([256, 256.0, 256.0000001, 128]),
    st.sampled_from([224, 256]),
    st.sampled_from(["tissue", "stamp", "none"]),
    st.sampled_from([0, 0.5]),
    st.sampled_from([None, 10]),
    st.integers(0, 1),
    st.sampled_from(["raw", "srgb"]),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make_slide(tmp_path_factory.mktemp("slide") / "a.tif", tiles=(7, 6), mpp=0.97, margin=0.2)


def positions(batch):
    return set(map(tuple, batch.xy.tolist()))


def grain(shape, colour, spread, seed=0):
    return np.clip(np.random.default_rng(seed).normal(0, spread, (*shape, 1)) + colour, 0, 255).astype(np.uint8)


def test_the_default_tiling_has_its_fixed_name():
    assert (Tiling().name, STAMP.name) == ("256um-224px", "256um-224px-stamp")


@given(st.lists(tilings, min_size=20))
def test_one_rule_has_one_name(some):
    assert len({t.name for t in some}) == len({json.dumps(t.rule) for t in some}) == len(set(some))
    assert all(Tiling(**json.loads(json.dumps(t.rule))) == t for t in some)


@pytest.mark.parametrize(
    "wrong", [{"tile_um": float("nan")}, {"tile_px": 22.5}, {"overlap": 64}, {"max_tiles": 0}, {"background": "otsu"}]
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(InputError, match="--" + next(iter(wrong)).replace("_", "-")):
        Tiling(**wrong)


def test_every_position_is_kept_or_dropped_for_one_reason(path):
    batch = cut(path)
    everything = [*positions(batch), *(xy for lost in batch.dropped.values() for xy in lost)]
    assert sorted(everything) == [(x * 256, y * 256) for x in range(7) for y in range(6)]
    assert batch.xy.tolist() == sorted(batch.xy.tolist(), key=lambda xy: xy[::-1])
    assert len(batch.dropped["glass"]) > 10


def test_given_positions_give_the_very_same_pixels_in_any_order(path):
    first = cut(path)
    order = np.random.default_rng(0).permutation(len(first.xy))
    again = cut(path, xy=first.xy[order])
    assert np.array_equal(again.tiles, first.tiles[order])
    assert all(np.array_equal(again.quality[name], values[order]) for name, values in first.quality.items())


@pytest.mark.parametrize(("band", "batch_size"), [(1, 1), (9, 4), (1000, 64)])
def test_bands_and_batch_sizes_change_nothing(path, band, batch_size):
    with open_slide(path) as slide:
        xy = plan_tiles(slide, Tiling()).xy
        bands = [TilePlan(xy[start : start + band], screen=True) for start in range(0, len(xy), band)]
        batches = [batch for plan in bands for batch in cut_tiles(slide, Tiling(), plan, batch_size=batch_size)]
    assert (len(bands) > 1) == (band < 1000) and max(len(batch.xy) for batch in batches) <= batch_size
    whole = cut(path)
    assert np.array_equal(np.concatenate([batch.tiles for batch in batches]), whole.tiles)
    for name, values in whole.quality.items():
        assert np.array_equal(np.concatenate([batch.quality[name] for batch in batches]), values)


def test_overlapping_tiles_include_the_plain_ones(path):
    dense = cut(path, Tiling(overlap=0.5))
    assert {(x, y) for x, y in positions(dense) if x % 256 == y % 256 == 0} == positions(cut(path))
    assert len(dense.xy) > 3 * len(cut(path).xy)


def test_a_cap_keeps_a_seeded_sample_of_the_tissue(path):
    def sample(most, seed):
        return positions(cut(path, Tiling(max_tiles=most, seed=seed)))

    assert len(sample(5, 0)) == 5 and sample(5, 0) == sample(5, 0) != sample(5, 1)
    assert sample(5, 0) < sample(9, 0) < sample(999, 0) == positions(cut(path))


@settings(max_examples=150)
@given(st.integers(0, 999), st.floats(0.02, 0.5), st.integers(0, 40), st.sampled_from([16, 100, 224]))
def test_the_shortcut_is_exactly_the_canny_rule(seed, contrast, top, edge):
    greys, random = np.full((3, edge, edge), 128, np.uint8), np.random.default_rng(seed)
    for grey in greys:
        band = grey[random.integers(top + 1) % edge :][: random.integers(60)]
        band[:] = 128 + contrast * random.integers(-128, 128, band.shape)
    assert have_edges(greys) == [np.count_nonzero(cv2.Canny(grey, 40, 100)) >= 0.02 * grey.size for grey in greys]


@given(st.integers(0, 999), st.floats(0.1, 3))
def test_the_quick_count_never_exceeds_cannys(seed, blur):
    greys = cv2.GaussianBlur(np.random.default_rng(seed).integers(0, 2, (48, 20), np.uint8) * 255, None, blur)
    greys = greys.reshape(4, 12, 20)
    strong = [np.count_nonzero(cv2.Canny(grey, 100, 100)[2:-2]) for grey in greys]
    assert all(np.less_equal(_straight_edges(greys), strong))


def test_the_stamp_tiling_keeps_what_the_papers_rule_keeps(data):
    path, expected = data / "slides/CMU-1-Small-Region.svs", set()
    for y, x in np.ndindex(5, 4):
        grey = Image.fromarray(reference_tile(path, x * 256, y * 256, 0.499)).convert("L")
        if np.count_nonzero(cv2.Canny(np.asarray(grey), 40, 100)) >= 1004:
            expected.add((x * 256, y * 256))
    assert positions(cut(path, STAMP)) == expected


@pytest.mark.parametrize(
    ("name", "mpp"), [("slides/CMU-1-Small-Region.svs", 0.499), ("spatial/her2st/B4/BT10737_D2_HE.jpg", 0.69)]
)
def test_real_tissue_is_not_taken_for_glass_or_ink(data, name, mpp):
    tiling = Tiling(128 if mpp < 0.5 else 320)
    batch = cut(data / name, tiling, mpp)
    with_edges = positions(cut(data / name, Tiling(tiling.tile_um, background="stamp"), mpp))
    assert with_edges <= positions(batch) and len(batch.xy) < 1.1 * len(with_edges)
    assert batch.dropped["glass"] and batch.quality["ink_share"].max() < 0.1


@pytest.mark.parametrize("mpp", [0.5, 0.69])
def test_navy_nuclei_are_not_ink(data, mpp):
    batch = cut(data / "spatial/her2st/C2/5714_HE_BT_C2.jpg", Tiling(background="stamp"), mpp)
    assert len(batch.tiles) > 30 and {verdict for verdict, _ in judge_tiles(batch.tiles, Tiling(), "tissue")} == {
        "kept"
    }


def test_the_stamp_tiling_never_reads_the_pyramid(tmp_path):
    with_pyramid, flat = (
        make_slide(tmp_path / f"{len(steps)}.tif", tiles=(1, 1), mpp=0.25, downsamples=steps)
        for steps in [(1, 4), (1,)]
    )
    assert np.array_equal(cut(with_pyramid, STAMP).tiles, cut(flat).tiles)
    assert not np.array_equal(cut(with_pyramid).tiles, cut(flat).tiles)


def test_blank_glass_has_no_tiles(tmp_path):
    assert len(cut(make_blank(tmp_path / "a.tif")).xy) == 0


def test_pale_tissue_dark_tissue_and_a_small_fragment_are_all_kept(tmp_path):
    image = glass(2048, 1536, colour=(245, 245, 245))
    image[:512, :768] = grain((512, 768), (90, 55, 30), 14)
    image[768:1536, 1024:] = grain((768, 1024), (228, 218, 230), 12)
    image[1100:1190, 340:430] = draw_tissue(90, 90, margin=0)
    batch = cut(save(tmp_path / "a.tif", image))
    dark = {(x, y) for x in (0, 256, 512) for y in (0, 256)}
    pale = {(x, y) for x in range(1024, 2048, 256) for y in (768, 1024, 1280)}
    assert positions(batch) == dark | pale | {(256, 1024)}


def test_tissue_without_strong_edges_is_kept_and_tinted_glass_is_not(tmp_path):
    pale = cv2.resize(grain((80, 400), (228, 218, 230), 5), (1280, 256))
    blurred = cv2.GaussianBlur(draw_tissue(1280, 256, margin=0), None, 7)
    brown, tinted_glass = grain((256, 1280), (110, 70, 40), 0), grain((256, 1280), (236, 220, 232), 3)
    path = save(tmp_path / "a.tif", np.vstack([pale, blurred, brown, tinted_glass]))
    batch = cut(path)
    assert positions(batch) == {(x, y) for x in range(0, 1280, 256) for y in (0, 256, 512)}
    assert batch.quality["tissue_share"].min() >= 0.5 and not len(cut(path, STAMP).xy)


@pytest.mark.parametrize(("edge", "across"), [(1932, 2), (1931, 1)])
def test_a_size_rounded_to_whole_pixels_loses_no_row(tmp_path, edge, across):
    batch = cut(save(tmp_path / "a.tif", np.full((edge, edge, 3), 90, np.uint8), 0.265), Tiling(background="none"))
    assert len(batch.xy) == across**2 and np.ptp(batch.tiles) < 5


@pytest.mark.parametrize("pen", PENS)
def test_ink_on_glass_is_dropped_and_ink_on_tissue_is_measured(tmp_path, pen):
    clean = glass(1280, 1280)
    clean[512:768, 256:1024] = draw_tissue(768, 256, margin=0)
    strokes = np.zeros(clean.shape[:2], np.uint8)
    cv2.rectangle(strokes, (128, 128), (1152, 1152), 1, 110)
    strokes[512:768, 600:680] = 1
    marked = np.where(strokes[..., None], grain(strokes.shape, PENS[pen], 14), clean)
    twin, path = cut(save(tmp_path / "clean.tif", clean)), save(tmp_path / "marked.tif", marked)
    batch = cut(path)
    assert positions(batch) == positions(twin) and len(batch.dropped["ink"]) == 16
    assert len(cut(path, STAMP).xy) == 19
    assert batch.quality["ink_share"] == pytest.approx([0, 80 / 256, 0], abs=0.05)
    assert not twin.quality["ink_share"].any()


def test_tissue_with_a_pens_colours_is_kept(tmp_path):
    grey = cv2.cvtColor(draw_tissue(512, 256, margin=0), cv2.COLOR_RGB2GRAY)[..., None] / 255
    trichrome_and_blood = np.vstack([grey * (70, 120, 255), grey * (255, 70, 80)]).astype(np.uint8)
    assert len(cut(save(tmp_path / "a.tif", trichrome_and_blood)).xy) == 4


def test_quality_columns_measure_tissue_and_focus(tmp_path):
    tissue = draw_tissue(256, 256, margin=0)
    half = np.hstack([tissue[:, :128], glass(128, 256)])
    batch = cut(save(tmp_path / "a.tif", np.hstack([tissue, half, cv2.GaussianBlur(tissue, None, 1.5)])))
    assert batch.quality["tissue_share"] == pytest.approx([1, 0.5, 1], abs=0.06)
    expected = [cv2.Laplacian(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), cv2.CV_64F).var() for tile in batch.tiles]
    assert batch.quality["sharpness"] == pytest.approx(expected, rel=0.01) and expected[0] > 5 * expected[2]


def test_workers_need_neither_torch_nor_lance():
    code = (
        "import sys, tilebank.ingest.tiles.cutting; print(*{'torch', 'lance', 'polars', 'pydicom'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
