"""From a tool's own units to µm. A scale that nothing states is never guessed: the rows stay unplaced."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from tilebank.errors import InputError
from tilebank.ingest.importers.formats.features import Features
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.entries import Embedding, Entry

UNPLACED = "unplaced"
POOLED = "pooled"
SURE_STEPS = 10  # equal steps between tiles that settle a tile size


@dataclass(frozen=True, slots=True)
class Scale:
    """How a file's coordinates become µm, and how large its tiles are."""

    tiling: str  # the tool's settings; `Tilings` adds the tiles' size where these do not state it
    um_per_unit: float | None = None
    tile_um: float | None = None
    lacks: str = ""  # what would place the rows
    size_um: float | None = None  # the tiles' size as well as it is known, also of rows without positions
    round_um: float = 0  # that size on a scanner of a round resolution
    names_its_size: bool = True


def half_octaves(ratio: float) -> int:
    """A ratio in steps of √2. Scanners of one magnification lie within a step, around 0.25 or 0.5 µm/px."""
    return round(2 * math.log2(ratio))


def with_common_edge(
    found: list[Features], mpps: Mapping[str, float | None], stored_edge: Callable[[str], float | None]
) -> list[Features]:
    """Give a slide with too few tiles to show their size that of the others, first of those scanned like it."""

    def scanner(features: Features) -> int | None:
        mpp = mpps[features.name]
        return half_octaves(mpp) if mpp else None

    def commonest(group: list[Features]) -> float | None:
        edges = Counter(f.edge_px for f in group if f.edge_px)
        return max(edges, key=lambda edge: (edges[edge], -edge), default=None)

    measured = [f for f in found if f.edge_steps is not None]
    sure = [f for f in measured if f.edge_steps not in range(SURE_STEPS)]
    alike = {step: commonest([f for f in sure if scanner(f) == step]) for step in set(map(scanner, measured))}
    common = commonest(measured)
    return [
        replace(f, edge_px=stored_edge(f.name) or alike[scanner(f)] or common)
        if f.edge_steps in range(SURE_STEPS)
        else f
        for f in found
    ]


def check_mpp(features: Features, mpp: float) -> None:
    """Refuse an --mpp that the file contradicts, as happens where a folder mixes scanners."""
    advice = "Give each slide's own with --slides, or in an mpp column of --slide-table."
    if features.mpp and not math.isclose(features.mpp, mpp, rel_tol=0.02):
        raise InputError(f"It states {features.mpp:g} µm/px, not the {mpp:g} of --mpp. {advice}")
    if features.magnification and not 5.9 < features.magnification * mpp < 12.1:  # the ends of TRIDENT's buckets
        raise InputError(f"It was scanned at {features.magnification:g}x, which --mpp {mpp:g} does not fit. {advice}")


def scale_of(features: Features, mpp: float | None, tile_um: float | None) -> Scale:
    """A file's scale, from what it states and from the user's `mpp` and `tile_um`."""
    edge = features.edge_px
    for size in (edge, features.tile_um, features.nominal_um):
        if size is not None and not 1e-3 < size < 1e9:
            raise InputError(f"It states a tile size of {size:g}. Extract it again.")
    stated = features.tile_um or (edge * mpp if edge and mpp and features.edge_steps is None else None)
    if features.kind != "tiles":
        return _without_places(POOLED, stated or features.nominal_um or tile_um)
    if features.corners is None:
        return _without_places(UNPLACED, stated or features.nominal_um or tile_um, "they hold no coordinates")
    if stated and tile_um and not math.isclose(stated, tile_um, rel_tol=0.05):
        raise InputError(f"Its tiles are {stated:g} µm wide, not the {tile_um:g} of --tile-um. Leave that option out.")
    tile_um = stated or tile_um
    if features.unit == "um":
        return Scale(features.tiling, 1, tile_um, size_um=tile_um, round_um=tile_um or 0)
    if features.unit == "tile":
        if tile_um is None:
            return Scale(UNPLACED, lacks="import again with --tile-um, the `microns` of the STAMP run, to place them")
        return Scale(f"stamp1-{tile_um:g}um-224px", tile_um, tile_um, size_um=tile_um, round_um=tile_um)
    mpp = mpp or (tile_um / edge if tile_um and edge else None)
    if mpp is None:
        advice = "import again with --slides DIR, or --mpp, to place them"
        return _without_places(UNPLACED, features.nominal_um or tile_um, advice)
    tiling = features.tiling or (f"{features.tool}-{edge:g}px" if edge else features.tool)
    round_mpp = 2 ** (half_octaves(mpp) / 2)
    tile_um = tile_um or (edge * mpp if edge else None)
    if not tile_um:
        return Scale(f"{tiling}-{round_mpp:.3g}mpp", mpp)
    if nominal := features.nominal_um:
        steps = half_octaves(tile_um / nominal)
        round_um, is_named = nominal * 2 ** (steps / 2), steps == 0
    else:
        round_um, is_named = tile_um / mpp * round_mpp, False
    return Scale(tiling, mpp, tile_um, "", tile_um, round_um, is_named or features.rule is not None)


def _without_places(tiling: str, size_um: float | None, lacks: str = "") -> Scale:
    return Scale(tiling, lacks=lacks, size_um=size_um, round_um=size_um or 0)


def entry_of(features: Features, scale: Scale, slide: Slide, embedding: Embedding, tiling: TilingRule) -> Entry:
    """A file's vectors as an entry for the store, with positions in µm where the scale is known."""
    vectors = embedding.vectors
    if features.kind != "tiles":
        if vectors.size != vectors.shape[-1]:
            raise InputError(f"It should hold one vector for the {features.kind}, but is shaped {vectors.shape}.")
        return Entry(slide, tiling, [replace(embedding, vectors=vectors.reshape(1, -1))], layout=features.kind)
    if features.corners is None:
        return Entry(slide, tiling, [replace(embedding, vectors=np.atleast_2d(vectors))])
    corners = features.corners().astype(np.float64)
    if len(corners) != len(vectors):
        raise InputError(f"It has {len(vectors):,} vectors, but {len(corners):,} coordinates. Extract it again.")
    if features.unit == "tile" and (features.axes or _axes(corners, placed=bool(scale.um_per_unit))) == "yx":
        corners = np.ascontiguousarray(corners[:, ::-1])
    if scale.um_per_unit:
        return Entry(slide, tiling, [embedding], corners * scale.um_per_unit, scale.tile_um)
    # Even without a scale, the same tiles of two models pair up: sort them, and identify the grid by them.
    order = np.lexsort(corners.T)
    grid = xxhash.xxh3_128_hexdigest(corners[order].tobytes())
    return Entry(slide, tiling, [replace(embedding, vectors=vectors[order])], grid=grid)


def _axes(corners: np.ndarray, placed: bool) -> str:
    """The order of STAMP 1's axes, `xy` or `yx`.

    STAMP 1 writes (x, y) from a slide and (y, x) from its cached JPEG, but row by row, so y never decreases.
    """
    first, second = ((np.diff(column) >= 0).all() for column in corners.T)
    if placed and first == second and (corners[:, 0] != corners[:, 1]).any():
        raise InputError("Its rows do not show which axis STAMP wrote first. Give --axes xy or --axes yx.")
    return "yx" if first and not second else "xy"
