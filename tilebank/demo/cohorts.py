"""The demo's synthetic cohort: two sites that stain differently, and a tumour in every second patient."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

from tilebank.demo.sections import Section, Stain
from tilebank.demo.synthetic import write_slide
from tilebank.output.files import replacing
from tilebank.output.progress import progress

PATIENTS = 24
SIZE_UM = (3840, 2816)
STAINS = {
    "north": Stain(haematoxylin=(0.62, 0.85, 0.32), eosin=(0.06, 0.62, 0.26)),
    "south": Stain(haematoxylin=(0.74, 0.80, 0.32), eosin=(0.13, 0.48, 0.17)),
}


class Patient(NamedTuple):
    name: str
    site: str
    diagnosis: str


def draw_cohort(folder: Path) -> list[Patient]:
    """Write slides/, clinical.csv and the tumours' outlines/. A slide has its patient's name. Those that exist stay."""
    for name in "slides", "outlines":
        (folder / name).mkdir(parents=True, exist_ok=True)
    patients = [_patient(number) for number in range(PATIENTS)]
    for seed, patient in enumerate(progress(patients, unit="slide")):
        path = folder / "slides" / f"{patient.name}.tif"
        if not path.exists():
            section = Section(*SIZE_UM, seed, with_tumour=patient.diagnosis == "tumour")
            if section.tumour is not None:
                outline = json.dumps(_feature(section.tumour.tolist()))
                (folder / "outlines" / f"{patient.name}.geojson").write_text(outline, "utf-8")
            with replacing(path) as part:
                write_slide(part, section.stained(STAINS[patient.site]), mpp=1.0)
    with (folder / "clinical.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("PATIENT", "site", "diagnosis"), *patients])
    return patients


def _patient(number: int) -> Patient:
    """As in real cohorts, the site hints at the label: two thirds of the tumours come from the north."""
    has_tumour, is_typical = number % 2 == 0, number % 3 < 2
    site = "north" if has_tumour == is_typical else "south"
    return Patient(f"P{number + 1:02}", site, "tumour" if has_tumour else "normal")


def _feature(points: list[list[int]]) -> dict[str, object]:
    """An outline as QuPath writes it."""
    geometry = {"type": "Polygon", "coordinates": [[*points, points[0]]]}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "tumour"}}}
