"""Tile supply: speed, fidelity and memory.

Speed is tiles per CPU-second of `tilebank ingest` with `mean_rgb` as the encoder, all processes together, on copies of
one slide. It includes starting the readers, finding tissue, the hand-over between processes, previews and commits, but
not the command's own imports. Beside it are two ceilings: decoding alone, and with resampling. The baseline is a plain
OpenSlide reader in one process, which stores nothing: it reads each tile from the best level, resizes it with Pillow
and applies the Canny rule. It first skips glass on a thumbnail if the slide has a pyramid; without one, that would
only slow it.

Where a goal is missed, entropy decoding sets most of the limit: RGB JPEG has over twice the bytes of YCbCr, and neither
reader can skip them. Without a pyramid, over a third of the blocks are also decoded for the thumbnail. Judging and
handing over cost the same for every tile, and weigh most where OpenSlide has least to do. On a slide of a few tiles,
the preview and the commit weigh too. On the TCGA slide, OpenSlide reads the 10x level, and tilebank level 0 at half
size, which takes 2.6 times as long to decode. The 10x level would about double the rate, but lowers the cosine to
0.976. No other decoder helps: for a block of that level, five builds of OpenJPEG take 2.0 to 2.2 ms, OpenHTJ2K 2.5 ms,
and FFmpeg and Grok 10 both 3.4 ms.

Fidelity is the cosine of `dino_vits16` vectors with those of OpenSlide's level 0 through Pillow's bicubic filter, on a
sample of tiles. The large slides are mosaics of real H&E in Aperio's layout (levels 1, 4 and 16, or only the first),
coded as RGB JPEG of quality 70 or as YCbCr 4:2:0 JPEG of quality 75. A mosaic that claims 40x has far finer detail than
a real 40x scan, so the "true scale" rows show what each coding of a coarse level does to tissue of the right size.
Reading level 0 instead costs what the `stamp` row shows.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import openslide
import timm
import torch
from click.testing import CliRunner
from PIL import Image

import tilebank
from benchmarks.bench_peers import ceilings
from benchmarks.harness import DATA, SCRATCH, Figure, cpu_time, speedup
from benchmarks.mosaics import mosaic, true_scale
from tests.ingest.slides import cut, reference_tile
from tilebank.cli import main
from tilebank.ingest.tiling import Tiling

CMU, TCGA = DATA / "slides/CMU-1-Small-Region.svs", DATA / "slides/tcga-cr-7395-01a-01-ts1.svs"
PEAK_MEMORY = """
import re, sys
from tilebank.ingest.readers import open_slide
from tilebank.ingest.tiles.cutting import Tiling, cut_tiles
print(sum(len(batch.xy) for batch in cut_tiles(open_slide(sys.argv[1]), Tiling())))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def ours(folder, mpp, tile_um, background):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as store:
        options = ["--mpp", str(mpp), "--tile-um", str(tile_um), "--background", background]
        start = cpu_time()
        result = CliRunner().invoke(main, ["ingest", store, folder, "--cohort", "c", "--model", "mean_rgb", *options])
        seconds = cpu_time() - start
        assert result.exit_code == 0, result.output
        return tilebank.open(store).sql("SELECT count(*) FROM tiles").item(), seconds


def plain_tile(slide, x, y, span):
    level = slide.get_best_level_for_downsample(span / 224 * 1.02)
    edge = round(span / slide.level_downsamples[level])
    return slide.read_region((round(x), round(y)), level, (edge, edge)).convert("RGB").resize((224, 224), Image.BICUBIC)


def plain(path, mpp, tile_um):
    span, kept, start = tile_um / mpp, 0, cpu_time()
    with openslide.OpenSlide(path) as slide:
        grid = [int(edge // span) for edge in slide.dimensions]
        wanted = np.ones(grid[::-1], bool)
        if top := slide.level_count - 1:
            overview = slide.read_region((0, 0), top, slide.level_dimensions[top]).convert("L").resize(grid, Image.BOX)
            wanted = np.asarray(overview) < 238
        for row, column in np.argwhere(wanted):
            grey = np.asarray(plain_tile(slide, column * span, row * span, span).convert("L"))
            kept += cv2.countNonZero(cv2.Canny(grey, 40, 100)) >= 1004
    return kept, cpu_time() - start


def speed(work, path, copies, mpp, tile_um, goal, background="tissue", rounds=2):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        for number in range(copies):  # of different lengths, or they would count as one slide
            Path(folder, f"{number}.svs").write_bytes(path.read_bytes() + bytes(number))
        runs = np.array([(ours(folder, mpp, tile_um, background), plain(path, mpp, tile_um)) for _ in range(rounds)])
    tiles, seconds = runs.sum(axis=0).T
    own, theirs = (seconds / tiles).tolist()
    each = tiles[0] / rounds / copies
    figure = speedup(
        f"{work}, {copies} slides of {each:,.0f} tiles", own, "OpenSlide", theirs, goal, amount=1, unit="tiles/s"
    )
    if goal is None:
        return figure
    return replace(figure, tilebank=f"{figure.tilebank} ({ceilings(path, Tiling(tile_um), each, mpp)})")


def speeds():
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:  # the command's imports
        shutil.copy(CMU, folder)
        ours(folder, 0.499, 256, "tissue")
    flat = partial(mosaic, edge=15_360, pyramid=False)
    yield speed("256 µm, 20x, YCbCr, no pyramid", flat(0.499), 12, 0.499, 256, 5)
    yield speed("256 µm, 20x, RGB, no pyramid", flat(0.499, codec="rgb"), 8, 0.499, 256, 5)
    yield speed("256 µm, 40x, YCbCr, no pyramid", flat(0.2527), 8, 0.2527, 256, 5)
    yield speed("256 µm, CMU-1-Small-Region.svs, no pyramid", CMU, 64, 0.499, 256, 5)
    yield speed("256 µm, a TCGA slide in JPEG 2000", TCGA, 16, 0.499, 256, 2)
    yield speed("256 µm, 40x, RGB", mosaic(0.2527, 15_360, codec="rgb"), 16, 0.2527, 256, 3)
    yield speed("256 µm, 40x, YCbCr", mosaic(0.25), 12, 0.25, 256, 3)
    yield speed("256 µm, 40x, YCbCr, `stamp` tiling", mosaic(0.25), 4, 0.25, 256, None, "stamp")
    yield speed("256 µm, 20x, YCbCr", mosaic(0.499, 11_520), 10, 0.499, 256, 3)
    yield speed("0.5 mpp, 20x, YCbCr", mosaic(0.499, 7680), 6, 0.499, 112, 3)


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
    yield from speeds()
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
