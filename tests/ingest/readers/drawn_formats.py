"""Writers of synthetic DICOM series, and of Philips and Leica TIFFs that OpenSlide opens."""

import imagecodecs
import numpy as np
import tifffile
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

BLOCK = 128
CODINGS = {
    "jpeg": (uid.JPEGBaseline8Bit, "YBR_FULL_422", lambda tile: imagecodecs.jpeg8_encode(tile, level=92)),
    "jpeg2000": (uid.JPEG2000Lossless, "YBR_RCT", lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k")),
    "jpegls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode),
    "raw": (uid.ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
    "implicit": (uid.ImplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
    "mpeg": (uid.MPEG2MPML, "RGB", np.ndarray.tobytes),
}


def item(**values):
    """A data set of the values that are not None."""
    data = Dataset()
    data.update({keyword: value for keyword, value in values.items() if value is not None})
    return data


def padded(image, block=BLOCK, value=255):
    height, width, _ = image.shape
    return np.pad(image, ((0, -height % block), (0, -width % block), (0, 0)), constant_values=value)


def frames_of(image, shift=0):
    """{(x, y): pixels} in plain order, for a grid that starts `shift` pixels before the image."""
    whole = padded(np.pad(image, ((shift, 0), (shift, 0), (0, 0))))
    return {
        (x - shift, y - shift): np.ascontiguousarray(whole[y : y + BLOCK, x : x + BLOCK])
        for y in range(0, whole.shape[0], BLOCK)
        for x in range(0, whole.shape[1], BLOCK)
    }


def position(x, y, z=0.0, path="1"):
    place = item(
        ColumnPositionInTotalImagePixelMatrix=x + 1,
        RowPositionInTotalImagePixelMatrix=y + 1,
        ZOffsetInSlideCoordinateSystem=z,
    )
    return item(
        PlanePositionSlideSequence=[place], OpticalPathIdentificationSequence=[item(OpticalPathIdentifier=path)]
    )


def write_dicom(path, image, mpp, frames=None, *, origin_um=(0, 0), z=0, coding="jpeg", fragments=1, **tags):
    """One file of the series of its folder. `origin_um` is (x, y) along the image's own axes."""
    syntax, colours, encode = CODINGS[coding]
    frames = [encode(frame) for frame in (frames_of(image).values() if frames is None else frames)]
    origin = item(
        XOffsetInSlideCoordinateSystem=round(20 - origin_um[1] / 1000, 8),
        YOffsetInSlideCoordinateSystem=round(40 - origin_um[0] / 1000, 8),
        ZOffsetInSlideCoordinateSystem=z,
    )
    spacing = mpp and [item(PixelMeasuresSequence=[item(PixelSpacing=[round(mpp / 1000, 10)] * 2)])]
    usual = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": uid.generate_uid(entropy_srcs=[path.name]),
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=[path.parent.name]),
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "DimensionOrganizationType": "TILED_FULL",
        "Rows": BLOCK,
        "Columns": BLOCK,
        "NumberOfFrames": len(frames),
        "TotalPixelMatrixRows": image.shape[0],
        "TotalPixelMatrixColumns": image.shape[1],
        "TotalPixelMatrixFocalPlanes": 1,
        "TotalPixelMatrixOriginSequence": [origin],
        "ImageOrientationSlide": [0, -1, 0, -1, 0, 0],
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": colours,
        "PlanarConfiguration": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "SharedFunctionalGroupsSequence": spacing,
    }
    data = item(**usual | tags)
    data.add_new("PixelData", "OB", encapsulate(frames, fragments) if syntax.is_compressed else b"".join(frames))
    data.preamble, data.file_meta = bytes(128), FileMetaDataset()
    data.file_meta.FileMetaInformationGroupLength = 0
    data.file_meta.MediaStorageSOPClassUID = usual["SOPClassUID"]
    data.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path)
    return path


def write_tiff(path, levels, spacings, description=None, subifds=False, **options):
    """`spacings` are the mpp that each level's resolution tags state, or None."""
    options = {"tile": (BLOCK, BLOCK), "compression": "jpeg", "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path) as tiff:
        for index, (level, mpp) in enumerate(zip(levels, spacings, strict=True)):
            tags = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
            if index == 0:
                tags |= {"description": description, "subifds": len(levels) - 1 if subifds else None}
            tiff.write(level, subfiletype=int(index > 0), **tags, **options)
    return path


def write_philips(path, levels, spacings):
    """The spacings are in the XML alone."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def spacing(mpp):
        return attribute("DICOM_PIXEL_SPACING", f'"{mpp / 1000}" "{mpp / 1000}"')

    each = "".join(f'<DataObject ObjectType="PixelDataRepresentation">{spacing(mpp)}</DataObject>' for mpp in spacings)
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(spacings[0])
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", f"<Array>{each}</Array>")
    images = attribute(
        "PIM_DP_SCANNED_IMAGES", f'<Array><DataObject ObjectType="DPScannedImage">{scan}</DataObject></Array>'
    )
    xml = f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    return write_tiff(path, levels, [None] * len(levels), xml, software="Philips DP v1.0")


def write_leica(path, image, mpp, corner):
    """A scan whose top left corner is at (x, y) pixels on a larger glass, which OpenSlide reports as its bounds."""
    (height, width, _), nm = image.shape, round(mpp * 1000)
    xml = f"""<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{(corner[0] + width + 64) * nm}" sizeY="{(corner[1] + height + 64) * nm}"><image>
    <pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{corner[0] * nm}" offsetY="{corner[1] * nm}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
    </image></collection></scn>"""
    return write_tiff(path, [image], [mpp], xml)
