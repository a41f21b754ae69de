"""Each layout of the Atlas paper's benchmarks, on a small imitation of its download."""

import io
import json
import zipfile

import h5py
import numpy as np
import polars as pl
import pytest
from PIL import Image

import tilebank
from tests.evaluate.study.stores import table
from tests.ingest.patches.sets import write_anndata
from tests.ingest.slides import make_slide
from tilebank.evaluate.study.spec import example, read_study

RANDOM = np.random.default_rng(0)


def pixels(label):
    return (RANDOM.integers(0, 30, (8, 8, 3)) + 40 + 50 * label).astype(np.uint8)


def images(target, labels):
    """A folder, or a ZIP, of patches whose brightness gives their label away."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target if target.suffix == ".zip" else io.BytesIO(), "w") as archive:
        for name, label in labels.items():
            Image.fromarray(pixels(label)).save(content := io.BytesIO(), "PNG")
            archive.writestr(name, content.getvalue())
        if target.suffix != ".zip":
            archive.extractall(target)


def hest(folder):
    for part in "patches", "adata", "splits":
        (folder / part).mkdir(parents=True)
    for fold, sample in enumerate(["TENX1", "TENX2"]):
        spots, level = [f"AC{n}-1" for n in range(8)], np.arange(8) % 4
        with h5py.File(folder / "patches" / f"{sample}.h5", "w") as file:
            file["img"], file["barcode"] = np.stack(list(map(pixels, level))), np.array(spots, "S")[:, None]
        write_anndata(
            folder / "adata" / f"{sample}.h5ad", spots, ["A", "B", "C"], np.outer(1 + level, [3, 5, 7 + fold])
        )
        for name in f"test_{fold}", f"train_{1 - fold}":
            row = f"{sample},patches/{sample}.h5,adata/{sample}.h5ad"
            (folder / "splits" / f"{name}.csv").write_text(f"sample_id,patches_path,expr_path\n{row}\n")
    (folder / "var_50genes.json").write_text(json.dumps({"genes": ["A", "C"]}))


def patch_sets(root):
    for side, first in ("TRAIN", 0), ("TEST", 2):
        for label, name in enumerate(["MSS", "MSIMUT"]):
            patients = [f"TCGA-A{label}-000{first + n}" for n in range(2)]
            images(root / f"CRC_DX_{side}_{name}.zip", {f"{name}/blk-AC-{p}-01Z-00-DX1.png": label for p in patients})
    rows = [
        (
            side,
            "brca",
            f"TCGA-B{label}-{side[:3].upper()}{n}",
            name,
            f"images-tcga-tils/brca/{side}/{name}/{n}.png",
            "0",
        )
        for side in ("train", "val", "test")
        for label, name in enumerate(["til-negative", "til-positive"])
        for n in range(2)
    ]
    images(root / "TCGA-TILs", {row[4]: row[3] == "til-positive" for row in rows})
    columns = ["partition", "study", "barcode", "label", "path", "md5"]
    pl.DataFrame(rows, columns, orient="row").write_csv(root / "TCGA-TILs" / "images-tcga-tils-metadata.csv")
    for label, cancer in enumerate(["Colon_adenocarcinoma", "Sarcoma"]):
        slides = [f"{cancer}/{level}/TCGA-C{label}-000{n}-01Z-00-DX1" for level in (0, 3, 5) for n in range(5)]
        names = [f"{slide}/0_{n}.jpg" for slide in slides for n in range(102 if slide == slides[-1] and label else 1)]
        images(root / "uniform" / f"{cancer}.zip", dict.fromkeys(names, label))
    kinds = {"Benign": "b", "InSitu": "is", "Invasive": "iv", "Normal": "n"}
    names = {f"Photos/{k}/{kinds[k]}{n:03}.tif": label for label, k in enumerate(kinds) for n in (1, 41, 42, 46, 60)}
    images(root / "ICIAR2018_BACH_Challenge", names | {"WSI/thumbnails/A01.png": 0})
    for name in "NCT-CRC-HE-100K-NONORM", "CRC-VAL-HE-7K":
        images(
            root / "crc" / f"{name}.zip", {f"{name}/{k}/{k}-{n}.tif": k == "TUM" for k in ("ADI", "TUM") for n in "AB"}
        )
    rows = [(f"MHIST_a{n}.png", ("HP", "SSA")[n % 2], 3, ("train", "test")[n > 3]) for n in range(6)]
    images(root / "mhist" / "images.zip", {f"images/{row[0]}": row[1] == "SSA" for row in rows})
    columns = ["Image Name", "Majority Vote Label", "Number of Annotators who Selected SSA (Out of 7)", "Partition"]
    pl.DataFrame(rows, columns, orient="row").write_csv(root / "mhist" / "annotations.csv")
    for side in "train", "valid", "test":
        for name, array in (
            ("x", np.stack([pixels(n % 2) for n in range(4)])),
            ("y", np.uint8([0, 1, 0, 1]).reshape(4, 1, 1, 1)),
        ):
            with h5py.File(root / f"camelyonpatch_level_2_split_{side}_{name}.h5", "w") as file:
                file[name] = array


def slide_sets(root):
    names = ["training/normal/normal_001", "training/normal/normal_010", "training/tumor/tumor_001"]
    names += ["training/tumor/tumor_002", "testing/images/test_001", "testing/images/test_002"]
    for seed, name in enumerate(names):
        make_slide(root / "CAMELYON16" / f"{name}.tif", seed=seed, tiles=(2, 1), stated_mpp=0.25)
    (root / "CAMELYON16" / "testing" / "reference.csv").write_text(
        "test_001,Tumor,IDC,Macro\ntest_002,Normal,DCIS,None\n"
    )
    rows = [(f"{n:02x}e1", n % 2, int(n < 10)) for n in range(12)]
    for seed, (name, *_) in enumerate(rows):
        make_slide(root / "panda" / "train_images" / f"{name}.tiff", seed=100 + seed, tiles=(1, 1), stated_mpp=0.5)
    columns = ["image_id", "isup_grade", "noise_ratio_10"]
    pl.DataFrame(rows, columns, orient="row").write_csv(root / "panda" / "train_with_noisy_labels.csv")


@pytest.fixture(scope="module")
def atlas(tmp_path_factory, cli):
    root = tmp_path_factory.mktemp("atlas")
    hest(root / "downloads" / "hest-bench" / "LUNG")
    patch_sets(root / "downloads")
    slide_sets(root / "downloads")
    text = (
        example("atlas").replace('preset = "eva"', 'preset = "eva", steps = 20').replace("epochs = 100", "epochs = 2")
    )
    (root / "atlas.toml").write_text(
        text.replace("epochs = 49", "epochs = 2")
        .replace("probe = { ", "probe = { seeds = 1, ")
        .replace(", seeds = 1 }", " }")
    )
    options = "--downloads", root / "downloads", "--model", "mean_rgb", "--out", root / "out", "--workers", 1
    return root, cli("benchmark", root / "atlas.bank", root / "atlas.toml", *options)


def test_the_example_has_the_papers_21_benchmarks():
    tasks = read_study("atlas", [])[0].task
    assert [sum(task.kind == kind for task in tasks) for kind in ("molecular", "morphology")] == [12, 9]
    assert len({task.cohort for task in tasks}) == 21 and all(task.download for task in tasks)


def test_what_is_there_is_run_and_the_rest_is_named(atlas):
    root, result = atlas
    scores = pl.read_csv(result.stdout.encode())
    assert len(scores) == 11 and scores["score"].count() == 11 and "Left out MSI STAD (patch)" in result.stderr
    assert scores.filter(pl.col("task").str.contains("HEST|MSI|TIL|20x"))["score"].min() > 0.9
    assert table(root / "out", "scores").equals(scores)


def test_the_splits_are_the_published_ones(atlas):
    store = tilebank.open(atlas[0] / "atlas.bank")

    def tiles(cohort, columns):
        return store.sql(
            f"select {columns}, count(*) from tiles where cohort = '{cohort}' group by {columns} order by {columns}"
        ).rows()

    assert tiles("msi_crc", "split, label") == [
        (side, name, 2) for side in ("TEST", "TRAIN") for name in ("MSIMUT", "MSS")
    ]
    assert tiles("pancancer_til", "split") == [("test", 4), ("train", 4)]
    assert tiles("crc_100k", "split") == [("train", 4), ("val", 4)] and tiles("mhist", "split") == [
        ("test", 2),
        ("train", 4),
    ]
    assert tiles("pcam", "split") == [("test", 4), ("train", 4), ("valid", 4)]
    assert sorted(row[-1] for row in tiles("tcga_uniform_10x", "label, fold")) == [1] * 9 + [100]
    assert all("/0/" in patch for patch, _ in tiles("tcga_uniform_20x", "patch"))
    held = {patch.rpartition("/")[2][:-4] for patch, split, _ in tiles("bach", "patch, split") if split == "val"}
    assert held == {"b042", "b046", "is041", "is042", "is046", "is060", "iv041", "iv042", "iv046", "n046", "n060"}
    assert store.cohort("camelyon16").slides["slide_id", "slide_label", "slide_split"].rows() == [
        *(("normal_001", "normal", "train"), ("normal_010", "normal", "val"), ("test_001", "tumor", "test")),
        *(("test_002", "normal", "test"), ("tumor_001", "tumor", "val"), ("tumor_002", "tumor", "train")),
    ]
    random, drawn = np.random.default_rng(42), {}
    for members in np.arange(0, 10, 2), np.arange(1, 10, 2):
        random.shuffle(members)
        drawn |= {f"{n:02x}e1": part for n, part in zip(members, ("train", "val", "test"), strict=False)}
    assert dict(store.cohort("panda").slides["slide_id", "slide_split"].rows()) == drawn


def test_table_1_has_both_token_rules_and_the_better(store, tmp_path):
    random, grades = np.random.default_rng(0), np.arange(40) % 2
    signal = {"a": (3, 0), "a_mean": (0, 0), "b": (0, 0), "b_mean": (0, 3)}
    for cohort in "x", "y":
        with store.batch():
            for model, strength in signal.items():
                vectors = random.standard_normal((40, 2)) + np.outer(grades, strength)
                for part in range(4):
                    rows, xy = slice(part * 10, part * 10 + 10), [(0, 256 * n) for n in range(10)]
                    names = {"cohort": cohort, "patient_id": f"{part}", "slide_id": f"{part}", "model": model}
                    store.add(**names, vectors=vectors[rows], xy=xy, tile_um=256, tile_labels={"grade": grades[rows]})
    tasks = "".join(f'[[task]]\nname = "{c}"\ncohort = "{c}"\nkind = "kind of {c}"\n' for c in "xy")
    head = 'models = ["a", "b"]\nlabel = "grade"\nprobes = ["logistic"]\n'
    head += "mean_token = true\nfolds = 2\nprobe = { seeds = 1 }\n"
    (tmp_path / "study.toml").write_text(head + tasks)
    store.benchmark(tmp_path / "study.toml", out=tmp_path / "out", workers=1)
    better, alone, joined = (
        table(tmp_path / "out", name)["a", "b"].to_numpy() for name in ("table", "table-cls", "table-cls-mean")
    )
    assert better[:2] == pytest.approx(np.maximum(alone, joined)[:2]) and better[2] == pytest.approx(better[:2].mean(0))
    assert joined[2, 1] > alone[2, 1] + 0.2
    assert not (tmp_path / "out" / "report" / "tables" / "delong.csv").exists()  # a patient's tiles are not independent
