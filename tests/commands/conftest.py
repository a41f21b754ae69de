import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import tilebank
from tests.evaluate.stores import QUICK, add_cohort
from tests.ingest.slides import make_slide


@pytest.fixture(scope="session")
def furnished(tmp_path_factory):
    """A folder with something for every command to read, and things that are in the way."""
    folder = tmp_path_factory.mktemp("furnished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        store = tilebank.open("study.bank", create=True)
        add_cohort(store, "c", [0, 3] * 4, msi=["MSS", "MSI"] * 4, age=range(50, 58))
        store.tag("paper")
        store.train(cohort="c", label="msi", model="m", folds=2, out="run", **QUICK)
        store.export("exported", model="m", format="stamp")
        make_slide("slides/a.tif", tiles=(1, 1))
        Path("patches/tumour").mkdir(parents=True)
        Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save("patches/tumour/a.png")
        pl.DataFrame({"patient": ["000"], "grade": ["G1"]}).write_csv("clinical.csv")
        pl.DataFrame({"spot": ["s"], "x": [100], "y": [100]}).write_csv("spots.csv")
        task = '[[task]]\nname = "MSI"\ncohort = "c"\nlabel = "msi"\n'
        Path("study.toml").write_text(
            f'fewest_cases = 2\nmodels = ["m"]\naggregators = ["mean"]\ntrain = {{ epochs = 1 }}\n{task}'
        )
        for name in "empty", "used", "junk":
            Path(name).mkdir()
        for name in "notes.txt", "used/notes.txt", *(f"junk/a.{end}" for end in ("h5", "xlsx", "zip", "parquet")):
            Path(name).write_text("Someone's notes.")
    return folder


@pytest.fixture
def here(furnished, tmp_path, monkeypatch):
    """Work in a copy of it."""
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "here"))
    return Path.cwd()
