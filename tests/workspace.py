"""What the manual's examples take for granted: synthetic slides, tables, stores and runs under the names they use."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import torch
from PIL import Image
from shapely import box

import tilebank
from tests.ingest.annotations.drawn import write_geojson
from tests.ingest.patches.sets import write_anndata, write_patches
from tests.ingest.slides import save
from tests.ingest.tables.test_reading import write_xlsx
from tilebank.demo.synthetic import draw_tissue
from tilebank.evaluate.presets import DEFAULTS
from tilebank.models import Encoder
from tilebank.models.catalogue import builtin

COHORTS = {"tcga": 75, "cptac": 20, "dachs": 4, "kiel": 4}  # patients, with a slide each
MODELS = ["resnet18", "dino_vits16", "uni", "conch", "virchow2"]
WIDTH = 8


class TinyEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0)))

    def forward(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images, 2).flatten(2).mT @ self.weights


def shrink_networks(patch):
    """Every encoder keeps its name but needs no weights, and every aggregator is narrow and trains for one epoch."""
    for name, record in builtin().items():
        if isinstance(record, Encoder):
            tiny = {"build": TinyEncoder, "dim": WIDTH, "prefix_tokens": 1, "input_px": None, "resize_px": None}
        else:
            tiny = {"loader": "mean", "dim": None}
        patch.setitem(builtin(), name, replace(record, weights="", config="", **tiny))
    for name, preset in DEFAULTS.items():
        narrow = replace(preset.architecture, width=WIDTH)
        patch.setitem(DEFAULTS, name, replace(preset, architecture=narrow, epochs=1, min_batches=1))


def furnish():
    """Fill the working directory."""
    random, tissue = np.random.default_rng(0), draw_tissue(1024, 1024, 2.0, 0, nuclei=2500, margin=0)
    store = tilebank.open("study.bank", create=True)
    for cohort, patients in COHORTS.items():
        _add_cohort(store, cohort, patients, tissue, random)
    _add_patches_and_spots(store, tissue, random)
    with store.batch():
        for number, bag in enumerate(store.cohort("tcga").bags("uni")):
            ids = {"cohort": "tcga", "patient_id": bag.patient_id, "slide_id": bag.slide_ids[0]}
            labels = {"tissue": [("stroma", "tumour")[number % 2]] * len(bag.xy)}
            store.add(**ids, model="mine", vectors=bag.vectors, xy=bag.xy, tile_um=256, tile_labels=labels)
    store.tag("paper")
    store.share("partner.bank", labels="msi")
    for out, model in {"msi": "uni", "msi-uni": "uni", "msi-conch": "conch"}.items():
        store.train(cohort="tcga", label="msi", model=model, aggregator="abmil", folds=2, out=f"runs/{out}")

    # What examples ingest or import is the first ten patients.
    store.export("stamp", model="uni", format="stamp", cohort="tcga", where="age < 50")
    store.export("trident", model="uni", format="trident", cohort="tcga", where="age < 50")
    shutil.copytree("stamp/features", "features/uni-49b04e14")
    shutil.copytree("trident/features_uni", "trident/20x_256px_0px_overlap/features_uni_v1")
    np.savez("slide_vectors.npz", embeddings=np.eye(10, dtype="f4"), ids=[f"S{n + 1}" for n in range(10)])
    Path("slides").mkdir()
    for number in range(1, 11):
        shutil.copy(f"scans/tcga/S{number}.tif", "slides")
    for name in "slides.csv", "slide_table.csv":
        shutil.copy("scans/tcga.csv", name)
    for number in range(1, 13):
        write_geojson(Path(f"outlines/S{number}.geojson"), tumor=box(0, 0, 260, 260))
    save("case.1.svs", tissue[:260, :260], 1.0)
    Path("atlas.toml").write_text('base = "uni"')
    torch.save(torch.nn.Sequential(torch.nn.Conv2d(3, 64, 16)).state_dict(), "mine.pth")


def _add_cohort(store, cohort, patients, tissue, random):
    letter = "S" if cohort == "tcga" else cohort
    slides = [f"{letter}{number + 1}" for number in range(patients)]
    for slide in slides:
        (top, left), (height, width) = random.integers(0, 600, 2), (260, 390) if slide == "S1" else (130, 130)
        fine = tissue[top : top + height, left : left + width].repeat(2, axis=0).repeat(2, axis=1)
        save(f"scans/{cohort}/{slide}.tif", fine, 1.0)
    ids, high = [f"P{number + 1}" for number in range(patients)], np.arange(patients) % 2 == 1
    pl.DataFrame({"FILENAME": slides, "PATIENT": ids}).write_csv(f"scans/{cohort}.csv")
    store.ingest(f"scans/{cohort}", cohort=cohort, models=MODELS, slide_table=f"scans/{cohort}.csv")
    clinical = pl.DataFrame(
        {
            "PATIENT": ids,
            "MSI": np.where(high, "MSI", "MSS"),
            "MSIStatus": np.where(high, "MSI-H", "MSS"),
            "BRAF": np.where(high, "MUT", "WT"),
            "N": np.where(high, "N1", "N0"),
            "TIL": random.random(patients),
            "Age": 40 + np.arange(patients),
            "survival_months": 5 + np.arange(patients) % 30,
            "censorship": np.arange(patients) % 3 // 2,
        }
    )
    store.add_labels(clinical, cohort=cohort)
    if cohort == "tcga":
        clinical.write_csv("clinical.csv")
        visits = {"patient": ["P1", "P1"], "visit": [1, 2], "examined": ["24.03.2020", "15.04.2021"]}
        pl.DataFrame(visits).write_csv("visits.csv")
        gdc = {"cases.submitter_id": ids, "demographic.vital_status": np.where(high, "Dead", "Alive")}
        days = np.arange(100, 100 + patients).astype(str)
        gdc["demographic.days_to_death"] = np.where(high, days, "'--")
        gdc["diagnoses.days_to_last_follow_up"] = np.where(high, "'--", days)
        pl.DataFrame(gdc).write_csv("clinical.tsv", separator="\t")
        for name in "clini_table.xlsx", "TCGA-CRC-DX_CLINI.xlsx":
            write_xlsx(name, Sheet1=[clinical.columns, *clinical.rows()])


def _add_patches_and_spots(store, tissue, random):
    write_patches(Path("idc"), [f"{patient}/{n % 2}/{n}.png" for patient in range(6) for n in range(4)])
    shutil.make_archive("idc", "gztar", "idc")
    store.ingest_patches("idc", cohort="idc", models=["uni", "virchow2"], pattern=r"^(?P<patient>\d+)/")
    spots, genes = [f"{x}x1" for x in range(6)], ["TP53", "ERBB2", "ESR1"]
    for section in "B4", "C1":
        Path(section).mkdir()
        Image.fromarray(np.roll(tissue, random.integers(500), 0)[:200]).save(f"{section}/he.jpg")
        rows = "".join(f"{x}\t1\t{100 + 150 * x}\t100\n" for x in range(6))
        Path(f"{section}/{section}_selection.tsv").write_text(f"x\ty\tpixel_x\tpixel_y\n{rows}")
        counts = pl.DataFrame({"": spots} | {gene: random.integers(1, 50, 6) for gene in genes})
        Path(f"{section}/{section}.tsv.gz").write_bytes(gzip.compress(counts.write_csv(separator="\t").encode()))
        table, slide = f"{section}/{section}_selection.tsv", f"{section}/{section}.jpg"
        store.ingest_spots(shutil.copy(f"{section}/he.jpg", slide), cohort="her2st", models="uni", spots=table, mpp=1.0)
    for folder in "patches", "adata":
        Path("IDC", folder).mkdir(parents=True)
    with h5py.File("IDC/patches/A.h5", "w") as file:
        file["img"] = np.stack([tissue[:224, 100 * x : 100 * x + 224] for x in range(6)])
        file["barcode"] = np.array(spots, "S")[:, None]
    write_anndata("IDC/adata/A.h5ad", spots, genes, random.integers(1, 50, (6, 3)))
    Path("IDC/var_50genes.json").write_text(json.dumps({"genes": genes}))
