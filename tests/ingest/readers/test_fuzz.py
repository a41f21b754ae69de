"""Damaged headers give pixels or a named error, quickly and in little memory."""

import resource
import time

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.fuzzing import mutated, rounds
from tests.ingest.readers.drawn_formats import frames_of, item, padded, position, write_dicom, write_tiff
from tilebank.demo.synthetic import draw_tissue
from tilebank.errors import TilebankError
from tilebank.ingest.readers import find_slides, open_slide
from tilebank.ingest.tiles.cutting import cut_tiles
from tilebank.ingest.tiling import Tiling

SCENE = draw_tissue(256, 200, margin=0)
HALF = np.ascontiguousarray(SCENE[::2, ::2])
MAX_SECONDS, MAX_KILOBYTES = 10, 1_000_000
WORDS = ["|MPP = ", "|", "=", "nan", "-1", "1e999", "0", ",", "9" * 400, "\n", "<OME>", "ImageJ=1\nimages=9\n", "label"]


def drawn_files(folder):
    tiles = frames_of(SCENE)
    groups = [position(*corner, z) for z in (0, 1) for corner in tiles]
    per_cm = {"resolution": (1e4, 1e4), "resolutionunit": "CENTIMETER"}
    write_tiff(folder / "pyramid.tif", [SCENE, padded(HALF)], (1, 2))
    write_tiff(folder / "subifds.tif", [SCENE, HALF], (1, None), subifds=True, compression="zlib")
    write_tiff(folder / "aperio.svs", [SCENE, HALF], (None, None), "Aperio Image Library|AppMag = 10|MPP = 1.0")
    write_tiff(folder / "wavelet.tif", [SCENE], (1,), compression="jpeg2000")
    tifffile.imwrite(folder / "strips.tif", SCENE, rowsperstrip=50, compression="lzw", **per_cm)
    tifffile.imwrite(folder / "raw.btf", SCENE, bigtiff=True, **per_cm)
    tifffile.imwrite(folder / "a.ome.tif", SCENE, tile=(64, 64), metadata={"PhysicalSizeX": 1, "PhysicalSizeY": 1})
    tifffile.imwrite(folder / "a_mask.tif", (SCENE[..., 0] > 200).astype(np.uint8), tile=(64, 64), **per_cm)
    write_dicom(folder / "full.dcm", SCENE, 1, OpticalPathSequence=[item(OpticalPathIdentifier="1")])
    write_dicom(folder / "raw.dcm", SCENE, 1, coding="raw", ImageType=None)
    write_dicom(folder / "planes.dcm", SCENE, 1, [*tiles.values()] * 2, TotalPixelMatrixFocalPlanes=2, fragments=2)
    sparse = {"DimensionOrganizationType": "TILED_SPARSE", "PerFrameFunctionalGroupsSequence": groups}
    write_dicom(folder / "sparse.dcm", SCENE, 1, [*tiles.values()] * 2, **sparse)
    for name in ("a.png", "a_mask.png", "a.jpg", "a.bmp"):
        Image.fromarray(SCENE).save(folder / name, dpi=(25_400, 25_400))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def damaged(name, data, rng, path):
    """Damage goes where a header is: at the start of the file, or at one of a TIFF's pages."""
    if name == "aperio.svs" and rng.random() < 0.5:
        text = "Aperio Image Library" + "".join(rng.choices(WORDS, k=rng.randint(1, 8)))
        return write_tiff(path, [SCENE], (None,), text).read_bytes()
    start, length = (128, 1200) if name.endswith(".dcm") else (0, 200)
    if data.startswith(b"II"):
        path.write_bytes(data)
        with tifffile.TiffFile(path) as tiff:
            start, length = (
                rng.choice([level.keyframe.offset for level in tiff.series[0].levels]),
                rng.choice([250, 600]),
            )
    return data[:start] + mutated(data[start:], rng, length)


def read_some(folder):
    for file in find_slides([folder]):
        with open_slide(file) as slide:
            assert slide.levels_corrected in (True, False)
            if slide.width * slide.height < 1e7:  # a header may truthfully describe a large, empty slide
                next(cut_tiles(slide, Tiling(100, 64), batch_size=2), None)
            assert slide.tile(0, 0, 64 * slide.mpp, 32).shape == (32, 32, 3)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_gives_pixels_or_a_named_error(tmp_path):
    (tmp_path / "drawn").mkdir(), (tmp_path / "in").mkdir()
    files, read = drawn_files(tmp_path / "drawn"), 0
    for seed, rng in rounds(250):
        name = rng.choice(list(files))
        path = tmp_path / "in" / name
        path.write_bytes(damaged(name, files[name], rng, path))
        began, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            read_some(path.parent)
            read += 1
        except TilebankError:
            pass
        except Exception as error:
            raise AssertionError(f"seed {seed}, {name}") from error
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < MAX_KILOBYTES, (seed, name)
        assert time.process_time() - began < MAX_SECONDS, (seed, name)
        path.unlink()
    assert read > 20


def test_a_block_that_states_a_huge_size_is_refused(tmp_path):
    path = write_tiff(tmp_path / "wavelet.tif", [SCENE], (1,), compression="jpeg2000")
    data = bytearray(path.read_bytes())
    height = data.index(b"\xff\x4f\xff\x51") + 12
    data[height : height + 4] = b"\xff\xff\x7f\x80"
    path.write_bytes(data)
    with pytest.raises(TilebankError, match="past the limit"):
        read_some(tmp_path)


def test_pages_in_a_circle_are_refused(tmp_path):
    path = write_tiff(tmp_path / "circle.tif", [SCENE], (1,))
    with tifffile.TiffFile(path) as tiff:
        first, link = tiff.pages.first.offset, tiff.pages.next_page_offset
    data = bytearray(path.read_bytes())
    data[link : link + 4] = first.to_bytes(4, "little")
    path.write_bytes(data)
    with pytest.raises(TilebankError, match="form a circle"):
        read_some(tmp_path)
