"""Any feature file is imported or gets a named error."""

import gzip
import io
import json
import re
import shutil
from contextlib import suppress

import h5py
import numpy as np
import polars as pl
import pytest

from tests.fuzzing import mutated, rounds
from tests.ingest.importers.test_import import TRIDENT, noise, write_h5
from tests.ingest.tables.test_packed import tarred, zipped
from tilebank import TilebankError
from tilebank.api import Store
from tilebank.ingest.importers.formats import hdf5_text

ODD = [0, -1, 1e300, float("nan"), "", "um", "slide", "patient", "[1]", '{"tile_um": "a"}', [1, 2], 2**62]
ATTRIBUTES = [*TRIDENT, "tile_size_um", "tile_size_px", "unit", "feat_type", "extractor", "encoder", "tilebank"]
ATTRIBUTES += ["downsample", "level0_width", "level0_height", "overlap", "name"]
PLACES = np.array([(x, y) for y in range(2) for x in range(3)]) * 224


def drawn_array(rng, usual=None):
    if rng.random() < 0.7:
        return np.random.default_rng(rng.getrandbits(32)).random((6, 4), "f4") if usual is None else usual
    shape = rng.choice(((), (0,), (4,), (6,), (0, 4), (6, 0), (1, 4), (6, 2), (6, 4), (1, 6, 4), (2, 3, 4)))
    return np.full(shape, rng.choice((0, 1, 7))).astype(rng.choice(("f2", ">f4", "f8", "i8", "u1", "?", "c8", "S3")))


def drawn_ids(rng):
    return rng.choices(("S1", "S2", "a/b.svs", "", " ", "é", "..", "=1", "NA"), k=rng.choice((0, 1, 2, 6)))


def as_h5(rng):
    with h5py.File(content := io.BytesIO(), "w") as file:
        vectors = drawn_array(rng)
        layout = rng.choice(({}, {"chunks": True}, {"compression": "gzip"})) if vectors.ndim and vectors.size else {}
        nodes = [
            file,
            file.create_dataset(rng.choice(("feats", "features")), data=vectors, **layout),
        ]
        for name in rng.choice((["coords"], ["coords"], ["coords", "augmented"], ["coords_patching"], ["ids"], [])):
            nodes.append(file.create_dataset(name, data=drawn_array(rng, PLACES)))
        nodes[-1].attrs.update(rng.choice(({}, TRIDENT)))
        for name in rng.sample(ATTRIBUTES, rng.randint(0, 3)):
            rng.choice(nodes).attrs[name] = rng.choice([*ODD, 256])
    return {"S1.h5": content.getvalue()}


def as_pt(rng):
    import torch

    tensor = torch.rand(rng.choice(((6, 4), (6, 4), (4,), (), (0, 4), (1, 6, 4))), generator=torch.Generator())
    tensor = rng.choice((tensor, tensor, tensor.bfloat16(), tensor.to_sparse(), tensor.long(), tensor.to("meta")))
    kinds = [tensor, tensor, {"features": tensor, "ids": rng.choice([drawn_ids(rng), tensor, *ODD])}]
    kinds += [(tensor, drawn_ids(rng)), rng.choice(ODD)]
    torch.save(rng.choice(kinds), content := io.BytesIO(), _use_new_zipfile_serialization=rng.random() < 0.7)
    return {"S1.pt": content.getvalue()}


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def as_npy(rng):
    ids = drawn_ids(rng)
    lists = [{"ids.npy": npy(drawn_array(rng, ids))}, {rng.choice(("ids.txt", "ids.csv")): "\n".join(ids).encode()}]
    return {"S1.npy": npy(drawn_array(rng))} | rng.choice([*lists, {}])


def as_npz(rng):
    parts = {"features.npy": npy(drawn_array(rng))} | rng.choice(({}, {"ids.npy": npy(drawn_ids(rng))}))
    return {"S1.npz": zipped(damaged(parts, rng), rng.choice((0, 8)))}


def as_parquet(rng):
    own = {"layout": rng.choice(("tiles", "tiles", "slide", "unplaced")), "tiling": "t", "tile_um": 256}
    own |= {name: rng.choice(ODD) for name in rng.sample([*own, "name", "rule", "mpp"], rng.randint(0, 1))}
    vectors = rng.choices(([1.0, 2.0], [3.0, None], [4.0], [], None), (30, 1, 1, 1, 1), k=6)
    frame = pl.DataFrame({"x": PLACES[:, 0], "y": PLACES[:, 1], "id": list("abcdef"), "m": vectors})
    metadata = rng.choice(({"tilebank": json.dumps(own)}, None))
    frame.write_parquet(content := io.BytesIO(), compression=rng.choice(("uncompressed", "zstd")), metadata=metadata)
    return {"S1.parquet": content.getvalue()}


def zarr_array(name, array, rng):
    stated = {"zarr_format": 2, "shape": array.shape, "chunks": array.shape, "dtype": array.dtype.str, "order": "C"}
    stated |= {"compressor": None, "filters": None, "fill_value": 0}
    if rng.random() < 0.15:
        stated[rng.choice(("shape", "chunks"))] = [rng.choice((0, 1, 10**7, 2**40))] * array.ndim
    return {f"{name}/.zarray": json.dumps(stated).encode(), f"{name}/{'.'.join('0' * array.ndim)}": array.tobytes()}


def as_zarr(rng):
    spec = {"width": 224, "mpp": 0.5, "base_downsample": 1}
    spec |= {name: rng.choice(ODD) for name in rng.sample(list(spec), rng.choice((0, 0, 1)))}
    corners = PLACES[:, None] + 224.0 * np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
    squares = pl.DataFrame({"tile_id": range(6), "geometry": [bytes(13) + square.tobytes() for square in corners]})
    squares.write_parquet(shapes := io.BytesIO())
    groups = ("", "tables/", "tables/m_tiles/", "tables/m_tiles/obs/")
    parts = {f"{group}.zgroup": b'{"zarr_format": 2}' for group in groups} | {
        ".zattrs": json.dumps({"slide_properties": {"mpp": 0.5}, "tile_spec": {"tiles": spec}}).encode(),
        "tables/m_tiles/.zattrs": b'{"region": "tiles"}',
        "shapes/": b"",
        "shapes/tiles/shapes.parquet": shapes.getvalue(),
    }
    parts |= zarr_array("tables/m_tiles/X", drawn_array(rng), rng)
    parts |= zarr_array("tables/m_tiles/obs/tile_id", np.arange(6), rng)
    return {"S1.zarr.zip": zipped(damaged(parts, rng), 0)}


def as_archive(rng):
    folder = rng.choice(("", "a/", "a/", "/", "../", "a\\", "é/./", "S1.npy/", "a" * 300 + "/"))
    files = {folder + name: content for name, content in rng.choice((as_npy, as_npz))(rng).items()}
    packed = {"a.zip": zipped(files, rng.choice((0, 8, 12, 14))), "a.tar": tarred(files)[:4096]}
    packed["a.tar.gz"] = gzip.compress(rng.choice((tarred(files), mutated(tarred(files), rng, 1500))), mtime=0)
    return dict([rng.choice(list(packed.items()))])


def damaged(files, rng):
    name = rng.choice(list(files))
    return files | {name: mutated(files[name], rng)} if rng.random() < 0.5 else files


@pytest.mark.filterwarnings("ignore")  # the libraries remark on damaged files
def test_any_feature_file_is_imported_or_gets_a_named_error(tmp_path):
    draws, imported, folder = (as_h5, as_pt, as_npy, as_npz, as_parquet, as_zarr, as_archive), set(), tmp_path / "in"
    for seed, rng in rounds(150):
        draw = draws[seed % len(draws)]
        for old in folder, tmp_path / "s.bank":
            shutil.rmtree(old, ignore_errors=True)
        folder.mkdir()
        for name, content in damaged(draw(rng), rng).items():
            (folder / name).write_bytes(content)
        (tmp_path / "seed").write_text(str(seed))  # tells which it was, should the process die
        store = Store(tmp_path / "s.bank", create="later")
        with suppress(TilebankError):
            if len(store.import_features(folder, cohort="c", model="m", mpp=rng.choice((None, 0.25)))):
                imported.add(draw)
    assert imported == set(draws)


@pytest.mark.parametrize("damage", ["type", "heap"])
def test_text_that_would_crash_or_hang_hdf5_costs_only_its_file(store, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(hdf5_text, "SILENT_SECONDS", 2)
    write_h5(tmp_path / "in/good.h5", noise(), root={"extractor": "uni"})
    data = bytearray((tmp_path / "in/good.h5").read_bytes())
    if damage == "type":  # a kind of variable length that does not exist
        data[data.index(b"\x19\x01", data.index(b"extractor")) + 1] = 0x0F
    else:  # an empty entry, which the heap's reader never steps over
        first = data.index(b"GCOL") + 16
        data[first : first + 16] = bytes(16)
    (tmp_path / "in/bad.h5").write_bytes(data)
    with pytest.raises(TilebankError, match=r"1 file could not be imported.\n.*bad\.h5.* damaged"):
        store.import_features(tmp_path / "in", cohort="c", model="m")
    assert store.sql("select slide_id from slides").rows() == [("good",)]


def test_a_damaged_tensor_of_the_old_format_is_named(store, tmp_path):
    import torch

    torch.save(torch.ones(2, 2), content := io.BytesIO(), _use_new_zipfile_serialization=False)
    key = re.findall(rb"\d{6,}", content.getvalue())[-1]  # of its numbers, which follow the pickle
    (tmp_path / "S1.pt").write_bytes(content.getvalue().replace(key, b"0" * len(key), 1))
    with pytest.raises(TilebankError, match=r"S1\.pt: It is damaged"):
        store.import_features(tmp_path / "S1.pt", cohort="c", model="m")
