import itertools
import os
import pickle
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import lance
import pytest

import tilebank
from tests.evaluate.study.stores import write
from tests.ingest.slides import make_slide
from tests.store import s3
from tests.store.makers import add, contents, expected, fill, places, rows_of, traces, vectors
from tests.store.torture import torture
from tilebank.errors import LedgerError, MissingDataError, StoreError, UnreachableError
from tilebank.store.io import cache, clients, files
from tilebank.store.published import neighbours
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


def test_a_damaged_copy_is_fetched_again_and_a_damaged_object_is_named(uri, tmp_path):
    stored = vectors("v", 400, 200)
    store = fill(tilebank.open(uri, create=True), "a", vectors=stored, xy=places(400))
    bags, [record] = store.cohort().bags("m"), store.bank.snapshot.find(Vectors)
    assert (bags[0].vectors == stored).all()
    [copy] = (tmp_path / "cache").glob(f"*/{record.file}")
    damaged = bytes(800) + copy.read_bytes()[800:]
    copy.write_bytes(damaged)
    assert (bags[0].vectors == stored).all()
    copy.write_bytes(damaged)
    assert store.similar(model="m", vector=stored[0], k=1)["distance"][0] < 1e-6
    with files.create_output(store.bank.folder.file(record.file)) as stream:
        stream.write(damaged)
    copy.unlink()
    with pytest.raises(StoreError, match="c/a is damaged"):
        store.cohort().bags("m", size=2)[0]
    assert record.file not in cache.copies(uri) and len(cache.copies(uri)) == 1


def test_a_machine_drops_erased_files_from_its_cache_when_it_next_reads_the_ledger(uri, tmp_path):
    store = fill(tilebank.open(uri, create=True), "ab")
    bags = store.cohort().bags("m", size=2)
    assert len(list(bags)) == 2 and traces(tmp_path / "cache", vectors("a/m")[0])
    forget = [sys.executable, "-m", "tilebank", "forget", uri, "--cohort", "c", "--patient", "p-a", "--yes"]
    subprocess.run(forget, env=os.environ | {"TILEBANK_CACHE": str(tmp_path / "elsewhere")}, check=True)
    tilebank.open(uri)
    assert traces(tmp_path / "cache", vectors("a/m")[0], vectors("b/m")[0]) == {1}
    with pytest.raises(MissingDataError, match="slide c/a"):
        bags[0]


def test_a_backup_goes_there_and_back_and_a_lost_manifest_is_repaired(uri, store, tmp_path):
    fill(store, ["a", "secret-kv47"]).tag("paper")
    store.backup(uri)
    store.forget(cohort="c", patient="p-secret-kv47")
    assert fill(store, "b").backup(uri).files == 2
    remote = fill(tilebank.open(uri), "c")
    assert not traces(s3.download(uri, tmp_path / "copy"), "secret-kv47")
    versions = ("ledger", remote.bank.ledger.generation, "_versions")
    remote.bank.folder.delete(*versions, min(remote.bank.folder.names(*versions)))
    with pytest.raises(LedgerError, match="tilebank repair"):
        tilebank.open(uri)
    assert not tilebank.repair(uri).lost_versions
    remote.backup(tmp_path / "home")
    assert contents(tilebank.open(tmp_path / "home")) == expected(*"abc")
    assert contents(tilebank.open(tmp_path / "home@paper")) == expected("a")


def test_a_file_that_is_deleted_while_it_is_open_is_missing_and_no_outage(uri):
    store = fill(tilebank.open(uri, create=True), "a", vectors=vectors("v", 4, 1000))
    [record] = store.bank.snapshot.find(Vectors)
    with files.open_input(store.bank.folder.file(record.file)) as stream, pytest.raises(FileNotFoundError):
        store.bank.folder.delete("files", record.file)
        stream.read(4096)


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
        with pytest.raises(StoreError, match=r"refuses the credentials .*Credential=<AWS_ACCESS_KEY_ID>"):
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


@pytest.fixture
def through(port, monkeypatch):
    """Send later requests through a proxy with a fault, from clients that give up soon."""
    with ExitStack() as stack:

        def switch(fault, patience=0, silence=1):
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.HOST}:{stack.enter_context(s3.proxy(port, fault))}")
            for name, seconds in {"SILENCE": silence, "PATIENCE": patience, "GLANCE": 1}.items():
                monkeypatch.setattr(clients, name, seconds)

        yield switch


CALLS = {
    "open": lambda store, bags: tilebank.open(store.bank.location),
    "refresh": lambda store, bags: store.refresh(),
    "commit": lambda store, bags: store.tag("late"),
    "write": lambda store, bags: add(store, "b"),
    "bag": lambda store, bags: bags[0],
    "verify": lambda store, bags: store.verify(),
}


@pytest.mark.parametrize(("fault", "calls"), [("drop", CALLS), ("throttle", CALLS), ("hang", ["refresh"])])
def test_an_outage_is_called_one_and_ends_with_it(uri, through, fault, calls):
    store = fill(tilebank.open(uri, create=True), "a")
    bags = store.cohort().bags("m")
    for call in calls:
        through(lambda *_: fault)
        with pytest.raises(UnreachableError, match="outage") as raised:
            CALLS[call](store, bags)
        assert not re.search("backup|restore|repair|damaged|gone|no store", str(raised.value), re.IGNORECASE)
    through(lambda *_: None, patience=20, silence=10)
    add(store, "b")
    assert store.verify().ok and contents(store) == expected("a", "b")


def test_verify_blames_no_file_for_an_outage_that_begins_as_it_reads(uri, through):
    store = fill(tilebank.open(uri, create=True), "a")
    through(lambda method, path: "throttle" if method == "GET" and "/files/" in path else None)
    with pytest.raises(UnreachableError, match="outage"):
        store.verify()
    through(lambda *_: None, patience=20, silence=10)
    assert not store.bank.refresh().damaged


def test_a_clean_up_does_not_wait_again_for_an_outage_that_lance_has_met(uri, through):
    folder, asked = fill(tilebank.open(uri, create=True), "a").bank.folder, []
    through(lambda method, path: asked.append((method, path)) or "throttle", patience=20)
    with pytest.raises(UnreachableError, match="outage"):
        try:
            lance.dataset(folder.uri("ledger", 0), storage_options=clients.lance_options(uri))
        finally:
            asked.clear()
            folder.delete_tree("probe")
    assert asked == [("HEAD", "/bank")]


def test_a_silent_read_is_given_up_before_lance_has_repeated_it(uri, through):
    store, asked = fill(tilebank.open(uri, create=True), "a"), []
    through(lambda _, path: asked.append(path) or "hang", silence=3)  # longer than a glance, or they race
    with pytest.raises(UnreachableError, match="outage"):
        files.reader(store.bank.folder.file(store.bank.snapshot.find(Vectors)[0].file))
    assert "/bank" in asked


def test_a_search_does_not_take_an_outage_for_a_missing_index(uri, through):
    store = fill(tilebank.open(uri, create=True), "a")
    store.publish()
    through(lambda _, path: "throttle" if re.search(r"tiles\.lance/.*manifest", path) else None)
    with pytest.raises(UnreachableError, match="outage"):
        neighbours.Searcher(store.bank.snapshot, "m").unindexed_share  # noqa: B018


def test_a_spell_of_throttling_is_ridden_out(uri, through):
    fill(tilebank.open(uri, create=True), "a")
    faults = iter(["throttle"] * 4)
    through(lambda *_: next(faults, None), patience=20, silence=10)
    assert tilebank.open(uri).version == 1


def test_a_transfer_may_take_longer_than_the_silence_that_is_allowed(uri, through):
    def slow_upload(method, _):
        time.sleep(2 if method == "PUT" else 0)
        return 2.0 if method == "GET" else None

    through(slow_upload, patience=20)
    system, path = clients.filesystem(f"{uri}/large")
    with system.open_output_stream(path) as stream:
        stream.write(content := bytes(range(256)) * 1000)
    assert system.open_input_stream(path).read() == content


def test_an_upload_that_fails_halfway_leaves_no_file(uri):
    system, path = clients.filesystem(f"{uri}/half")
    with pytest.raises(ZeroDivisionError), system.open_output_stream(path) as stream:
        stream.write(b"first half"), 1 / 0
    assert not system.get_file_info(path).is_file


@pytest.mark.parametrize("blocks", [1, 7])
@pytest.mark.parametrize("fault", [None, "throttle", "drop"])
def test_a_long_upload_is_whole_and_spools_only_if_it_must(uri, through, monkeypatch, blocks, fault):
    content, finished, spools = random.Random(0).randbytes(21 << 20), [], []
    faults, temporary_file = iter([fault]), tempfile.TemporaryFile

    def fail_the_second_part(method, path):
        if method == "POST" and "uploadId" in path:
            finished.append(path)
        return next(faults, None) if "partNumber=2" in path else None

    through(fail_the_second_part, patience=20, silence=10)
    monkeypatch.setattr(clients, "HELD_BYTES", 8 << 20)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: spools.append(temporary_file()) or spools[-1])
    step = len(content) // blocks
    with files.create_output(f"{uri}/long") as stream:
        for start in range(0, len(content), step):
            stream.write(content[start : start + step])
    assert len(finished) == 1 and files.open_input(f"{uri}/long").read() == content
    assert [spool.closed for spool in spools] == ([True] if fault or blocks > 1 else [])


@pytest.mark.parametrize("create", [False, True])
def test_a_missing_bucket_and_wrong_keys_are_named(uri, through, create):
    with pytest.raises(UnreachableError, match=r"s3://absent .* no such bucket"):
        tilebank.open("s3://absent/study", create=create)
    through(lambda *_: "refuse")
    with pytest.raises(UnreachableError, match="refuses the credentials"):
        tilebank.open(uri, create=create)


def test_both_clients_follow_the_aws_files(uri, port, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-north-1\nendpoint_url = http://{s3.HOST}:{port}\n")
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = dummy-key\naws_secret_access_key = dummy-secret\n")
    for name in "ENDPOINT_URL", "REGION", "DEFAULT_REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY":
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_ENDPOINT", f"http://{s3.HOST}:{s3.free_ports(1)[0]}")  # where nothing listens
    assert clients.endpoint() == clients.lance_options()["aws_endpoint"] == f"http://{s3.HOST}:{port}"
    assert clients.filesystem(uri)[0].region == clients.lance_options()["aws_region"] == "eu-north-1"
    store = fill(tilebank.open(uri, create=True), "a")
    assert store.table().count_rows() == 4 and b"dummy" not in pickle.dumps(store.table())
