import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

from tests.query.makers import add, copy_of, files_of, lattice
from tilebank.errors import MissingDataError, QueryError
from tilebank.query.bags import reader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def bags(study):
    return study.cohort("east").bags("a+b", 32, "msistatus")


def check(batches, bags):
    """Each bag arrives once, padded with zeros."""
    expected = {bag.patient_id: bag for bag in bags}
    for batch in batches:
        for vectors, mask, label, patient, xy in zip(*batch[:3], batch.patient_ids, batch.xy, strict=True):
            bag = expected.pop(patient)
            np.testing.assert_array_equal(vectors[mask].numpy(), bag.vectors, strict=True)
            np.testing.assert_array_equal(xy[mask].numpy(), bag.xy.astype(np.float32), strict=True)
            assert not vectors[~mask].any() and not xy[~mask].any() and bags.classes[label] == bag.label
    assert not expected


def test_each_pass_draws_a_new_sample_and_kept_batches_stay_as_they_were(bags):
    loader = bags.loader(3)
    passes = [list(loader), list(loader), list(bags.loader(3))]
    for _ in range(3):
        assert sum(len(batch.mask) for batch in loader) == 8
    for epoch, batches in enumerate(passes):
        bags.set_epoch(epoch)
        check(batches, bags)
    assert [b.patient_ids for b in passes[0]] != [b.patient_ids for b in passes[1]]
    bags.set_epoch(1)
    assert all(torch.equal(new.vectors, old.vectors) for new, old in zip(loader, passes[1], strict=True))


@pytest.mark.parametrize("share", [0, reader.POSITIONS_SHARE])
@pytest.mark.parametrize("size", [None, 7])
def test_batches_carry_the_positions_of_their_tiles(store, monkeypatch, size, share):
    monkeypatch.setattr(reader, "POSITIONS_SHARE", share)
    with store.batch():
        for patient, slide, tiles in ("p", "s1", 30), ("p", "s2", 12), ("q", "s3", 9):
            add(store, patient, slide, xy=(xy := lattice(tiles) + 256.0 * tiles), vectors=xy.astype(np.float32))
    [batch] = store.cohort().bags("a", size, where="x != 7680").loader(2)
    assert batch.xy.any() and torch.equal(batch.xy, batch.vectors)


def test_a_slice_of_a_batch_outlives_the_batch(bags):
    views = [(batch.vectors[0, 0], batch.vectors[0, 0].clone()) for batch in bags.loader(1)]
    assert all(torch.equal(*pair) for pair in views)


@pytest.mark.parametrize(("context", "workers", "epochs"), [("fork", 2, 2), ("spawn", 1, 1)])
def test_worker_processes_give_the_same_bags(bags, context, workers, epochs):
    bags[3]
    loader = bags.loader(3, num_workers=workers, multiprocessing_context=context)
    for _ in range(epochs):
        check(list(loader), bags)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_own_dataloader_pads_by_default(study, workers):
    bags = study.cohort("east").bags("a", label="msistatus")
    check(DataLoader(bags, batch_size=3, shuffle=True, num_workers=workers), bags)
    assert [bag.patient_id for bag in DataLoader(bags, batch_size=None)] == bags.ids["patient_id"].to_list()


def test_persistent_workers_see_set_epoch(study, bags):
    other = study.cohort("east").bags("a+b", 32, "msistatus", seed=1)
    loader = DataLoader(ConcatDataset([bags, other]), 8, **persistent("fork"))
    for epoch in (0, 5, -2):
        bags.set_epoch(epoch), other.set_epoch(epoch + 1)
        first, second = loader
        check([first], bags), check([second], other)


def test_spawned_persistent_workers_see_set_epoch_in_a_process_that_never_forked(bags):
    script = (
        "import pickle, sys; from torch.utils.data import ConcatDataset, DataLoader\n"
        f"both = pickle.load(sys.stdin.buffer); loader = DataLoader(ConcatDataset(both), 8, **{persistent('spawn')})\n"
        "passes = [list(loader)]; both[0].set_epoch(5); passes.append(list(loader))\n"
        "pickle.dump(passes, sys.stdout.buffer)"
    )
    sent = pickle.dumps([bags, copy.copy(bags)])
    ended = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True)
    (first, _), (second, unchanged) = pickle.loads(ended.stdout)
    check([first], bags), check([unchanged], bags)
    bags.set_epoch(5)
    check([second], bags)


def persistent(context):
    return {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}


def train_apart(bags, ready, results):
    ready.wait()
    results.put(bags.epoch)
    loader = DataLoader(bags, 8, **persistent("fork"))
    for epoch in (7, 8):
        bags.set_epoch(epoch)
        check(loader, bags)
    del loader


def test_copies_and_processes_that_are_no_workers_keep_their_own_epoch(bags):
    context = multiprocessing.get_context("fork")
    ready, results = context.Event(), context.SimpleQueue()
    bags.set_epoch(1)
    (child := context.Process(target=train_apart, args=(bags, ready, results))).start()
    copies = [copy.copy(bags), copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))]
    bags.set_epoch(2), ready.set(), child.join()
    assert [each.epoch for each in copies] == [1, 1, 1] and results.get() == 1 and child.exitcode == 0
    copies[0].set_epoch(3)
    assert bags.epoch == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_leave_no_files_or_shared_memory(study):
    def held():
        many = [pickle.loads(bags) for _ in range(200)]
        list(DataLoader(many[0], 8, num_workers=1))
        del many
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    bags = pickle.dumps(study.cohort("east").bags("b", 2))
    first = held()
    assert min(held() for _ in range(3)) <= first + 2  # a queue's thread may not have closed its pipe yet


@given(ranks=st.integers(1, 9), batch_size=st.integers(1, 5), drop_last=st.booleans())
def test_ranks_get_as_many_batches_and_share_the_bags(study, ranks, batch_size, drop_last):
    bags, seen = study.cohort("east").bags("b", 2), []
    for rank in range(ranks):
        bags.set_epoch(3)
        loader = bags.loader(batch_size, rank=rank, world_size=ranks, drop_last=drop_last)
        batches = [batch.indices.tolist() for batch in loader]
        assert len(batches) == len(loader) and all(0 < len(batch) <= batch_size for batch in batches)
        seen += [index for batch in batches for index in batch]
    assert drop_last or set(seen) == set(range(8))
    assert len(seen) == len(set(seen)) or (not drop_last and (batch_size == 1 or ranks > 8))


def run_rank(rank, bags, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    loader, seen = bags.loader(3), torch.zeros(2, len(bags))
    for epoch in range(2):
        for batch in loader:
            seen[epoch, batch.indices] += 1
            torch.distributed.barrier()
    torch.distributed.all_reduce(seen)
    torch.distributed.destroy_process_group()
    assert (seen == 1).all()


def test_two_real_ranks_share_each_pass(study, tmp_path):
    bags = study.cohort("east").where("patient_id <> '000'").bags("a", 4)  # 4 and 3 bags: both need two batches
    torch.multiprocessing.spawn(run_rank, (bags, tmp_path), nprocs=2)


def test_numbers_are_their_own_labels_and_missing_ones_are_refused(study):
    [batch] = study.cohort("east").bags("b", 2, "age").loader(8, shuffle=False)
    assert batch.labels.tolist() == list(range(5, 85, 10))
    with pytest.raises(QueryError, match=r"missing for 2 bags \(007, 7\)"):
        study.cohort().bags("a", label="msistatus").loader(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_erased_file_stops_the_pass_by_name(study, tmp_path, workers):
    store = copy_of(study, tmp_path)
    loader = store.cohort("east").bags("a", 4).loader(2, num_workers=workers)
    for path in files_of(store, lambda record: record.slide_id == "s4-0"):
        path.unlink()
    with pytest.raises(MissingDataError, match="is gone"):
        list(loader)
