import shutil
import tracemalloc
from dataclasses import replace

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from tests.ingest.slides import cut, difference, glass, make_slide, reference_tile, save
from tilebank.demo.synthetic import GLASS, draw_tissue
from tilebank.errors import InputError, SlideError
from tilebank.ingest.readers import OpenedSlide, UnsupportedSlideError, find_slides, open_slide
from tilebank.ingest.readers.openslide import read_openslide
from tilebank.ingest.tiles.cutting import plan_tiles
from tilebank.ingest.tiling import Tiling

CMU = "slides/CMU-1-Small-Region.svs"
TCGA = "slides/tcga-cr-7395-01a-01-ts1.svs"
NDPI = "slides/test3-TRITC 2 (560).ndpi"
CAMELYON = "slides/camelyon_dicom/multiframe_camelyon_challenge_image.dcm"
SCENE = draw_tissue(1101, 603, 0.5, margin=0)
PER_CM = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
LOSSLESS = {"compression": "zlib"}


def plain(image, box):
    return np.asarray(Image.fromarray(image).resize((224, 224), Image.BICUBIC, box=box))


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    with open_slide(save(tmp_path_factory.mktemp("slide") / "a.tif", SCENE, 0.5, tile=(64, 48), **LOSSLESS)) as slide:
        yield slide


@example(10.2, 20, 112)
@given(st.floats(0, 300), st.floats(0, 90), st.floats(60, 210))
def test_any_box_is_resampled_as_pillow_does(lossless, x, y, tile_um):
    expected = plain(SCENE, (x * 2, y * 2, (x + tile_um) * 2, (y + tile_um) * 2))
    assert difference(lossless.tile(x, y, tile_um), expected) < 0.4


def test_without_the_simd_resizer_tiles_are_the_same(lossless, monkeypatch):
    fast = lossless.tile(10.3, 20.6, 130)
    monkeypatch.setattr("tilebank.ingest.readers.resize.simd", None)
    assert difference(lossless.tile(10.3, 20.6, 130), fast) < 0.4


@given(st.integers(2, 300), st.integers(2, 300), st.floats(0.1, 4), st.integers(1, 300), st.floats(-200, 200))
def test_any_size_of_slide_reads_at_any_scale_without_a_dark_rim(tmp_path_factory, width, height, mpp, longest, at):
    path = save(tmp_path_factory.mktemp("tiny") / "a.tif", np.full((height, width, 3), 200, np.uint8), mpp, **LOSSLESS)
    with open_slide(path) as slide:
        thumbnail = slide.thumbnail(longest)
        assert max(thumbnail.shape[:2]) == longest and thumbnail.min() > 190 < slide.tile(at, at).min()


def test_beyond_the_edge_is_white(lossless):
    tile = lossless.tile(-56, 245.5, 112)
    assert np.array_equal(tile[:112, 112:], SCENE[-112:, :112])
    assert (tile[:, :112] == 255).all() and (tile[113:] == 255).all()
    assert (lossless.tile(9000, -9000) == 255).all()


@pytest.mark.parametrize(
    ("name", "mpp", "tile_um", "bound"),
    [(CMU, 0.499, 128, 0.4), (CMU, 0.499, 256, 2.5), (TCGA, 0.5, 256, 2.5), (CAMELYON, 0.5, 128, 0.4)],
)
def test_real_slides_match_openslide(data, name, mpp, tile_um, bound):
    with open_slide(data / name, mpp) as slide:
        x, y = slide.size_um[0] / 2, slide.size_um[1] / 2
        assert difference(slide.tile(x, y, tile_um), reference_tile(data / name, x, y, mpp, tile_um)) < bound


@pytest.mark.parametrize(("name", "mpp", "tile_um"), [(CMU, 0.499, 128), (CMU, 0.499, 256), (TCGA, 0.499, 256)])
def test_an_encoder_cannot_tell_the_fast_path_from_the_plain_one(data, name, mpp, tile_um):
    import timm
    import torch

    network = timm.create_model("vit_small_patch16_224.dino", pretrained=True, num_classes=0).eval()
    batch = cut(data / name, Tiling(tile_um, max_tiles=4), mpp)
    tiles = np.array([*batch.tiles, *(reference_tile(data / name, x, y, mpp, tile_um) for x, y in batch.xy)])
    images = (tiles / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.no_grad():
        assert (
            torch.cosine_similarity(*network(torch.tensor(images).float().permute(0, 3, 1, 2)).chunk(2)).min() > 0.995
        )


@pytest.mark.parametrize(
    ("name", "bound"), [("CMU-1-Small-Region.jpeg.tiff", 4), ("CMU-1-Small-Region.webp.tiff", 6), ("cmu1_dicom", 1e-9)]
)
def test_conversions_give_the_tiles_of_the_original(data, name, bound):
    original, converted = cut(data / CMU), cut(data / "slides" / name, mpp=0.499)
    assert np.array_equal(original.xy, converted.xy)
    assert difference(original.tiles, converted.tiles) < bound


@pytest.mark.parametrize(
    ("name", "mpp", "kind", "cause"),
    [
        ("slides/CMU-1-Small-Region.jpeg.tiff", None, SlideError, "0.00499.*--mpp"),
        ("slides/CMU-1-Small-Region.webp.tiff", None, SlideError, "0.00499.*--mpp"),
        (TCGA, None, SlideError, "no resolution.*--mpp"),
        (CAMELYON, None, SlideError, "28.97.*too coarse"),
        (CAMELYON, 28.97, SlideError, "too coarse"),
        (NDPI, None, UnsupportedSlideError, "fluorescence"),
        ("slides/tiny/boxes.tiff", None, SlideError, "352.8"),
        ("slides/tiny/unopenable.tiff", None, UnsupportedSlideError, "compression 52479"),
        ("slides/tiny/unreadable.svs", None, SlideError, "damaged"),
    ],
)
def test_real_files_are_refused_with_the_true_cause(data, name, mpp, kind, cause):
    with pytest.raises(SlideError, match=cause) as caught:
        cut(data / name, mpp=mpp)
    assert caught.type is kind


def test_other_vendors_go_through_openslide(data):
    batch = cut(data / NDPI, Tiling(background="none"))
    with open_slide(data / NDPI) as slide:
        assert slide.reader == "openslide" and len(batch.xy) == 12
        assert difference(batch.tiles[4], reference_tile(data / NDPI, 256, 256, slide.mpp)) < 1.5


@pytest.mark.parametrize("name", ["small.svs", "boxes_dicom"])
def test_a_slide_smaller_than_a_tile_has_none(data, name):
    assert len(cut(data / "slides/tiny" / name).xy) == 0


def tiff(image=SCENE, **options):
    return lambda path: tifffile.imwrite(path, image, **({"photometric": "rgb"} | PER_CM | options))


def picture(**options):
    return lambda path: Image.fromarray(SCENE).save(path, dpi=(50_800, 50_800), **options)


def ome(axes, **options):
    scale = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "axes": axes}
    return tiff(metadata=scale, resolution=(72, 72), tile=(128, 128), **options)


PLANAR = SCENE.transpose(2, 0, 1)
LAYOUTS = {
    "one strip.tif": tiff(),
    "odd strips.tif": tiff(rowsperstrip=37, compression="lzw"),
    "jpeg strips.tif": tiff(rowsperstrip=48, compression="jpeg"),
    "big endian.btf": tiff(tile=(256, 256), bigtiff=True, byteorder=">", compression="zstd"),
    "rgb jpeg.tif": tiff(tile=(240, 240), compression="jpeg", compressionargs={"outcolorspace": "rgb"}),
    "planes.tif": tiff(PLANAR, tile=(128, 128), planarconfig="separate"),
    "wavelet.tif": tiff(tile=(256, 256), compression="jpeg2000"),
    "imagej.tif": tiff(imagej=True, resolution=(2, 2), resolutionunit=None, metadata={"unit": "um"}),
    "comma.svs": tiff(tile=(240, 240), description="Aperio Image Library|MPP = 0,5000", metadata=None, resolution=None),
    "rgb.ome.tif": ome("YXS"),
    "channels.ome.tif": ome("CYX", image=PLANAR, photometric="minisblack"),
    "picture.png": picture(compress_level=1),
    "picture.jpg": picture(quality=95, progressive=True),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_picture(tmp_path, name):
    LAYOUTS[name](tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        assert slide.mpp_xy == pytest.approx((0.5, 0.5)) and (slide.width, slide.height) == (1101, 603)
        assert difference(slide.tile(294.5, 45.5), plain(SCENE, (589, 91, 1101, 603))) < 3
        assert difference(slide.tile(10, 20, 112), SCENE[40:264, 20:244]) < 3
        assert difference(slide.thumbnail(55), cv2.resize(SCENE, (55, 30), interpolation=cv2.INTER_AREA)) < 10


def test_aperio_jpeg_2000_in_ycbcr(tmp_path):
    ycbcr = np.asarray(Image.fromarray(SCENE[:512, :512]).convert("YCbCr"))
    block = imagecodecs.jpeg2k_encode(ycbcr, codecformat="j2k", mct=False)
    options = {"shape": ycbcr.shape, "dtype": "uint8", "description": "Aperio|MPP = 0.5", "metadata": None}
    tiff(iter([block]), tile=(512, 512), compression=33003, **options)(tmp_path / "a.svs")
    assert difference(cut(tmp_path / "a.svs").tiles[0], reference_tile(tmp_path / "a.svs", 0, 0, 0.5)) < 2


@pytest.mark.parametrize("tile_um", [112, 256])
def test_a_jpeg_2000_block_that_ends_in_zeros_is_damage(tmp_path, tile_um):
    block = imagecodecs.jpeg2k_encode(SCENE[:512, :512], codecformat="j2k")
    options = {"shape": (512, 512, 3), "dtype": "uint8", "description": "Aperio|MPP = 0.5", "metadata": None}
    tiff(iter([block[:2000].ljust(len(block), b"\0")]), tile=(512, 512), compression=33005, **options)(
        tmp_path / "a.svs"
    )
    with open_slide(tmp_path / "a.svs") as slide, pytest.raises(SlideError, match="damaged near"):
        slide.tile(0, 0, tile_um)


@pytest.mark.parametrize("downsamples", [(1,), (1, 4, 16), (1, 2, 4, 8)])
def test_a_pyramid_changes_no_position(tmp_path, downsamples):
    path = make_slide(tmp_path / "a.tif", mpp=0.2527, tiles=(2, 1), downsamples=downsamples)
    expected = reference_tile(path, 256, 0, 0.2527)
    with open_slide(path) as direct, OpenedSlide.of(path, read_openslide(path), None) as generic:
        assert len(direct.scan.levels) == len(downsamples)
        assert difference(direct.tile(256, 0), expected) < 5 < difference(direct.tile(255, 0), expected)
        assert difference(generic.tile(256, 0), expected) < 5


@pytest.mark.parametrize(
    ("write", "kind", "cause"),
    [
        (tiff(SCENE.astype(np.uint16)), UnsupportedSlideError, "16-bit"),
        (tiff(np.zeros((5, 64, 64), np.uint8), photometric="minisblack"), UnsupportedSlideError, "stack"),
        (tiff(np.zeros((64, 64, 4), np.uint8), photometric="separated"), UnsupportedSlideError, "SEPARATED"),
        (lambda path: path.write_bytes(b""), SlideError, "empty"),
        (lambda path: path.write_text("version https://git-lfs"), SlideError, "does not start as a .tif"),
        (lambda path: None, SlideError, "No such file"),
    ],
)
def test_unsupported_is_told_from_failed(tmp_path, write, kind, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(SlideError, match=cause) as caught:
        open_slide(tmp_path / "a.tif")
    assert caught.type is kind


@pytest.mark.parametrize("field", ["|MPP = 0.5", "|MPP = 5.0e-01", "|MPP = .5", "|MPP = 0,5|Left = 2", "\nMPP = 0.5"])
def test_an_aperio_scan_is_read_with_its_scale_though_its_overview_is_larger(tmp_path, field):
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        file.write(SCENE[:300, :400], tile=(256, 256), description=f"Aperio Image Library{field}", metadata=None)
        file.write(SCENE[:30, :40], description="Aperio Image Library", metadata=None)
        file.write(SCENE, subfiletype=9, description="Aperio Image Library\nmacro 1101x603", metadata=None)
    with open_slide(tmp_path / "a.svs") as slide:
        assert (slide.width, slide.height, slide.mpp) == (400, 300, 0.5)


def test_only_a_slides_own_pictures_are_passed_over(tmp_path):
    own = ["7.jpg", "7.svs.png", "7_label.jpg", "7 (thumb).png", "8(1,0).jpg", "8_map2.jpg"]
    for name in ["7.svs", "8.vms", "7_2.png", "7-B.jpg", *own]:
        (tmp_path / name).touch()
    assert {slide.slide_id for slide in find_slides([tmp_path])} == {"7", "8", "7_2", "7-B"}


def test_an_mrxs_without_its_folder_is_not_read_as_its_preview(tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "a.mrxs", "JPEG")
    with pytest.raises(SlideError, match="folder a is missing"):
        open_slide(tmp_path / "a.mrxs", 0.5)


@pytest.mark.parametrize(("stated", "cause"), [(None, "no resolution"), (352.8, "352.8"), (0.025, "0.025.*0.05 to 10")])
def test_a_scale_is_never_guessed(tmp_path, stated, cause):
    path = make_slide(tmp_path / "a.tif", stated_mpp=stated)
    with pytest.raises(SlideError, match=f"{cause}.*--mpp"):
        open_slide(path)
    with open_slide(path, 1) as slide:
        assert slide.mpp == 1


@pytest.mark.parametrize("mpp", [0, -1, float("nan"), float("inf")])
def test_an_impossible_scale_is_refused_from_the_user_too(tmp_path, mpp):
    with pytest.raises(SlideError, match="was given an mpp"):
        open_slide(make_slide(tmp_path / "a.tif"), mpp)


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (0.265, 0.265), (0.5, 0.5), (0.2425, 0.2426), (0.25, 0.5)])
def test_a_round_spot_keeps_its_size_and_place_at_any_scale(tmp_path, mpp):
    y, x = np.ogrid[0 : 300 : mpp[1], 0 : 560 : mpp[0]]
    spot = np.hypot(x + mpp[0] / 2 - 400, y + mpp[1] / 2 - 120) < 80
    image = np.repeat(np.where(spot, 0, 255).astype(np.uint8)[..., None], 3, axis=2)
    rows, columns = np.nonzero(cut(save(tmp_path / "a.tif", image, mpp), xy=[(256, 0)]).tiles[0, ..., 0] < 128)
    micron = 224 / 256
    assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx((144 * micron, 120 * micron), abs=0.1)
    assert (np.ptp(columns) + 1, np.ptp(rows) + 1) == pytest.approx((160 * micron, 160 * micron), abs=1)


@pytest.mark.parametrize("through_openslide", [False, True])
def test_transparent_pixels_are_background(tmp_path, monkeypatch, through_openslide):
    if through_openslide:
        monkeypatch.setattr("tilebank.ingest.readers.formats.PLAIN_TIFF_VENDORS", ())
    image = np.zeros((1024, 1024, 4), np.uint8)
    image[512:, 256:] = np.dstack([draw_tissue(768, 512, margin=0), np.full((512, 768), 255)])
    image[600:700, 600:700] = 0
    batch = cut(save(tmp_path / "a.tif", image, 1, extrasamples=["unassalpha"], **LOSSLESS))
    assert batch.xy.tolist() == [[x, y] for y in (512, 768) for x in (256, 512, 768)]
    assert (batch.tiles[1, 85:155, 85:155] == 255).all()


def test_a_huge_slide_without_a_pyramid_is_never_held_whole(tmp_path):
    bare, tissue = (
        imagecodecs.jpeg8_encode(image) for image in (np.full((512, 512, 3), GLASS, np.uint8), SCENE[:512, :512])
    )
    blocks = (tissue if column == 30 else bare if row else b"" for row, column in np.ndindex(59, 59))
    options = {"shape": (30_000, 30_000, 3), "dtype": "uint8", "compression": "jpeg"}
    tiff(blocks, tile=(512, 512), **options)(tmp_path / "a.tif")
    tracemalloc.start()
    batch = cut(tmp_path / "a.tif")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.xy.tolist() == [[30 * 256, row * 256] for row in range(58)]
    assert peak < 100e6


def test_a_damaged_tile_or_a_cut_file_fails_the_slide(tmp_path):
    path = make_slide(tmp_path / "a.tif")
    with tifffile.TiffFile(path) as file:
        middle = file.pages[0].dataoffsets[5] + file.pages[0].databytecounts[5] // 2
    whole = path.read_bytes()
    path.write_bytes(whole[:middle] + b"\xff\xd9" * 100 + whole[middle + 200 :])
    with pytest.raises(SlideError, match=r"a\.tif is damaged near x=256, y=256"):
        cut(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SlideError, match="incomplete"):
        open_slide(path)


def test_a_cut_dicom_file_fails(data, tmp_path):
    whole = (data / CAMELYON).read_bytes()
    (tmp_path / "a.dcm").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SlideError, match="incomplete"):
        open_slide(tmp_path / "a.dcm", 0.5)


def test_colour_profiles_are_applied_only_on_request(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    bare, odd, broken = (
        make_slide(tmp_path / f"{index}.tif", iccprofile=profile)
        for index, profile in enumerate([None, swapped, b"x" * 200])
    )
    raw, managed = cut(bare).tiles, Tiling(colour="srgb")
    assert np.array_equal(cut(odd).tiles, raw) and np.array_equal(cut(broken).tiles, raw)
    assert np.array_equal(cut(bare, managed).tiles, raw)
    assert difference(cut(odd, managed).tiles, raw[..., ::-1]) < 0.5
    with pytest.raises(SlideError, match="broken ICC profile"):
        cut(broken, managed)


def test_limits_are_checked_from_the_header(lossless):
    level = replace(lossless.scan.levels[0], size=(3_000_000, 1000))
    with pytest.raises(SlideError, match="past the limit of 2,000,000 px"):
        OpenedSlide.of(lossless.path, replace(lossless.scan, levels=(level,)), 0.1)
    level = replace(level, size=(200_000, 200_000))
    with pytest.raises(SlideError, match="past the limit of 5,000,000"):
        plan_tiles(OpenedSlide.of(lossless.path, replace(lossless.scan, levels=(level,)), 0.5), Tiling(overlap=0.9))


def test_only_the_formats_extension_leaves_a_name(tmp_path):
    names = ["case.1.a.tif", "case.1.b.ome.tif", "Müller 2 (HE).TIF", "o'clock [3].tif"]
    for name in names:
        make_slide(tmp_path / "病理" / name, tiles=(1, 1))
    for name in ("._case.1.a.tif", "notes.txt", "case.1.a_label.jpg"):
        (tmp_path / "病理" / name).write_text("no slide")
    (tmp_path / "病理" / "loop").symlink_to(tmp_path)
    slides = find_slides([tmp_path, tmp_path / "病理" / names[0]])
    assert [slide.slide_id for slide in slides] == ["Müller 2 (HE)", "case.1.a", "case.1.b", "o'clock [3]"]
    assert all(len(cut(slide.path).xy) == 1 for slide in slides)
    with pytest.raises(InputError, match="does not exist"):
        find_slides([tmp_path / "absent.svs"])


def test_a_dicom_series_is_one_slide_from_any_of_its_files(data, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        for index, file in enumerate(sorted((data / "slides/cmu1_dicom").iterdir(), reverse=name == "first")):
            dataset = pydicom.dcmread(file)
            dataset.SeriesInstanceUID = f"1.2.{len(name)}"
            dataset.save_as(tmp_path / name / (f"{index}.dcm" if name == "first" else f"1.2.{index}"))
    slides = find_slides([tmp_path])
    assert [(slide.slide_id, len(slide.files)) for slide in slides] == [("first", 3), ("second", 3)]
    for slide in slides:
        for file in slide.files:
            assert find_slides([file]) == [slide]
            with open_slide(file) as opened:
                assert (opened.width, opened.height, opened.mpp) == (2220, 2967, pytest.approx(0.499))


def test_a_series_of_one_file_is_named_like_any_file(data):
    assert [slide.slide_id for slide in find_slides([data / CAMELYON])] == ["multiframe_camelyon_challenge_image"]


def test_an_mrxs_folder_is_one_slide_whose_fingerprint_covers_its_data(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a.mrxs", "a/Slidedat.ini", "a/Data0000.dat", "a/label.jpg"):
        (tmp_path / name).write_text(name)
    (slide,) = find_slides([tmp_path])
    before = slide.fingerprint()
    (tmp_path / "a/Data0000.dat").write_text("rescanned")
    assert slide.slide_id == "a" and slide.fingerprint() != before


def test_a_fingerprint_follows_the_content_not_the_name(tmp_path):
    shutil.copy(save(tmp_path / "a.tif", glass(600, 600, 1), compression=None), tmp_path / "b.tif")
    save(tmp_path / "c.tif", glass(600, 600, 2), compression=None)
    a, b, c = (slide.fingerprint() for slide in find_slides([tmp_path]))
    assert a == b != c
