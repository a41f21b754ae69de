"""An archive imports as its folder does, and leaves nothing behind."""

import gzip
import io
import json
import shutil
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest

import tilebank
from tests.ingest.importers.test_import import noise, stored, write_h5
from tests.ingest.tables.test_packed import tarred, zipped
from tilebank.errors import InputError
from tilebank.ingest.importers import importing
from tilebank.ingest.tables import unpacking

ALL = "select slide_id, patient_id, tiling, x, y, m from tiles"
INTO = {"cohort": "c", "model": "m"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.iterdir())


def npy(seed=0):
    np.save(content := io.BytesIO(), noise(seed))
    return content.getvalue()


@pytest.mark.parametrize(("tool", "form"), [("clam_current", "gztar"), ("slide2vec", "zip"), ("stamp1_fresh", "tar")])
def test_an_archive_gives_the_store_that_its_folder_gives(store, data, tmp_path, tool, form):
    archive = shutil.make_archive(tmp_path / "packed", form, data / "features" / tool)
    plain = tilebank.open(tmp_path / "plain.bank", create=True)
    assert store.import_features(archive, **INTO, mpp=0.499).equals(
        plain.import_features(data / "features" / tool, **INTO, mpp=0.499)
    )
    assert store.sql(ALL).equals(plain.sql(ALL))
    version = store.bank.refresh().version
    assert store.import_features(archive, **INTO, mpp=0.499)["state"].to_list() == ["unchanged"]
    assert store.bank.refresh().version == version


def test_a_changed_file_of_the_same_size_and_date_is_noticed(store, tmp_path):
    (archive := tmp_path / "a.tar").write_bytes(tarred({"in/S1.npy": npy(0)}))
    store.import_features(archive, **INTO)
    archive.write_bytes(tarred({"in/S1.npy": npy(1), "in/S2.npy": b"none"}))
    with pytest.raises(InputError, match=r"2 files .*\n.*a\.tar/in/S1\.npy: .*\n.*a\.tar/in/S2\.npy: It is damaged"):
        store.import_features(archive, **INTO)
    assert np.array_equal(stored(store, "m")[2], noise(0))


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tarred), ("a.zip", zipped)])
def test_no_entry_is_written_outside(store, tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack({"S1.npy": npy(), "../../../../out.npy": npy()}))
    with pytest.raises(InputError, match="leads out of the archive"):
        store.import_features(tmp_path / name, **INTO)
    (tmp_path / name).write_bytes(pack({str(tmp_path / "out.npy"): npy()}))
    assert store.import_features(tmp_path / name, **INTO)["slide_id"].to_list() == ["out"]
    assert not (tmp_path / "out.npy").exists()


def test_links_are_passed_over(store, tmp_path, caplog):
    outside = write_h5(tmp_path / "outside.h5", noise(1))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(write_h5(tmp_path / "S1.h5", noise()), "S1.h5")
        for name, kind in ("soft.h5", tarfile.SYMTYPE), ("hard.h5", tarfile.LNKTYPE):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(outside)
            tar.addfile(link)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        link = zipfile.ZipInfo("zipped.h5")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, str(outside))
    assert store.import_features([tmp_path / "a.tar", tmp_path / "a.zip"], **INTO)["slide_id"].to_list() == ["S1"]
    assert "2 links" in caplog.text and "1 link in" in caplog.text


@pytest.mark.parametrize(("name", "pack"), [("a.tgz", lambda files: gzip.compress(tarred(files))), ("a.zip", zipped)])
def test_what_expands_is_limited(store, tmp_path, monkeypatch, name, pack):
    monkeypatch.setattr(unpacking, "ALWAYS_UNPACKED", 1_000_000)
    (tmp_path / name).write_bytes(pack({"S1.npy": bytes(8_000_000)}))
    with pytest.raises(InputError, match=r"unpacks to more than \d MB"):
        store.import_features(tmp_path / name, **INTO)


@pytest.mark.parametrize("damage", [lambda tar: tar[:1024], lambda tar: tar[:1024] + b"?" + tar[1025:]])
def test_a_tar_that_ends_early_is_not_taken_for_whole(store, tmp_path, damage):
    (tmp_path / "a.tar").write_bytes(damage(tarred({"S1.npy": npy(), "S2.npy": npy(1)})))
    with pytest.raises(InputError, match="cut short or damaged"):
        store.import_features(tmp_path / "a.tar", **INTO)


def test_an_interrupted_import_removes_its_scratch_folder(store, tmp_path, monkeypatch):
    def interrupt(*_):
        assert list((tmp_path / "tmp").rglob("S1.npy"))
        raise KeyboardInterrupt

    monkeypatch.setattr(importing, "plan_import", interrupt)
    (tmp_path / "a.zip").write_bytes(zipped({"S1.npy": npy()}))
    with pytest.raises(KeyboardInterrupt):
        store.import_features(tmp_path / "a.zip", **INTO)


def test_a_zarr_of_countless_chunks_is_refused(store, data, tmp_path):
    with zipfile.ZipFile(data / "features/lazyslide/CMU-1-Small-Region.zarr.zip") as real:
        parts = {name: real.read(name) for name in real.namelist()}
    name = next(name for name in parts if name.endswith("obs/tile_id/zarr.json"))
    parts[name] = json.dumps(json.loads(parts[name]) | {"shape": [10**7]}).encode()
    (tmp_path / "S1.zarr.zip").write_bytes(zipped(parts))
    with pytest.raises(InputError, match="more than 100,000 chunks"):
        store.import_features(tmp_path / "S1.zarr.zip", **INTO)


def test_a_zipped_zarr_without_tiles_is_named(store, tmp_path):
    (tmp_path / "S1.zarr.zip").write_bytes(zipped({".zgroup": b"{}"}))
    with pytest.raises(InputError, match="no `shapes` folder"):
        store.import_features(tmp_path / "S1.zarr.zip", **INTO)
