"""Outlines that were drawn in a viewer: GeoJSON as QuPath and others write it, and ASAP's and Aperio's XML."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely

from tilebank.errors import InputError
from tilebank.store.outlines.coverage import Floats
from tilebank.store.outlines.outlines import Outlines, union

UNCLASSIFIED = "unclassified"
MAX_BYTES = 500_000_000
MAX_COORDINATE = 1e9
ELLIPSE_CORNERS = 720
MEASURED_AREA = "Area µm^2"  # as QuPath calls it
_MICRONS = re.compile(r"[uµμ]m|micro(n|meter|metre)s?", re.IGNORECASE)
_APERIO_TYPES = {"1": "rectangle", "2": "ellipse", "3": "line", "4": "line", "ruler": "line"}


class NoAnnotationsError(InputError):
    """A file that holds something else. In a folder it is passed over."""


@dataclass
class Drawing:
    """What a file holds, in pixels of level 0."""

    areas: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    points: dict[str, list[Floats]] = field(default_factory=lambda: defaultdict(list))
    passed_over: Counter[str] = field(default_factory=Counter)  # by what they are
    by_qupath: bool = False  # which counts from the corner of the scanned area
    mpp: float | None = None  # as the file states it, or as its measured areas imply
    in_um: bool = False  # it says so, and then holds no pixels

    def outlines(self) -> Outlines:
        areas = {name: area for name, parts in self.areas.items() if parts and not (area := union(parts)).is_empty}
        return Outlines(areas, {name: np.concatenate(parts) for name, parts in self.points.items()})

    def area(self, *rings: Floats) -> list[Any]:
        """The area within a ring and outside its holes, if there is any. A ring may cross itself."""
        if rings and len(rings[0]) > 2:
            area = shapely.Polygon(rings[0], [hole for hole in rings[1:] if len(hole) > 2])
            if area.is_valid:
                return [area]
            outer, *holes = (
                shapely.make_valid(shapely.Polygon(ring), method="structure", keep_collapsed=False)
                for ring in (area.exterior, *area.interiors)
            )
            if not outer.is_empty:
                return [outer.difference(union(holes)) if holes else outer]
        self.passed_over["line"] += 1
        return []


def read_drawing(path: Path) -> Drawing:
    """Read GeoJSON or XML, by the file's extension."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"It passes the limit of {MAX_BYTES // 10**6} MB. Export the annotations without the cells.")
    is_xml = path.suffix.lower() == ".xml"
    try:
        return (_read_xml if is_xml else _read_geojson)(path.read_bytes())
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, SyntaxError) as error:
        if isinstance(error, InputError):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"It is not sound {'XML' if is_xml else 'GeoJSON'} ({cause}). Export it again.") from None


def _corners(values: Any) -> Floats:
    corners = np.array(values, np.float64)
    corners = corners[:, :2] if corners.size else corners.reshape(0, 2)
    if corners.shape[1] != 2 or not (np.abs(corners) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is no pair of finite numbers")
    return corners


def _class(*candidates: Any) -> str | None:
    """The first of these that can name a class."""
    texts = (str(each).strip() for each in candidates if isinstance(each, str | int))
    return next((text for text in texts if text != "None" and any(map(str.isalnum, text))), None)


def _read_geojson(content: bytes) -> Drawing:
    document = json.loads(content)
    features = document.get("features", [document]) if isinstance(document, dict) else document
    if not isinstance(features, list) or not all(isinstance(each, dict) and "type" in each for each in features):
        raise NoAnnotationsError("It is JSON, but not GeoJSON. In QuPath, use File > Export objects as GeoJSON.")
    drawing = Drawing(in_um=_says_um(document))
    scales = []
    kinds = [_object_type(feature) for feature in features]
    has_annotations = "annotation" in kinds
    for feature, kind in zip(features, kinds, strict=True):
        properties = feature.get("properties") or {}
        drawing.by_qupath |= bool(kind) or "classification" in properties
        if has_annotations and kind not in (None, "annotation"):
            drawing.passed_over["detection"] += 1
            continue
        given = properties.get("classification")
        if isinstance(given, dict):
            given = given.get("name") or ": ".join(given.get("names", ()))
        name = _class(given, properties.get("class"), properties.get("label")) or UNCLASSIFIED
        if geometry := feature["geometry"] if feature["type"] == "Feature" else feature:
            earlier = len(drawing.areas[name])
            _add_geometry(drawing, name, geometry)
            measured, drawn = _measured_area(properties), sum(area.area for area in drawing.areas[name][earlier:])
            scales += [(measured / drawn) ** 0.5] if measured and drawn else []
    drawing.mpp = float(np.median(scales)) if scales else None
    return drawing


def _says_um(document: Any) -> bool:
    """Whether a `unit` of the whole document is µm. GeoJSON has no fixed place for one."""
    places = [document, document.get("properties"), document.get("metadata")] if isinstance(document, dict) else []
    units = (place.get(key) for place in places if isinstance(place, dict) for key in ("unit", "units"))
    return any(_MICRONS.fullmatch(str(unit)) for unit in units)


def _measured_area(properties: dict[str, Any]) -> float | None:
    """The area in µm² among QuPath's measurements, which its earlier versions give as a list."""
    measured = properties.get("measurements")
    if isinstance(measured, list):
        measured = {each.get("name"): each.get("value") for each in measured if isinstance(each, dict)}
    area = measured.get(MEASURED_AREA) if isinstance(measured, dict) else None
    return area if isinstance(area, int | float) and area > 0 else None


def _object_type(feature: dict[str, Any]) -> str | None:
    """What QuPath calls an object, in the words of any of its versions."""
    properties = feature.get("properties") or {}
    early = re.fullmatch(r"Path(\w+)Object", str(feature.get("id")))
    return properties.get("objectType") or properties.get("object_type") or (early[1].lower() if early else None)


def _add_geometry(drawing: Drawing, name: str, geometry: dict[str, Any]) -> None:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            _add_geometry(drawing, name, part)
        return
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    match kind.removeprefix("Multi"):
        case "Polygon":
            drawing.areas[name] += [area for rings in parts for area in drawing.area(*map(_corners, rings))]
        case "Point":
            drawing.points[name].append(_corners(parts))
        case "LineString":
            drawing.passed_over["line"] += len(parts)
        case _:
            raise ValueError(f"no geometry is of type {kind}")


class _WithoutDoctype(ElementTree.TreeBuilder):
    """Entities can only be declared in a DOCTYPE, which neither viewer writes."""

    def doctype(self, *_: object) -> None:
        raise InputError("It has a DOCTYPE, which ASAP and ImageScope never write. Save it again in the viewer.")


def _read_xml(content: bytes) -> Drawing:
    root = ElementTree.fromstring(content, ElementTree.XMLParser(target=_WithoutDoctype()))
    if root.tag not in ("ASAP_Annotations", "Annotations"):
        raise NoAnnotationsError(f"It starts with <{root.tag}>, so it is neither ASAP's XML nor Aperio's. Convert it.")
    return _read_asap(root) if root.find(".//Coordinates") is not None else _read_aperio(root)


def _vertices(elements: Any) -> Floats:
    """The X and Y of these elements. Both viewers write a decimal comma where the system has one."""
    return _corners([[each.attrib[axis].replace(",", ".") for axis in "XY"] for each in elements])


def _read_asap(root: ElementTree.Element) -> Drawing:
    """A spline's points are joined by straight lines, as in the masks that ASAP makes."""
    drawing = Drawing()
    for annotation in root.iter("Annotation"):
        name = _class(annotation.get("PartOfGroup")) or UNCLASSIFIED
        corners = _vertices(sorted(annotation.iter("Coordinate"), key=lambda each: int(each.get("Order", 0))))
        if annotation.get("Type") in ("Dot", "PointSet"):
            drawing.points[name].append(corners)
        else:
            drawing.areas[name] += drawing.area(corners)
    return drawing


def _read_aperio(root: ElementTree.Element) -> Drawing:
    drawing = Drawing(mpp=float(root.get("MicronsPerPixel", "").replace(",", ".") or 0) or None)
    layers = []
    for place, layer in enumerate(root.iter("Annotation"), 1):
        drawn: list[tuple[str | None, Any]] = []
        holes = []
        for region in layer.iter("Region"):
            corners = _vertices(region.iterfind("Vertices/*"))
            name = _aperio_class(layer, region)
            if region.get("NegativeROA") == "1":
                holes += _aperio_area(drawing, region, corners)
            elif len(corners) == 1:
                drawing.points[name or UNCLASSIFIED].append(corners)
            else:
                drawn += [(name, area) for area in _aperio_area(drawing, region, corners)]
        layers.append((layer.get("Id", place), drawn, holes))
    everywhere = [hole for _, drawn, holes in layers if not drawn for hole in holes]  # a layer of nothing but holes
    several = sum(bool(drawn) for _, drawn, _ in layers) > 1
    for number, drawn, holes in layers:
        for name, area in drawn:
            cuts = [hole for hole in (*holes, *everywhere) if not hole.covers(area)]  # an island in a hole stays
            drawing.areas[name or (f"layer {number}" if several else UNCLASSIFIED)].append(
                area.difference(union(cuts)) if cuts else area
            )
    return drawing


def _aperio_class(layer: ElementTree.Element, region: ElementTree.Element) -> str | None:
    """The name that a layer was given, or else what was typed for the region or into the layer's attributes."""
    named = layer.get("Name", "")
    own, shared = (element.findall("Attributes/Attribute") for element in (region, layer))
    return _class(
        None if re.fullmatch(r"Layer \d+", named) else named,
        *(each.get("Value") for each in own),
        region.get("Text"),
        *(each.get("Value") for each in shared),
        *(each.get("Name") for each in shared if each.get("Name") != "Description"),
        named,
    )


def _aperio_area(drawing: Drawing, region: ElementTree.Element, corners: Floats) -> list[Any]:
    """An ellipse is given by two corners of its box, as a rectangle may be."""
    kind = region.get("Type", "").lower()
    kind = _APERIO_TYPES.get(kind, kind)
    if len(corners) > 1 and (kind == "ellipse" or (kind == "rectangle" and len(corners) == 2)):
        low, high = corners.min(0), corners.max(0)
        turn = np.linspace(0, 2 * np.pi, ELLIPSE_CORNERS, endpoint=False)
        circle = (np.column_stack([np.cos(turn), np.sin(turn)]) + 1) / 2
        corners = low + (high - low) * (circle if kind == "ellipse" else np.array([[0, 0], [1, 0], [1, 1], [0, 1]]))
    return drawing.area() if kind == "line" else drawing.area(corners)
