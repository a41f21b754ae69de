"""Cases that span several commands, and that tools of this kind have got wrong."""

from pathlib import Path

import numpy as np
import polars as pl
from torch.utils.data import DataLoader

import tilebank
from tests.evaluate.stores import add_cohort
from tests.store.makers import traces


def test_a_users_dataloader_gives_each_bag_once_an_epoch_under_spawn(here):
    bags = tilebank.open("study.bank").cohort("c").bags("m", size=4)
    first = bags[0]
    loader = DataLoader(bags, batch_size=None, num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    for _ in range(2):
        epoch = list(loader)
        assert [bag.patient_id for bag in epoch] == [f"{number:03}" for number in range(8)]
        assert np.array_equal(epoch[0].vectors, first.vectors)


def test_after_tag_forget_and_gc_no_file_holds_the_patient_and_the_freed_space_is_real(here, cli):
    def disk():
        return sum(path.stat().st_size for path in Path("study.bank").rglob("*") if path.is_file())

    store, secret = tilebank.open("study.bank"), np.full((4, 16), 0.1234567, "f4")
    store.add(cohort="c", patient_id="zq81-secret", slide_id="s", model="own", vectors=secret)
    others = [bag.vectors for bag in store.cohort("c").having("m").bags("m")]
    store.tag("with")
    add_cohort(store, "d", [0, 0])
    store.publish()
    store.remove(cohort="d", slides=["d-000"])
    assert traces("study.bank", "zq81-secret", secret[0]) == {0, 1}
    cli("forget", "study.bank", "--cohort", "c", "--patient", "zq81-secret", "--yes")
    before = disk()
    assert store.refresh().gc(keep_days=0).bytes == before - disk() > 0
    assert traces("study.bank", "zq81-secret", secret[0]) == set()
    assert np.array_equal([bag.vectors for bag in tilebank.open("study.bank@with").cohort("c").bags("m")], others)


def test_a_study_tests_each_patient_once_and_knowing_them_does_not_help(store, tmp_path):
    random = np.random.default_rng(0)
    identity, coins = random.standard_normal((40, 64)), random.permutation(40) % 2
    ids = [(patient, f"{patient}-{slide}") for patient in range(40) for slide in range(3)]
    with store.batch():
        for patient, slide in ids:
            vectors = identity[patient] + random.normal(0, 0.01, (2, 64))
            store.add(cohort="c", patient_id=str(patient), slide_id=slide, model="m", vectors=vectors)
    coins = np.repeat(coins, 3)
    coins[0] = 1 - coins[0]  # so that the label is the slides' own
    store.labels(pl.DataFrame({"slide_id": [slide for _, slide in ids], "coin": coins}), cohort="c")
    (tmp_path / "study.toml").write_text(
        'models = ["m"]\naggregators = ["mean"]\ntrain = { epochs = 8, learning_rate = 0.1 }\n'
        '[[task]]\nname = "coin"\ncohort = "c"\nlabel = "coin"\n'
    )
    scores = store.benchmark(tmp_path / "study.toml", out=tmp_path / "study", workers=1)
    assert 0.2 < scores["score"][0] < 0.75
    [splits] = map(pl.read_csv, (tmp_path / "study").rglob("splits.csv"))
    assert sorted(splits.filter(part="test")["patient_id"]) == list(range(40))
    assert splits.n_unique(["patient_id", "fold"]) == len(splits)


def test_a_cohort_of_one_class_is_scored_and_its_auroc_is_undefined(here, cli):
    add_cohort(tilebank.open("study.bank"), "d", [3] * 3, msi=["MSI"] * 3)
    said = cli("predict", "run", "study.bank", "--cohort", "d", "--out", "d.csv").stderr
    assert "auroc undefined" in said and "positive class is MSI" in said
    assert (pl.read_csv("d.csv")["p_MSI"] > 0.5).to_list() == [True] * 3
