import random
import shutil

import cv2
import numpy as np
import pytest

from tests.ingest.readers.drawn_formats import frames_of, item, position, write_dicom
from tests.ingest.slides import difference
from tilebank.demo.synthetic import draw_tissue
from tilebank.errors import SlideError
from tilebank.ingest.readers import UnsupportedSlideError, open_slide

SCENE = draw_tissue(500, 380, margin=0)
BLURRED, OTHER = cv2.GaussianBlur(SCENE, None, 3), 255 - SCENE
LIGHTS = [
    item(OpticalPathIdentifier=name, IlluminationTypeCodeSequence=[item(CodeValue=code)])
    for name, code in (("dark", "111745"), ("bright", "111744"))
]


def run_of(*images):
    return [frame for image in images for frame in frames_of(image).values()]


def one(frames=None, **tags):
    return lambda folder: write_dicom(folder / "a.dcm", SCENE, 1, frames, **tags)


def sparse(layers=((SCENE, 0, "1"),), shift=0, **tags):
    """Shuffled frames, whose heights follow an uneven section."""
    placed = [
        (position(x, y, z + x / 50, path), frame)
        for image, z, path in layers
        for (x, y), frame in frames_of(image, shift).items()
    ]
    random.Random(0).shuffle(placed)
    groups, frames = map(list, zip(*placed, strict=True))
    tags = {"DimensionOrganizationType": "TILED_SPARSE", "TotalPixelMatrixFocalPlanes": None} | tags
    return one(frames, PerFrameFunctionalGroupsSequence=groups, **tags)


def concatenation(folder, leave_out=None):
    frames = run_of(SCENE)
    for number, (name, start) in enumerate({"c": 0, "a": 5, "b": 10}.items(), 1):
        tags = {"ConcatenationUID": "1.2.3", "InConcatenationNumber": number, "ConcatenationFrameOffsetNumber": start}
        if name != leave_out:
            write_dicom(folder / f"{name}.dcm", SCENE, 1, frames[start : start + 5], **tags)


def a_file_for_each_plane(folder):
    for z, image in enumerate([BLURRED, BLURRED, SCENE]):
        write_dicom(folder / f"{z}.dcm", image, 1, z=z)


def untyped_with_a_label(folder):
    one(ImageType=None)(folder)
    write_dicom(folder / "label.dcm", np.hstack([OTHER, OTHER]), 20, ImageType=None, SpecimenLabelInImage="YES")


OPTIONAL = [
    "ImageType", "DimensionOrganizationType", "NumberOfFrames", "TotalPixelMatrixFocalPlanes", "SOPClassUID",
    "SOPInstanceUID", "SeriesInstanceUID", "PhotometricInterpretation", "PlanarConfiguration", "SamplesPerPixel",
    "TotalPixelMatrixOriginSequence", "ImageOrientationSlide",
]  # fmt: skip
SOUND = {
    **{f"no {keyword}": one(**{keyword: None}) for keyword in OPTIONAL},
    **{coding: one(coding=coding) for coding in ("jpeg2000", "jpegls", "raw", "implicit")},
    **{
        f"planes in {coding}": one(run_of(BLURRED, SCENE, BLURRED), coding=coding, TotalPixelMatrixFocalPlanes=3)
        for coding in ("jpeg2000", "raw")
    },
    "empty attributes": one(ImageType="", OpticalPathSequence=[], TotalPixelMatrixOriginSequence=[]),
    "spacing at the top": one(SharedFunctionalGroupsSequence=None, PixelSpacing=[0.001, 0.001]),
    "planes": one(run_of(SCENE, BLURRED, BLURRED), TotalPixelMatrixFocalPlanes=3),
    "planes that are not counted": one(run_of(BLURRED, SCENE), TotalPixelMatrixFocalPlanes=None),
    "a file for each plane": a_file_for_each_plane,
    "paths": one(run_of(SCENE, OTHER), OpticalPathSequence=LIGHTS[::-1]),
    "paths and planes": one(
        run_of(OTHER, OTHER, BLURRED, SCENE), OpticalPathSequence=LIGHTS, TotalPixelMatrixFocalPlanes=2
    ),
    "fragments": one(fragments=3),
    "sparse": sparse(),
    "sparse and untyped": sparse(ImageType=None, DimensionOrganizationType=None),
    "sparse off the grid": sparse(shift=9),
    "sparse off the grid, in as many frames": sparse(shift=3),
    "sparse planes": sparse([(BLURRED, 0, "1"), (SCENE, 1, "1"), (BLURRED, 2, "1")]),
    "sparse paths": sparse([(OTHER, 0, "dark"), (SCENE, 0, "bright")], OpticalPathSequence=LIGHTS),
    "concatenation": concatenation,
    "a file and its copy": lambda folder: shutil.copy(one()(folder), folder / "a (1).dcm"),
    "untyped with a label": untyped_with_a_label,
}


@pytest.mark.parametrize("name", SOUND)
def test_every_sound_series_gives_the_sharp_brightfield_picture(tmp_path, name):
    SOUND[name](tmp_path)
    with open_slide(tmp_path) as slide:
        assert (slide.width, slide.height, slide.mpp) == (500, 380, 1)
        assert difference(slide.thumbnail(500), SCENE) < 5 < difference(BLURRED, SCENE)


def test_the_plane_is_named_and_serves_every_level(tmp_path):
    planes = [np.full_like(SCENE, 200), BLURRED, SCENE]
    write_dicom(tmp_path / "0.dcm", SCENE, 1, run_of(*planes), TotalPixelMatrixFocalPlanes=3)
    halves = [cv2.resize(plane, (250, 190), interpolation=cv2.INTER_AREA) for plane in (OTHER, BLURRED, SCENE)]
    write_dicom(tmp_path / "1.dcm", halves[0], 2, run_of(*halves), TotalPixelMatrixFocalPlanes=3)
    with open_slide(tmp_path) as slide:
        assert slide.reader == "dicom, focal plane 3 of 3" and len(slide.levels) == 2
        assert difference(slide.thumbnail(250), halves[2]) < 6


@pytest.mark.parametrize("tags", [{}, {"ImageType": None}])
def test_frames_that_were_left_out_are_white(tmp_path, tags):
    kept = {corner: frame for corner, frame in frames_of(SCENE).items() if corner[0] == 256}
    groups = [position(*corner) for corner in kept]
    one(kept.values(), DimensionOrganizationType="TILED_SPARSE", PerFrameFunctionalGroupsSequence=groups, **tags)(
        tmp_path
    )
    with open_slide(tmp_path) as slide:
        picture = slide.thumbnail(500)
    assert (picture[:, :256] == 255).all() and difference(picture[:, 256:384], SCENE[:, 256:384]) < 5


def two_regions(folder):
    one()(folder)
    write_dicom(folder / "b.dcm", SCENE[:300, :300], 1, origin_um=(5000, 0))


@pytest.mark.parametrize(
    ("write", "kind", "cause"),
    [
        (one(coding="mpeg"), UnsupportedSlideError, "coded as MPEG2"),
        (one(BitsAllocated=16), UnsupportedSlideError, "16-bit"),
        (one(PhotometricInterpretation="PALETTE COLOR", SamplesPerPixel=1), UnsupportedSlideError, "PALETTE"),
        (one(SamplesPerPixel=1, OpticalPathSequence=LIGHTS), UnsupportedSlideError, "2 grey channels"),
        (one(ImageType=["ORIGINAL", "PRIMARY", "LABEL"]), UnsupportedSlideError, "no whole-slide image"),
        (one(run_of(SCENE)[:5], DimensionOrganizationType="TILED_SPARSE"), UnsupportedSlideError, "positions"),
        (two_regions, UnsupportedSlideError, "several regions"),
        (one(SharedFunctionalGroupsSequence=None), SlideError, "states no resolution"),
        (one(Rows=None), SlideError, "no valid Rows"),
        (lambda folder: concatenation(folder, leave_out="a"), SlideError, "not all of them are in its folder"),
        (lambda folder: concatenation(folder, leave_out="b"), SlideError, "10 of the 12 frames"),
    ],
)
def test_a_series_that_cannot_be_read_gets_its_true_cause(tmp_path, write, kind, cause):
    write(tmp_path)
    with pytest.raises(SlideError, match=cause) as caught:
        open_slide(tmp_path)
    assert caught.type is kind and (kind is SlideError or "damaged" not in str(caught.value))
