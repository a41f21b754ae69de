"""The demo's synthetic cohorts. A high grade shows as one focus of crowded nuclei, and staining varies by slide."""

import csv
from pathlib import Path

import numpy as np

from tilebank.demo.synthetic import GLASS, draw_tissue, write_slide
from tilebank.output.files import replacing

NUCLEI = 1900  # per mm²
CROWDED = 2.4  # times as many in a focus
EDGE_PX = 780
FOCUS_PX = 150
MPP = 1.0


def draw_cohort(folder: Path, patients: range) -> None:
    """Write slides/, slides.csv and clinical.csv. A few patients have two slides. Slides that exist stay."""
    (folder / "slides").mkdir(parents=True, exist_ok=True)
    slides = [("FILENAME", "PATIENT")]
    clinical = [("PATIENT", "grade", "age")]
    for number in patients:
        random = np.random.default_rng(number)
        patient = f"P{number + 1:02}"
        grade = "high" if number % 2 else "low"
        clinical.append((patient, grade, str(random.integers(40, 85))))
        letters = "AB" if number % 15 == 0 else "A"
        for letter in letters:
            path = folder / "slides" / f"synthetic-{patient}-{letter}.tif"
            seed = int(random.integers(1 << 31))
            slides.append((path.name, patient))
            if not path.exists():
                with replacing(path) as part:
                    write_slide(part, _draw(seed, grade == "high"), MPP)
    for name, rows in (("slides.csv", slides), ("clinical.csv", clinical)):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def _draw(seed: int, focus: bool) -> np.ndarray:
    random = np.random.default_rng(seed)
    nuclei = NUCLEI * random.lognormal(0, 0.25)
    image = draw_tissue(EDGE_PX, EDGE_PX, MPP, seed, nuclei=nuclei, margin=0.04)
    if focus:
        size = 2 * FOCUS_PX
        (top, left) = random.integers(EDGE_PX // 7, EDGE_PX * 6 // 7 - 2 * FOCUS_PX, 2)
        inside = np.hypot(*np.mgrid[-FOCUS_PX:FOCUS_PX, -FOCUS_PX:FOCUS_PX]) < FOCUS_PX
        crowded = draw_tissue(size, size, MPP, seed + 1, nuclei=nuclei * CROWDED, margin=0)
        image[top : top + size, left : left + size][inside] = crowded[inside]
    return (GLASS + random.uniform(0.8, 1.1) * (image - np.array(GLASS, np.float32))).clip(0, 255).astype(np.uint8)
