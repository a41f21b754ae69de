import itertools
import pickle
import shlex
from pathlib import Path

import pytest

import tilebank
from tests.ingest.slides import make_slide
from tests.store import s3
from tests.store.makers import add, contents, expected, fill, places, rows_of, traces, vectors
from tests.store.torture import torture
from tests.study.stores import write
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


def test_a_refusal_that_quotes_the_key_is_shown_without_it(uri, port, monkeypatch):
    with s3.proxy(port, lambda method, _: "refuse" if method == "PUT" else None) as strict:
        tilebank.open(uri, create=True)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{strict}")
        with pytest.raises(StoreError, match=r"Cannot write .*Credential=<AWS_ACCESS_KEY_ID>"):
            add(tilebank.open(uri), "a")


@pytest.mark.parametrize("place", ["", "bank/a%41", "bank/a#b", "bank/a?b", "bank//a", "bank/a/../b"])
def test_a_prefix_that_clients_would_read_differently_is_refused(uri, place):
    with pytest.raises(StoreError, match="cannot hold a store"):
        tilebank.open(f"s3://{place}", create=True)


def test_a_commit_takes_few_requests_however_many_it_must_catch_up_with(uri, port, monkeypatch):
    requests = []
    with s3.proxy(port, lambda *request: requests.append(request)) as counting:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{counting}")
        late, busy = fill(tilebank.open(uri, create=True), "a"), tilebank.open(uri)
        for name in "bcdefghijk":
            busy.tag(name)
        with late.batch():
            add(late, "z")
            requests.clear()
        assert len(requests) <= 12 and late.version == 12


def test_a_server_without_conditional_writes_is_refused(uri, port, monkeypatch):
    moved = tilebank.open(f"{uri}-moved", create=True).bank.location  # made through another endpoint
    with s3.proxy(port, lambda *_: "unconditional") as careless:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{careless}")
        with pytest.raises(StoreError, match="ignores conditional writes"):
            tilebank.open(uri, create=True)
        with pytest.raises(StoreError, match="ignores conditional writes"):
            add(tilebank.open(moved), "a")


COMMANDS = """
ingest STORE slides --cohort c --model mean_rgb
labels STORE labels.csv --cohort c
derive STORE high "msi = 'a'" --cohort c
tag STORE paper
preview STORE --cohort c --out page.html
similar STORE --model mean_rgb --slide s0
train STORE@paper --cohort c --label msi --model mean_rgb --aggregator mean --folds 2 --epochs 1 --out run
predict run STORE --cohort c --out scores.csv
heatmap run STORE --slide s0 --out maps
probe STORE --cohort c --label msi --model mean_rgb --protocol logistic --folds 2 --seeds 1 --out probe
benchmark STORE study.toml --out study --workers 1
export STORE stamp --model mean_rgb --format stamp
import STORE stamp/features --cohort copy --model again
share STORE STORE-share --cohort c --label msi
pull STORE-partner STORE-share
sql STORE-partner "select slide_id, x, mean_rgb[1] as red from tiles order by 1, 2"
reassign STORE --cohort c --slide s0 --patient p
remove STORE --model again
diff STORE paper 7
restore STORE paper
forget STORE --cohort c --patient s1 --yes
gc STORE --keep-days 0
publish STORE
verify STORE
log STORE
status STORE
"""


def test_every_command_works_there_and_keeps_no_credential(uri, tmp_path, cli, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for number in range(8):
        make_slide(work / "slides" / f"s{number}.tif", seed=number, tiles=(2, 1))
    Path("labels.csv").write_text("patient_id,msi\n" + "".join(f"s{n},{'ab'[n % 2]}\n" for n in range(8)))
    write(work, ["mean_rgb"], "fewest_cases = 2", '[[task]]\nname = "MSI"\ncohort = "c"\nlabel = "msi"')
    said = {}
    for line in COMMANDS.strip().splitlines():
        said[line.split()[0]] = cli(*(word.replace("STORE", f"{uri}/a b") for word in shlex.split(line))).output
    assert "2 cohorts" not in said["status"] and "7 slides" in said["status"] and said["sql"].count("s7") == 2
    assert len(Path("run/predictions.csv").read_text().splitlines()) == 9 and Path("study/report.html").exists()
    assert "dummy" not in str(said) and not traces(work, "dummy")
    assert not traces(s3.download(uri, tmp_path / "bucket"), "dummy")
