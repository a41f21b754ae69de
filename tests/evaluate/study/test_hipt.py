"""The example study on HIPT's files: a small imitation of their repository, and the real ones."""

import io
import tarfile
import zipfile
from itertools import zip_longest

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from tilebank.errors import InputError
from tilebank.evaluate.study.spec import example

SUBTYPING, SURVIVAL = "2-Weakly-Supervised-Subtyping", "2-Weakly-Supervised-Survival"
VECTORS = "3-Self-Supervised-Eval/embeddings_slide_lib/embeddings_slide_lib/vit256mean_tcga_slide_embeddings"


def write_lists(path, **lists):
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(list(zip_longest(*lists.values())), list(lists), orient="row").with_row_index("").write_csv(path)


def imitate_kidney(root):
    """36 patients of three classes at four sites. Only one of the two survival tasks has its splits."""
    random, classes = np.random.default_rng(0), np.array([0, 1, 2] * 12)
    patients = [f"TCGA-K{n // 9}-{n:04}" for n in range(36)]
    slides = [f"{patient}-01Z-00-DX1.{n:08}-0000-0000-0000-000000000000" for n, patient in enumerate(patients)]
    (root / VECTORS).mkdir(parents=True)
    for slide, own in zip(slides, classes, strict=True):
        torch.save(torch.tensor(random.normal(3 * np.eye(4)[own], 1, (3, 4))).float(), root / VECTORS / f"{slide}.pt")
    (root / VECTORS / "TCGA-ZZ-0000-01Z-00-DX1.pt").write_text("another cancer's, which is not read")
    table = {"case_id": patients, "slide_id": [f"{slide}.svs" for slide in slides], "age": random.integers(40, 80, 36)}
    table |= {"oncotree_code": np.array(["CCRCC", "PRCC", "CHRCC"])[classes], "is_female": np.arange(36) % 2}
    table |= {"survival_months": random.exponential(30, 36), "censorship": 1.0 * (np.arange(36) % 9 == 0)}
    (root / SUBTYPING / "dataset_csv").mkdir(parents=True)
    with zipfile.ZipFile(root / SUBTYPING / "dataset_csv/tcga_kidney_subset.csv.zip", "w") as archive:
        archive.writestr("../tcga_kidney_subset.csv.zip", pl.DataFrame(table).with_row_index("").write_csv())
    parts = {"train": slides[:22], "val": slides[22:27], "test": slides[27:]}
    write_lists(root / SUBTYPING / "splits/10foldcv_subtype/tcga_kidney/splits_0.csv", **parts)
    clear = [patient for patient, own in zip(patients, classes, strict=True) if own == 0]
    write_lists(root / SURVIVAL / "splits/5foldcv/tcga_kirc/splits_0.csv", train=clear[:9], val=clear[9:])


def test_a_clone_gives_the_tasks_whose_files_it_has(store, tmp_path, caplog):
    imitate_kidney(tmp_path / "downloads" / "HIPT")
    study = {"study": "hipt", "out": tmp_path / "out", "dry_run": True}
    (tmp_path / "first.toml").write_text(example("hipt").split('[[task]]\nbase = "Lung subtype"\nname = "Lung')[0])
    scores = store.benchmark(tmp_path / "first.toml", out=tmp_path / "out", downloads=tmp_path / "downloads", workers=1)
    assert scores["task", "method"].rows() == [
        ("Kidney subtype", "knn probe"),
        ("Kidney subtype", "logistic probe"),
        ("CCRCC survival", "cox probe"),
    ]
    assert scores["score"][0] > 0.9 and caplog.text.count("36 imported") == 1
    assert "auroc" in next(tmp_path.glob("out/runs/kidney_subtype/hipt/knn-*/summary.csv")).read_text()
    assert "Left out PRCC survival: Its published splits were not found" in caplog.text
    assert "Left out Lung subtype: It is not in the store" in caplog.text
    # Without the download, drawn folds must not pass for the published ones.
    assert all(task.endswith("sites held out") for task in store.benchmark(**study)["task"])
    with pytest.raises(InputError):
        store.benchmark(
            tmp_path / "first.toml", out=tmp_path / "two", downloads=tmp_path / "downloads", models=["a", "b"]
        )
    assert "hold one model's vectors" in caplog.text


def test_a_clone_without_its_large_files_says_how_to_get_them(store, tmp_path):
    imitate_kidney(tmp_path / "HIPT")
    for path in (tmp_path / "HIPT" / VECTORS).iterdir():
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        store.benchmark("hipt", out=tmp_path / "out", downloads=tmp_path)


def test_nearest_neighbours_give_the_published_figure_and_scikit_learns(store, data, tmp_path):
    folder = data / "tcga"
    head, lung, *_ = example("hipt").split("[[task]]")
    (tmp_path / "lung.toml").write_text(f"{head}[[task]]{lung}".replace(', "logistic"', ""))
    [score] = store.benchmark(tmp_path / "lung.toml", out=tmp_path / "out", downloads=folder)["score"]

    with tarfile.open(folder / "lung_vectors.tar.gz") as archive:
        tensors = {each.name[5:-3]: archive.extractfile(each).read() for each in archive if each.isfile()}
    means = {name: torch.load(io.BytesIO(content)).mean(0).numpy() for name, content in tensors.items()}
    with zipfile.ZipFile(folder / "tcga_lung_subset.csv.zip") as archive:
        table = pl.read_csv(archive.read(archive.namelist()[0]), infer_schema=False)
    is_lusc = {slide[:-4]: code == "LUSC" for slide, code in table["slide_id", "oncotree_code"].rows()}
    theirs = []
    for path in sorted(folder.glob("subtype_splits/lung/*")):
        train, val, test = ([s for s in part if s in means] for part in pl.read_csv(path)["train", "val", "test"])
        seen = {slide[:12] for slide in (*train, *val)}
        test = [slide for slide in test if slide[:12] not in seen]
        fitted = KNeighborsClassifier().fit([means[s] for s in train], [is_lusc[s] for s in train])
        theirs.append(roc_auc_score([is_lusc[s] for s in test], fitted.predict_proba([means[s] for s in test])[:, 1]))
    assert score == pytest.approx(np.mean(theirs), abs=1e-9) and abs(score - 0.889) < 0.015
