"""Import

`tilebank import` of a folder into a new store, as a whole command, against `cp -r` and `sync` of the same folder.
The files are synthetic, in each tool's own HDF5 layout, with 3,000 to 12,000 tiles x 1,024 a slide, and warm in the
page cache. STAMP's rows are unsorted float16; TRIDENT's are float32, stored one row a chunk.
"""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np

from benchmarks.harness import SCRATCH, Figure, race

DIM = 1024


def folder_of(tool, slides):
    folder = SCRATCH / "import" / tool
    folder.mkdir(parents=True, exist_ok=True)
    pool = np.random.default_rng(0).standard_normal((12_000 + slides, DIM), "f4")
    pool = pool.astype("f2") if tool == "stamp" else pool
    for number in range(slides):
        if (path := folder / f"{number:03}.h5").exists():
            continue
        random = np.random.default_rng(number)
        tiles = int(random.integers(3000, 12_000))
        places = np.stack(np.divmod(np.arange(tiles), 100)[::-1], axis=1) * 256
        with h5py.File(path, "w") as file:
            if tool == "stamp":
                file["feats"], file["coords"] = pool[number:][:tiles], random.permutation(places).astype("f4")
                file.attrs["tile_size_um"] = 256.0
            else:
                file.create_dataset("features", data=pool[number:][:tiles], chunks=(1, DIM), maxshape=(None, DIM))
                file.create_dataset("coords", data=places, chunks=(1, 2), maxshape=(None, 2))
                file["coords"].attrs["patch_size_level0"] = 256
    return folder


def import_command(paths, target):
    """Returns the peak memory in MB."""
    options = ["--cohort", "c", "--model", "m", "--mpp", "0.5"]
    command = [sys.executable, "-m", "tilebank", "import", target, *paths, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def compare(tool, slides):
    folder, target, peaks = folder_of(tool, slides), SCRATCH / "import" / "target", []

    def clear():
        shutil.rmtree(target, ignore_errors=True)
        os.sync()

    def copy():
        subprocess.run(["cp", "-r", folder, target], check=True)
        os.sync()

    runners = {"import": lambda: peaks.append(import_command([folder], target)), "copy": copy}
    seconds = race(runners, repeats=2, before=clear)
    clear()
    quarter = import_command(sorted(folder.iterdir())[: slides // 4], target)
    clear()
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
    ratio = seconds["import"] / seconds["copy"]
    work, copied = f"{tool}, {slides} slides, {size:.1f} GB", f"cp and sync: {seconds['copy']:.1f} s"
    yield Figure(work, f"{seconds['import']:.1f} s", copied, f"{ratio:.2f}x the time", "at most 3x", ratio <= 3)
    yield Figure(f"{tool}, peak memory", f"{max(peaks):.0f} MB", f"a quarter of the slides: {quarter:.0f} MB")


def run():
    yield from compare("stamp", 200)
    yield from compare("trident", 100)
