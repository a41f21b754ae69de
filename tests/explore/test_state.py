"""What the explorer keeps follows the store, on a tag, in a share and on S3."""

import time

import pytest

import tilebank
from tests.store import s3
from tests.store.makers import add, fill
from tilebank.errors import InputError
from tilebank.explore.state import Explorer
from tilebank.explore.store.table import Choice, SlideTable
from tilebank.store.bank import Bank


class Cache:
    closed = False

    def close(self):
        self.closed = True


def slides(explorer):
    return explorer.of_version(SlideTable).rows(Choice())["slide_id"].to_list()


def test_a_commit_drops_what_is_of_a_version_and_an_erasure_drops_all(store):
    explorer = Explorer(Bank(fill(store, ["s1", "s2"]).bank.location))
    cache, table, snapshot = explorer.kept(Cache), explorer.of_version(SlideTable), explorer.snapshot
    explorer.refresh()
    assert explorer.of_version(SlideTable) is table and explorer.bank.snapshot is snapshot

    add(store, "s3")
    explorer.refresh()
    assert slides(explorer) == ["s1", "s2", "s3"] and explorer.kept(Cache) is cache and not explorer.erasures

    store.forget(cohort="c", patient="p-s1")
    explorer.heed_erasures()
    assert slides(explorer) == ["s2", "s3"] and cache.closed and explorer.kept(Cache) is not cache
    explorer.refresh()
    assert explorer.erasures == 1


def test_what_was_being_made_during_an_erasure_is_not_kept(store):
    explorer, made = Explorer(Bank(fill(store, ["s1", "s2"]).bank.location)), []

    def make():
        if not made:
            store.forget(cohort="c", patient="p-s1")
            explorer.heed_erasures()
        made.append(Cache())
        return made[-1]

    assert explorer.kept(make).closed and explorer.kept(make) is made[1]


def test_a_tag_stays_as_it_was_less_the_forgotten(store):
    fill(store, ["s1", "s2"]).tag("paper")
    explorer = Explorer(Bank(f"{store.bank.location}@paper"))
    add(store, "s3")
    explorer.refresh()
    assert slides(explorer) == ["s1", "s2"]
    store.forget(cohort="c", patient="p-s1")
    explorer.heed_erasures()
    assert slides(explorer) == ["s2"] and explorer.erasures == 1


def test_a_share_loses_whom_its_source_withdraws(store, tmp_path):
    fill(store, ["s1", "s2"]).share(tmp_path / "share")
    explorer = Explorer(Bank(tmp_path / "share"))
    assert slides(explorer) == ["s1", "s2"]
    store.forget(cohort="c", patient="p-s1")
    store.share(tmp_path / "share")
    explorer.heed_erasures()
    assert slides(explorer) == ["s2"] and explorer.erasures == 1


def test_writing_needs_edit(store):
    Explorer(store.bank, edit=True).require_edit()
    with pytest.raises(InputError, match="--edit"):
        Explorer(store.bank).require_edit()


def test_on_s3_it_serves_a_slide_until_its_patient_is_forgotten(tmp_path, serve):
    with s3.bucket(tmp_path / "s3"):
        store = fill(tilebank.open("s3://bank/s.bank", create=True), ["s1", "s2"])
        assert slides(Explorer(Bank("s3://bank/s.bank"))) == ["s1", "s2"]
        served = serve("s3://bank/s.bank")
        assert served.get("thumbnail?cohort=c&slide=s1").status == 200
        store.forget(cohort="c", patient="p-s1")
        deadline = time.monotonic() + 60
        while served.get("thumbnail?cohort=c&slide=s1").status == 200 and time.monotonic() < deadline:
            time.sleep(0.2)
        assert [served.get(f"thumbnail?cohort=c&slide={name}").status for name in ("s1", "s2")] == [404, 200]
        assert served.stop() == 0
