"""Slides with a known size but no file, annotation files for them, and shapely as the oracle."""

import json

import numpy as np
import shapely

from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding, Entry

MPP = 0.5
SIZE_PX = (1200, 800)


def lattice(tile_um=100, stride=None, size_um=(600, 400)):
    xs, ys = (np.arange(0, edge - tile_um + 1, stride or tile_um, dtype=float) for edge in size_um)
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


def add_slides(store, slides, tile_um=100, xy=None, model="m", cohort="c", **facts):
    xy = lattice(tile_um) if xy is None else xy
    facts = {"mpp": MPP, "width": SIZE_PX[0], "height": SIZE_PX[1]} | facts
    tiling = TilingRule(f"{tile_um}um", {"tile_um": tile_um})
    with WriteBatch(store.bank) as batch:
        for name in slides:
            vectors = Embedding(model, np.random.default_rng(len(name)).random((len(xy), 2)))
            batch.add(Entry(Slide(cohort, name, f"p-{name}", **facts), tiling, [vectors], xy, tile_um))
    return store


def feature(shape, name=None, kind="annotation"):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties}


def write_geojson(path, *features, **classes):
    path.parent.mkdir(exist_ok=True)
    features = [*features, *(feature(shape, name) for name, shape in classes.items())]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def shares(shape_px, xy=None, tile_um=100, mpp=MPP):
    xy = lattice(tile_um) if xy is None else xy
    tiles = shapely.box(*(xy / mpp).T, *((xy + tile_um) / mpp).T)
    return shapely.area(shapely.intersection(tiles, shape_px)) / shapely.area(tiles)


def tiles_of(store, slide="a", where="true"):
    return store.sql(f"select * from tiles where slide_id = '{slide}' and {where} order by y, x")
