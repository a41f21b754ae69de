"""A synthetic store in the shape of the benchmark paper's, with a signal of known strength planted in each model."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

import tilebank
from benchmarks.harness import SCRATCH
from tilebank.store.io.files import new_name, write_grid
from tilebank.store.records import Grid, Slide, TilingRule, Vectors
from tilebank.store.write.batch import write
from tilebank.store.write.entries import Embedding, Entry

# cancer: {cohort: (patients, slides)}
COHORTS = {
    "crc": {"tcga_crc": (558, 566), "cptac_crc": (110, 233), "dachs": (2448, 3604)},
    "stad": {"tcga_stad": (326, 350), "bern": (307, 501), "kiel": (320, 320)},
    "luad": {"tcga_luad": (461, 524), "cptac_luad": (106, 498)},
    "lusc": {"tcga_lusc": (462, 496), "cptac_lusc": (108, 478)},
    "brca": {"tcga_brca": (1041, 1112), "cptac_brca": (120, 395), "ieo": (451, 451)},
}
# From the strongest signal to the weakest.
WIDTHS = {"conch": 512, "virchow2": 1280, "gigapath": 1536, "dinosslpath": 384, "h_optimus_0": 1536, "uni": 1024}
WIDTHS |= {"panakeia": 384, "virchow": 1280, "hibou_l": 1024, "ctranspath": 768, "madeleine_tiles": 512}
WIDTHS |= {"biomedclip": 512, "kaiko_vitl14": 1024, "hibou_b": 768, "chief_tiles": 768, "phikon": 768}
WIDTHS |= {"gigapath_slide_tiles": 768, "prism_tiles": 1280, "plip": 512}
STRENGTHS = dict(zip(WIDTHS, np.linspace(0.5, 0.1, len(WIDTHS)), strict=True))
GENE, STAGES = ("WT", "MUT"), {"n_stage": ("N0", "N1"), "m_stage": ("M0", "M1")}
MSI = {"msistatus": ("MSS", "MSI-H")}
# cancer: {column: its values, from a low cause to a high one, or None for the cause itself}
LABELS = {
    "crc": {"tumour_site": ("sigmoid", "caecum"), "hypermethylationcategory": ("Non-CIMP", "CIMP-H")}
    | {"braf": GENE, "kras": GENE, "pik3ca": GENE, **MSI, **STAGES},
    "stad": {"lauren": ("intestinal", "mixed", "diffuse"), "ebv": ("negative", "positive"), **MSI, **STAGES},
    "luad": dict.fromkeys(["egfr", "stk11", "kras", "tp53"], GENE),
    "lusc": {},
    "brca": {"erbb2_z": None, "esr1_z": None, "pgr_z": None, "pik3ca": GENE, **STAGES},
}
CAUSES = sorted({*LABELS, *(column for columns in LABELS.values() for column in columns)})
TILES = 6
XY = 256.0 * np.array([(x, y) for y in range(2) for x in range(3)])
TILING = TilingRule("256um", {"tile_um": 256})


def stored_as(model, cancer):
    return f"panakeia_{'crc' if cancer in ('crc', 'stad') else 'brca'}" if model == "panakeia" else model


def clinical_table(patients, causes, columns, random):
    """A label is its cause plus noise, cut so that 30% are positive. One in 25 is missing."""
    table = {"patient_id": patients, "age": random.integers(30, 90, len(patients))}
    for column, values in columns.items():
        cause = causes[:, CAUSES.index(column)] + random.uniform(0.5, 1.5) * random.standard_normal(len(patients))
        if values:
            cuts = np.quantile(cause, [0.7] if len(values) == 2 else [0.4, 0.7])
            cause = np.array(values)[np.digitize(cause, cuts)]
        table[column] = pl.Series(cause).scatter(random.choice(len(patients), len(patients) // 25), None)
    return pl.DataFrame(table)


def add_cohort(store, cancer, cohort, patients, slides):
    """The first slide is stored as any is. The others' files are its files with other vectors, which is far quicker."""
    random, folder = np.random.default_rng(list(cohort.encode())), store.bank.folder
    ids = [f"{n:05}" for n in range(patients)]
    if cohort.startswith("tcga"):
        ids = [f"TCGA-{cancer[-1].upper()}{n % 9}-{n:04}" for n in range(patients)]
    causes, owners = random.standard_normal((patients, len(CAUSES))), np.arange(slides) % patients
    causes[:, CAUSES.index(cancer)] += 3
    names = [f"{cohort}-{ids[owner]}-DX{number // patients + 1}" for number, owner in enumerate(owners)]
    each = [Slide(cohort, name, ids[owner], mpp=0.25) for name, owner in zip(names, owners, strict=True)]
    vectors = {}
    for model, width in WIDTHS.items():
        directions = np.random.default_rng(list(model.encode())).standard_normal((len(CAUSES), width))
        signal = causes[owners] @ directions * STRENGTHS[model] * 8 / np.sqrt(width)
        noise = random.standard_normal((slides, TILES, width), np.float32)
        vectors[stored_as(model, cancer)] = (noise + signal.astype("f4")[:, None]).astype("f2")

    def entry(number, models):
        embeddings = [Embedding(model, vectors[model][number], {"weights": "synthetic"}) for model in models]
        return Entry(each[number], TILING, embeddings, XY, 256)

    first = write(store.bank, entry(0, vectors))
    grid = next(event for event in first if isinstance(event, Grid))
    files = [(event, Path(folder.file(event.file)).read_bytes()) for event in first if isinstance(event, Vectors)]

    def records(number):
        slide = each[number]
        written = write_grid(folder, XY, (cohort, slide.patient_id, slide.slide_id, TILING.tiling))
        yield from (slide, replace(grid, slide_id=slide.slide_id, patient_id=slide.patient_id, **written))
        for record, model_file in files:
            page = vectors[record.model][number].tobytes()
            Path(folder.file(name := new_name("lance"))).write_bytes(content := page + model_file[len(page) :])
            hashes = {"checksum": xxhash.xxh3_128_hexdigest(content), "content": xxhash.xxh3_128_hexdigest(page)}
            yield replace(record, slide_id=slide.slide_id, file=name, **hashes)

    for start in range(1, slides, 500):
        events = [record for number in range(start, min(start + 500, slides)) for record in records(number)]
        store.bank.commit(lambda _, events=events: events, "add")
    store.add_labels(clinical_table(ids, causes, LABELS[cancer], random), cohort=cohort)


def paper_store(divisor=1):
    """The folder of a store with this fraction of each cohort, tagged `built`. It is made once."""
    path = SCRATCH / f"paper-{divisor}.bank"
    if not path.exists():
        shutil.rmtree(partial := path.with_suffix(".partial"), ignore_errors=True)
        store = tilebank.open(partial, create=True)
        for cancer, cohorts in COHORTS.items():
            for cohort, sizes in cohorts.items():
                add_cohort(store, cancer, cohort, *(round(size / divisor) for size in sizes))
        store.tag("built")
        os.sync()
        partial.rename(path)
    return path
