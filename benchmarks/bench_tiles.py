"""Tile supply: speed, fidelity and memory.

Speed is uint8 tiles per CPU-second from the file, tissue detection and quality columns included. The baseline is a
plain OpenSlide reader: it skips glass on a thumbnail, reads each tile from the best level, resizes it with Pillow and
applies the Canny rule. Fidelity is the cosine of `dino_vits16` vectors with those of OpenSlide's level 0 through
Pillow's bicubic filter, on a sample of tiles. The large slides are mosaics of real H&E in Aperio's layout (levels 1,
4 and 16), coded as RGB JPEG of quality 70, as YCbCr 4:2:0 JPEG of quality 75, or as JPEG 2000. A mosaic that
claims 40x has far finer detail than a real 40x scan, so the "true scale" rows show what each coding of a coarse level
does to tissue of the right size. Reading level 0 instead costs what the `stamp` row shows.
"""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import openslide
import timm
import torch
from PIL import Image

from benchmarks.bench_peers import ceilings
from benchmarks.harness import DATA, Figure, speedup
from benchmarks.mosaics import mosaic, true_scale
from tests.ingest.slides import cut, reference_tile
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import cut_tiles
from tilebank.ingest.tiling import Tiling

CMU, TCGA = DATA / "slides/CMU-1-Small-Region.svs", DATA / "slides/tcga-cr-7395-01a-01-ts1.svs"
PEAK_MEMORY = """
import re, sys
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import Tiling, cut_tiles
print(sum(len(batch.xy) for batch in cut_tiles(open_slide(sys.argv[1]), Tiling())))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def ours(path, mpp, tile_um, background):
    with open_slide(path, mpp) as slide:
        return sum(len(batch.xy) for batch in cut_tiles(slide, Tiling(tile_um, background=background)))


def plain_tile(slide, x, y, span):
    level = slide.get_best_level_for_downsample(span / 224 * 1.02)
    edge = round(span / slide.level_downsamples[level])
    return slide.read_region((round(x), round(y)), level, (edge, edge)).convert("RGB").resize((224, 224), Image.BICUBIC)


def plain(path, mpp, tile_um):
    span, kept = tile_um / mpp, 0
    with openslide.OpenSlide(path) as slide:
        top = slide.level_count - 1
        grid = [int(edge // span) for edge in slide.dimensions]
        overview = slide.read_region((0, 0), top, slide.level_dimensions[top]).convert("L").resize(grid, Image.BOX)
        for row, column in np.argwhere(np.asarray(overview) < 238):
            grey = np.asarray(plain_tile(slide, column * span, row * span, span).convert("L"))
            kept += cv2.countNonZero(cv2.Canny(grey, 40, 100)) >= 1004
    return kept


def speed(work, path, mpp, tile_um, background="tissue"):
    seconds, tiles = {"ours": [], "plain": []}, {}
    for name, reader in (("ours", partial(ours, background=background)), ("plain", plain)) * 3:
        start = time.process_time()
        tiles[name] = reader(path, mpp, tile_um)
        seconds[name].append((time.process_time() - start) / tiles[name])
    goal = 3 if background == "tissue" else None
    own, theirs = (np.median(values) for values in seconds.values())
    figure = speedup(work, own, "OpenSlide", theirs, goal, amount=1, unit="tiles/s")
    if goal is None:
        return figure
    return replace(figure, tilebank=f"{figure.tilebank} ({ceilings(path, Tiling(tile_um), tiles['ours'], mpp)})")


def fidelity(network, work, path, mpp, tile_um, mean_goal, worst_goal=0, background="tissue"):
    def encode(tiles):
        images = (np.array(tiles) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        with torch.no_grad():
            return network(torch.tensor(images).float().permute(0, 3, 1, 2))

    batch = cut(path, Tiling(tile_um, background=background, max_tiles=16), mpp)
    truth = encode([reference_tile(path, x, y, mpp, tile_um) for x, y in batch.xy])
    cosine = torch.cosine_similarity(encode(batch.tiles), truth)
    with openslide.OpenSlide(path) as slide:
        theirs = torch.cosine_similarity(
            encode([plain_tile(slide, *xy, tile_um / mpp) for xy in batch.xy / mpp]), truth
        )
    goal = f"{mean_goal} mean" + (f", {worst_goal} worst" if worst_goal else "")
    met = bool(cosine.mean() >= mean_goal and cosine.min() >= worst_goal)
    show = "{:.4f} mean, {:.4f} worst".format
    return Figure(
        f"cosine, {work}",
        show(cosine.mean(), cosine.min()),
        f"OpenSlide: {show(theirs.mean(), theirs.min())}",
        "",
        goal,
        met,
    )


def run():
    yield speed("256 µm, 40x, RGB", mosaic(0.2527, 15_360, codec="rgb"), 0.2527, 256)
    yield speed("256 µm, 40x, YCbCr", mosaic(0.25), 0.25, 256)
    yield speed("256 µm, 40x, YCbCr, `stamp` tiling", mosaic(0.25), 0.25, 256, "stamp")
    yield speed("256 µm, 20x, YCbCr", mosaic(0.499, 7680), 0.499, 256)
    yield speed("0.5 mpp, 20x, YCbCr", mosaic(0.499, 3840), 0.499, 112)
    yield speed("256 µm, CMU-1-Small-Region.svs", CMU, 0.499, 256)
    yield speed("256 µm, a TCGA slide in JPEG 2000", TCGA, 0.499, 256)
    measure = partial(fidelity, timm.create_model("vit_small_patch16_224.dino", pretrained=True, num_classes=0).eval())
    yield measure("128 µm, CMU-1-Small-Region.svs", CMU, 0.499, 128, 0.995, 0.98)
    yield measure("256 µm, CMU-1-Small-Region.svs", CMU, 0.499, 256, 0.995, 0.98)
    yield measure("256 µm, a TCGA slide in JPEG 2000", TCGA, 0.499, 256, 0.995, 0.98)
    yield measure("256 µm, 40x, RGB", mosaic(0.2527, 15_360, codec="rgb"), 0.2527, 256, 0.99)
    yield measure("256 µm, 40x, YCbCr", mosaic(0.25), 0.25, 256, 0.99)
    yield measure("256 µm, 40x, YCbCr, `stamp` tiling", mosaic(0.25), 0.25, 256, 0.995, 0.98, "stamp")
    for quality, colour in ((85, "RGB"), (80, "4:4:4"), (91, "4:2:0"), (75, "4:2:0")):
        work = f"256 µm, 40x at true scale, {colour} JPEG of quality {quality}"
        yield measure(work, true_scale(quality, colour), 0.25, 256, 0.99)
    huge = mosaic(0.5, 100_000, tissue=0.1)
    tiles, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, huge]).split())
    work = f"peak memory, 100,000 x 100,000 px, {tiles:,} tiles in a band of full width"
    yield Figure(work, f"{kilobytes / 1024:.0f} MB", goal="under 1 GB", met=kilobytes < 1e6)
