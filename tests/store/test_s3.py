import itertools
import pickle
from pathlib import Path

import pytest

import tilebank
from tests.ingest.slides import make_slide
from tests.store import s3
from tests.store.makers import add, contents, expected, fill, places, rows_of, traces, vectors
from tests.store.torture import torture
from tilebank.errors import StoreError
from tilebank.store import cache
from tilebank.store.records import Vectors


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def uri(port, monkeypatch, tmp_path):
    for name, value in (s3.environment(port) | {"TILEBANK_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    cache.root.cache_clear()
    return f"s3://bank/{tmp_path.name}"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_queries_and_bags_through_the_cache(uri, cli):
    store = fill(tilebank.open(uri, create=True), "abc")
    store.tag("paper")
    assert cli("sql", f"{uri}@paper", "select count(m) as n from tiles", "--format", "csv").stdout == "n\n12\n"
    assert store.table().count_rows() == 12
    bags = store.cohort().bags("m")
    assert b"dummy" not in pickle.dumps((store, bags))
    from torch.utils.data import DataLoader

    loaded = DataLoader(bags, batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert [bag.vectors.tolist() for bag in loaded] == list(expected(*"abc").values())


def test_the_cache_is_bounded(uri, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEBANK_CACHE_GB", "0.0001")
    store = fill(tilebank.open(uri, create=True), "abcdef", vectors=vectors("v", 100, 200), xy=places(100))
    assert all((bag.vectors == vectors("v", 100, 200)).all() for bag in store.cohort().bags("m"))
    for path in Path(tmp_path / "cache").glob("*/*"):
        path.write_bytes(b"cut short")
    assert all((bag.vectors == vectors("v", 100, 200)).all() for bag in store.cohort().bags("m"))
    assert 40_000 < sum(path.stat().st_size for path in Path(tmp_path / "cache").glob("*/*")) <= 100_000


def test_forget_gc_and_verify_keep_their_guarantees(uri, tmp_path):
    store = fill(tilebank.open(uri, create=True), ["a", "b", "slide-kv47"])
    secrets = ("slide-kv47", vectors("slide-kv47/m")[0])
    store.publish(), list(store.cohort().bags("m"))
    assert traces(s3.download(uri, tmp_path / "before"), *secrets) == traces(tmp_path / "cache", *secrets) == {0, 1}
    store.forget(cohort="c", patient="p-slide-kv47")
    assert traces(s3.download(uri, tmp_path / "after"), *secrets) == traces(tmp_path / "cache", *secrets) == set()
    store.remove(cohort="c", slides="b")
    assert len(store.gc(keep_days=0).files) == 2 and rows_of(store.publish()) == expected("a") and store.verify().ok
    store.bank.folder.delete("files", store.bank.snapshot.find(Vectors)[0].file)
    assert store.verify().damage["problem"].to_list() == ["missing"]


def test_a_share_goes_through_a_bucket(uri, store, tmp_path):
    fill(store, "ab").share(uri)
    receiver = tilebank.open(tmp_path / "receiver", create=True)
    receiver.pull(uri)
    assert contents(receiver) == expected("a", "b")


def test_writers_that_are_killed_beside_gc_and_forget_lose_nothing(uri, tmp_path):
    _, faults = torture(uri, tmp_path, writers=3, kills=8, pace=0.25)
    assert not any(faults.values()), faults


def test_throttling_and_dropped_connections_are_retried(uri, port, monkeypatch):
    faults, commits = itertools.cycle([*[None] * 6, "throttle", *[None] * 6, "drop"]), set()

    def fault(method, path):
        if (
            method == "PUT"
            and path.startswith(f"{uri[4:]}/ledger")
            and path.endswith(".manifest")
            and path not in commits
        ):
            commits.add(path)
            return "lose reply"
        return next(faults)

    with s3.proxy(port, fault) as flaky:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{flaky}")
        store = tilebank.open(uri, create=True)
        add(store, "a"), add(store, "b")
        assert (store.version, len(commits), contents(store)) == (2, 3, expected("a", "b"))
        assert store.cohort().bags("m")[1].vectors.tolist() == vectors("b/m").tolist()


def test_a_server_without_conditional_writes_is_refused(uri, port, monkeypatch):
    with s3.proxy(port, lambda *_: "unconditional") as careless:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{careless}")
        with pytest.raises(StoreError, match="ignores conditional writes"):
            tilebank.open(uri, create=True)


def test_slides_go_in_and_a_run_comes_out_without_credentials(uri, tmp_path, cli):
    (slides := tmp_path / "slides").mkdir()
    for number in range(4):
        make_slide(slides / f"s{number}.tif", seed=number, tiles=(1, 1))
    (tmp_path / "labels.csv").write_text("patient_id,msi\ns0,a\ns1,b\ns2,a\ns3,b\n")
    said = cli("ingest", uri, slides, "--cohort", "c", "--model", "mean_rgb").output
    cli("labels", uri, tmp_path / "labels.csv", "--cohort", "c")
    options = ["--label", "msi", "--model", "mean_rgb", "--aggregator", "mean", "--folds", 2, "--epochs", 1]
    said += cli("train", uri, "--cohort", "c", *options, "--out", tmp_path / "run").output
    assert len((tmp_path / "run" / "predictions.csv").read_text().splitlines()) == 5
    assert "dummy" not in said and traces(tmp_path / "run", "dummy") == set()
