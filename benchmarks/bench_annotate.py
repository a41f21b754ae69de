"""Annotations

`tilebank annotate` as a whole command, against a script that goes through the same tiles one by one with shapely and
writes a Parquet file a slide. The plain script intersects every tile; it is timed on one slide, and that is multiplied.
The tuned one prepares each outline and intersects only the tiles that its edge crosses.
Each synthetic slide has 50,000 tiles, and a QuPath file with 10,000 points in two classes, one of them with a hole.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import shapely

import tilebank
from benchmarks.harness import SCRATCH, Figure, race, speedup
from tilebank.store.records import Slide, TilingRule
from tilebank.store.write.batch import WriteBatch
from tilebank.store.write.entries import Embedding, Entry

COLUMNS, ROWS, TILE_UM, MPP = 250, 200, 112, 0.5
XY = np.indices((ROWS, COLUMNS), float)[::-1].reshape(2, -1).T * TILE_UM
SIZE_PX = (int(COLUMNS * TILE_UM / MPP), int(ROWS * TILE_UM / MPP))
CLASSES = ("stroma", "tumor")


def blob(random, centre, radius, points):
    """A closed, lobed ring. Its centre and radius are shares of the slide."""
    turn = np.linspace(0, 2 * np.pi, points, endpoint=False)
    reach = 1 + sum(0.3 / n * np.sin(n * turn + random.uniform(0, 7)) for n in (3, 5, 11, 29, 97))
    ring = ((centre + radius * reach[:, None] * np.column_stack([np.cos(turn), np.sin(turn)])) * SIZE_PX).round(2)
    return [*ring.tolist(), ring[0].tolist()]


def build(folder, slides):
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "outlines").mkdir(parents=True)
    store = tilebank.open(folder / "bare.bank", create=True)
    with WriteBatch(store.bank) as batch:
        for number in range(slides):
            slide = Slide("c", f"s{number}", f"p{number}", mpp=MPP, width=SIZE_PX[0], height=SIZE_PX[1])
            batch.add(Entry(slide, TilingRule("t"), [Embedding("m", np.ones((len(XY), 2), "f2"))], XY, TILE_UM))
            random = np.random.default_rng(number)
            tumor = [blob(random, (0.35, 0.4), 0.25, 5000), blob(random, (0.35, 0.4), 0.05, 1000)]
            features = [
                {
                    "type": "Feature",
                    "geometry": {"type": "Polygon", "coordinates": rings},
                    "properties": {"objectType": "annotation", "classification": {"name": name}},
                }
                for name, rings in zip(CLASSES, ([blob(random, (0.7, 0.65), 0.2, 4000)], tumor), strict=True)
            ]
            text = json.dumps({"type": "FeatureCollection", "features": features})
            (folder / "outlines" / f"s{number}.geojson").write_text(text)


def tile_by_tile(folder, tuned=True, slides=None):
    edge = TILE_UM / MPP
    for path in sorted((folder / "outlines").iterdir())[:slides]:
        features = json.loads(path.read_text())["features"]
        shapes = {
            each["properties"]["classification"]["name"]: shapely.geometry.shape(each["geometry"]) for each in features
        }
        shapely.prepare(list(shapes.values()))
        shares = {name: [] for name in shapes}
        for x, y in (XY / MPP).tolist():
            tile = shapely.box(x, y, x + edge, y + edge)
            for name, shape in shapes.items():
                if not tuned:
                    shares[name].append(shape.intersection(tile).area / edge**2)
                elif not shape.intersects(tile):
                    shares[name].append(0.0)
                else:
                    shares[name].append(1.0 if shape.contains(tile) else shape.intersection(tile).area / edge**2)
        pl.DataFrame(shares).write_parquet(folder / f"{path.stem}.parquet")


def run(slides=100):
    folder = SCRATCH / "annotate"
    build(folder, slides)
    store = folder / "annotated.bank"
    command = [sys.executable, "-m", "tilebank", "annotate", store, folder / "outlines", "--cohort", "c"]

    def fresh():
        shutil.rmtree(store, ignore_errors=True)
        shutil.copytree(folder / "bare.bank", store)

    theirs = race({"plain": lambda: tile_by_tile(folder, False, 1), "tuned": lambda: tile_by_tile(folder)}, repeats=1)
    ours = race({"ours": lambda: subprocess.run(command, check=True, capture_output=True)}, before=fresh)["ours"]
    work = f"annotate {slides} slides of {len(XY):,} tiles"
    yield speedup(work, ours, "shapely, tile by tile", theirs["plain"] * slides, 20)
    yield speedup(work, ours, "the same, tuned", theirs["tuned"], 20)

    query = "select region_stroma, region_tumor from tiles where slide_id = $1 order by y, x"
    opened = tilebank.open(store)
    gap = max(
        np.abs(opened.sql(query, [path.stem]).to_numpy() - pl.read_parquet(path)[CLASSES].to_numpy()).max()
        for path in folder.glob("*.parquet")
    )
    yield Figure("largest difference of a share", f"{gap:.1e}", goal="under 1e-6", met=bool(gap < 1e-6))
    shutil.rmtree(folder)
