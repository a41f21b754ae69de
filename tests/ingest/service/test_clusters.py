import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

import tilebank
from tests.ingest.service.tools import (
    LOOPBACK,
    TRAPS,
    alive,
    contents,
    ingest,
    linux_only,
    make_slides,
    ray_cluster,
    started,
    stored,
    until,
)
from tilebank.errors import InputError
from tilebank.parallel.cluster import Cluster
from tilebank.parallel.pool import WorkerLost
from tilebank.parallel.shards import Shard
from tilebank.store.published.table import open_published

NAMES = ["a-hang", "b-hang", *"cdefgh"]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """The rows of one unbroken run."""
    folder = tmp_path_factory.mktemp("single")
    store = tilebank.open(folder / "s.bank", create=True)
    ingest(store, make_slides(folder / "in", NAMES))
    return contents(store)


@pytest.fixture
def folder(tmp_path):
    return make_slides(tmp_path / "in", NAMES)


def test_shards_split_the_slides_evenly():
    names = [f"TCGA-{number:04}" for number in range(3000)]
    parts = [[name for name in names if name in Shard(index, 3)] for index in range(3)]
    assert sorted(name for part in parts for name in part) == names
    assert all(900 < len(part) < 1100 for part in parts)


def test_shards_and_a_rival_race_into_a_new_store(single, folder, tmp_path):
    with ExitStack() as stack:
        shards = [["--shard", f"{index}/3"] for index in range(3)]
        runs = [stack.enter_context(started(tmp_path / "s.bank", folder, *s, PYTHONPATH="")) for s in [*shards, []]]
        assert [run.wait(240) for run in runs] == [0] * 4
    store = tilebank.open(tmp_path / "s.bank")
    assert contents(store) == single and store.verify().ok


def test_only_the_last_shard_publishes(store, folder):
    first = ingest(store, folder, shard="0/2")
    assert open_published(store.bank.folder) is None
    assert sorted([*first, *ingest(store, folder, shard="1/2")]) == NAMES
    assert open_published(store.bank.folder).count_rows() == 48
    for shard, rows in (("0/2", 48), ("1/2", 56)):
        ingest(store, [], models="mean_pool:mean_rgb", shard=shard)
        assert open_published(store.bank.folder).count_rows() == rows


@linux_only
def test_a_killed_worker_is_replaced(single, store, folder):
    (folder / "b-hang.pid").touch()
    with started(store.bank.location, folder, "--workers", 2) as process:
        until((folder / "a-hang.pid").exists)
        reader = int((folder / "a-hang.pid").read_text())
        worker = Path(f"/proc/{reader}/stat").read_text().rpartition(")")[2].split()[1]
        os.kill(int(worker), signal.SIGKILL)
        messages = process.communicate(timeout=240)[1]
    assert process.returncode == 0 and "SIGKILL" in messages
    assert contents(store) == single and not alive(reader)
    assert store.log()["command"].to_list() == ["ingest mean_rgb into c", "create"]


def test_a_team_keeps_its_state_and_names_a_job_that_kills_every_worker():
    def make():
        seen = []

        def work(job):
            if job == "fatal":
                os._exit(3)
            if job == "wrong":
                raise InputError("Wrong.")
            seen.append(job)
            return os.getpid(), len(seen)

        return work

    with Cluster(make, workers=2, gpus=False) as team:
        results = dict(team.run(range(6)))
        assert len(set(results.values())) == 6 and len({pid for pid, _ in results.values()} - {os.getpid()}) in (1, 2)
        [(_, lost)] = team.run(["fatal"])
        assert isinstance(lost, WorkerLost) and "exit status 3" in str(lost)
        with pytest.raises(InputError, match="Wrong"):
            list(team.run(["wrong"]))


def test_each_local_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with Cluster(lambda: lambda job: os.environ["CUDA_VISIBLE_DEVICES"]) as team:
        seen = set()
        until(lambda: seen.update(device for _, device in team.run(range(4))) or len(seen) == 2)
    assert seen == {"3", "5"}


@linux_only
def test_ray_gives_the_rows_of_a_single_run_though_a_node_is_killed(single, store, folder):
    with (
        ray_cluster(PYTHONPATH=TRAPS) as (address, kill_a_node),
        started(store.bank.location, folder, "--ray", address, **LOOPBACK) as process,
    ):
        markers = [folder / f"{name}.pid" for name in NAMES[:2]]
        until(lambda: all(marker.exists() for marker in markers))  # so both nodes are in the middle of a slide
        kill_a_node()
        readers = [int(marker.read_text()) for marker in markers]
        [survivor] = until(lambda: len(left := list(filter(alive, readers))) == 1 and left)
        assert not stored(store)
        os.kill(survivor, signal.SIGUSR1)
        messages = process.communicate(timeout=240)[1]
    assert process.returncode == 0 and "2 Ray nodes" in messages and "was lost" in messages, messages
    assert contents(store) == single and open_published(store.bank.folder).count_rows() == 48
