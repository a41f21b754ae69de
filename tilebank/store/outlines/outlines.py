"""What is marked on one slide, by class and in µm from its corner."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import shapely
import xxhash
from numpy.typing import NDArray

from tilebank.names import identifier
from tilebank.store.outlines.coverage import Edges, Floats, counted, covered, enclosed

ENOUGH = 0.5  # of a tile, for it to be of a class or within outlines
_WIDTHS = {"edges": 4, "points": 2, "tiles": 2}  # of the kinds that are kept as float64


@dataclass(frozen=True, eq=False)
class Outlines:
    """Each mapping is by class. A drawing has `areas` and `points`, a mask `edges`, and a table `tiles`."""

    areas: Mapping[str, Any] = field(default_factory=dict)  # valid shapely polygons
    points: Mapping[str, Floats] = field(default_factory=dict)
    edges: Mapping[str, Edges] = field(default_factory=dict)  # of areas that do not overlap
    tiles: Mapping[str, Floats] = field(default_factory=dict)  # top left corners
    tile_um: float | None = None  # of `tiles`

    @property
    def classes(self) -> list[str]:
        return sorted({*self.areas, *self.points, *self.edges, *self.tiles})

    def renamed(self, names: Mapping[str, str]) -> Self:
        """The same under other class names. Classes that get one name are joined."""

        def grouped(shapes: Mapping[str, Any]) -> Iterable[tuple[str, list[Any]]]:
            for new in sorted({names.get(old, old) for old in shapes}):
                yield new, [shape for old, shape in shapes.items() if names.get(old, old) == new]

        arrays: Any = {kind: {n: np.concatenate(s) for n, s in grouped(getattr(self, kind))} for kind in _WIDTHS}
        return replace(self, areas={name: union(shapes) for name, shapes in grouped(self.areas)}, **arrays)

    def transformed(self, scale: Any, shift: Any = (0, 0)) -> Self:
        """The same with each (x, y) times `scale`, plus `shift`."""

        def move(array: Floats) -> Floats:
            return np.asarray(array.reshape(-1, 2) * scale + shift).reshape(array.shape)

        arrays: Any = {kind: {name: move(array) for name, array in getattr(self, kind).items()} for kind in _WIDTHS}
        return replace(self, areas={name: shapely.transform(area, move) for name, area in self.areas.items()}, **arrays)

    @cached_property
    def boundaries(self) -> dict[str, Edges]:
        """The edges around each class that has an area."""
        areas = dict(self.areas)
        if self.tile_um:
            for name, xy in self.tiles.items():
                areas[name] = union(shapely.box(*xy.round(6).T, *(xy + self.tile_um).round(6).T))
        return {name: _edges_of(area) for name, area in areas.items()} | dict(self.edges)

    def shares(self, xy: Floats, tile_um: float | None) -> dict[str, Floats]:
        """Each class's share of each of these tiles."""
        if self.tiles and tile_um == self.tile_um:
            marked = {name: np.isin(_as_numbers(xy), _as_numbers(own)) for name, own in self.tiles.items()}
            # The very tiles that were listed keep their classes, even where they overlap.
            if not tile_um or all(marked[name].sum() == len(own) for name, own in self.tiles.items()):
                return {name: rows.astype(np.float64) for name, rows in marked.items()}
        return (
            dict(zip(self.boundaries, covered([*self.boundaries.values()], xy, tile_um), strict=True))
            if tile_um
            else {}
        )

    def only(self, classes: Collection[str]) -> Self:
        """Those of some classes, named as in SQL, or of all if none is named."""
        wanted = {name for name in self.classes if not classes or identifier(name) in classes}
        kinds: Any = {
            kind: {n: s for n, s in getattr(self, kind).items() if n in wanted} for kind in ("areas", *_WIDTHS)
        }
        return replace(self, **kinds)

    def holds(self, xy: Floats, tile_um: float) -> NDArray[np.bool_]:
        """Whether each tile lies at least half within all classes together."""
        together = self.renamed(dict.fromkeys(self.classes, ""))
        return together.shares(xy, tile_um).get("", np.zeros(len(xy))) >= ENOUGH

    @property
    def digest(self) -> str:
        """A hash of the classes' areas, whatever they are called."""
        hashes = sorted(xxhash.xxh3_64_hexdigest(edges.round(3).tobytes()) for edges in self.boundaries.values())
        return xxhash.xxh3_64_hexdigest("".join(hashes).encode())

    def fits(self, tile_um: float | None) -> bool:
        """Whether they give values to tiles of this size. Tiles of no known size can only be listed."""
        return bool(tile_um) == bool(self.tile_um) if self.tiles else bool(tile_um)

    def column_names(self, column: str) -> list[str]:
        """The companions of `column` that these outlines call for."""
        shares = [share_column(column, name) for name in self.classes]
        return [*shares, *(f"{share_column(column, name)}_points" for name in self.points)]

    def columns(self, column: str, companions: Iterable[str], xy: Floats, tile_um: float | None) -> pa.Table:
        """`column` and its companions for some tiles. The classes that only other slides have are 0.

        Of classes that cover equally much, the smallest wins: necrosis that is drawn within a tumour.
        """
        shares = self.shares(xy, tile_um)
        order = sorted(shares, key=lambda name: (0 if self.tiles else enclosed(self.boundaries[name]), name))
        best, most = np.zeros(len(xy), np.int32), np.zeros(len(xy))
        for number, name in enumerate(order):
            np.copyto(best, number, where=shares[name] > most)
            most = np.maximum(most, shares[name])
        values: dict[str, Any] = {share_column(column, name): share for name, share in shares.items()}
        for name, points in self.points.items():
            values[f"{share_column(column, name)}_points"] = counted(points, xy, tile_um or 0)
        classes = pa.array(order, pa.string()).take(pa.array(best, mask=most < ENOUGH))
        nothing = np.zeros(len(xy))
        return pa.table({column: classes} | {name: values.get(name, nothing).astype(np.float32) for name in companions})

    def to_bytes(self) -> bytes:
        """An Arrow stream with a row for each class and kind: areas as WKB, and the others as little-endian float64."""
        rows = [(name, "areas", shapely.to_wkb(area)) for name, area in self.areas.items()]
        rows += [(n, kind, a.astype("<f8").tobytes()) for kind in _WIDTHS for n, a in getattr(self, kind).items()]
        table = pa.Table.from_pylist(
            [{"class": name, "kind": kind, "shape": shape, "tile_um": self.tile_um} for name, kind, shape in rows],
            pa.schema({"class": pa.string(), "kind": pa.string(), "shape": pa.large_binary(), "tile_um": pa.float64()}),
        )
        sink = pa.BufferOutputStream()
        packing = pa.ipc.IpcWriteOptions(compression=None if self.areas else "lz4")  # drawn points hardly shrink
        with pa.ipc.new_stream(sink, table.schema, options=packing) as stream:
            stream.write_table(table)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        kinds: dict[str, Any] = {"areas": {}, **{kind: {} for kind in _WIDTHS}}
        for row in pa.ipc.open_stream(content).read_all().to_pylist():
            kind, shape = row["kind"], row["shape"]
            is_array = kind in _WIDTHS
            kinds[kind][row["class"]] = (
                np.frombuffer(shape, "<f8").reshape(-1, _WIDTHS[kind]) if is_array else shapely.from_wkb(shape)
            )
            kinds["tile_um"] = row["tile_um"]
        return cls(**kinds)


def share_column(column: str, name: str) -> str:
    """The column of a class's shares: `region_invasive_cancer`."""
    return f"{column}_{identifier(name)}"


def union(areas: Any) -> Any:
    """Valid areas as one."""
    return areas[0] if len(areas) == 1 else shapely.disjoint_subset_union_all(areas)


def _edges_of(area: Any) -> Edges:
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(area)))
    corners, ring = shapely.get_coordinates(rings, return_index=True)
    return np.hstack([corners[:-1], corners[1:]])[ring[:-1] == ring[1:]]


def _as_numbers(xy: Floats) -> Any:
    return xy[:, 0] + 1j * xy[:, 1]
