"""`--encoder` with `--slides` proves which encoder made the files."""

import h5py
import numpy as np
import pytest
import tifffile

from tests.ingest.importers.test_import import resnet, write_h5  # noqa: F401
from tilebank.errors import ConflictError, InputError
from tilebank.store.records import Vectors

INTO = {"cohort": "c", "model": "m"}
PLACES = np.array([(x, y) for y in range(3) for x in range(4)]) * 64


def makers(store):
    found = store.bank.refresh().find(Vectors)
    return {(vectors.provenance["encoder"], "proven" in vectors.provenance) for vectors in found}


@pytest.fixture
def drawn(tmp_path):
    """Draw a slide of plain squares, and write their colours, which is what `mean_rgb` gives, as its features."""

    def draw(name, change=lambda colours: colours, **more):
        colours = np.random.default_rng(list(name.encode())).integers(0, 256, (3, 4, 3), np.uint8)
        (tmp_path / "slides").mkdir(exist_ok=True)
        pixels = colours.repeat(64, 0).repeat(64, 1)
        tifffile.imwrite(
            tmp_path / f"slides/{name}.tif", pixels, tile=(64, 64), resolution=(1e4, 1e4), resolutionunit="CENTIMETER"
        )
        vectors = change(colours.reshape(-1, 3) / 255).astype("f4")
        return write_h5(tmp_path / f"features/{name}.h5", vectors, PLACES, **more)

    draw.proof = {"encoder": "mean_rgb", "slides": tmp_path / "slides"}
    return draw


@pytest.mark.usefixtures("resnet")
@pytest.mark.parametrize("tool", ["clam_current", "stamp1_cached"])
def test_real_files_prove_their_encoder(store, data, caplog, tool):
    slides = data / "slides/CMU-1-Small-Region.svs"
    store.import_features(data / "features" / tool, **INTO, encoder="resnet18", slides=slides)
    assert "resnet18 is proven on 1" in caplog.text and "median cosine is 0.9" in caplog.text
    assert makers(store) == {("resnet18", True)}


def test_the_same_network_with_other_weights_is_refused(store, data, tmp_path, resnet):  # noqa: F811
    import torch

    weights = resnet.state_dict()
    weights["conv1.weight"] = weights["conv1.weight"].flip(1)  # as if it had been trained on BGR
    torch.save(weights, tmp_path / "other.pt")
    options = {"encoder": f"resnet18@{tmp_path / 'other.pt'}", "slides": data / "slides/CMU-1-Small-Region.svs"}
    with pytest.raises(ConflictError, match=r"did not make .* median cosine of 0\.\d{3}"):
        store.import_features(data / "features/trident", **INTO, **options)
    assert not makers(store)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda colours: colours[:, ::-1], "median cosine of"),
        (lambda colours: colours[::-1], "median cosine of"),
        (lambda colours: colours * 255, "scaled by 25"),
        (lambda colours: colours[:, :2], "gives 3 values, not 2"),
    ],
)
def test_one_slide_of_another_encoder_stops_all(store, drawn, change, message):
    drawn("a")
    with pytest.raises(ConflictError, match=rf"did not make .*b\.h5.*{message}"):
        store.import_features(drawn("b", change).parent, **INTO, **drawn.proof)
    assert not makers(store)


def test_files_without_positions_cannot_be_proven(store, drawn, caplog):
    with h5py.File(path := drawn("a"), "a") as file:
        del file["coords"]
    with pytest.raises(InputError, match=r"without the positions .* cannot be proven"):
        store.import_features(path, **INTO, **drawn.proof)
    assert not makers(store)


def test_files_that_name_an_unknown_encoder_are_still_chosen_by_it(store, drawn, caplog):
    drawn("a", root={"extractor": "ours"})
    folder = drawn("b", root={"extractor": "theirs"}).parent
    store.import_features(folder, **INTO, **drawn.proof | {"encoder": "ours"})
    assert "not proven" in caplog.text and makers(store) == {("ours", False)}


def test_proven_vectors_mix_with_no_unknown_ones(store, drawn):
    first, second = drawn("a"), drawn("b")
    store.import_features(first, **INTO)
    with pytest.raises(ConflictError, match="has an unknown encoder"):
        store.import_features(second, **INTO, **drawn.proof)
    store.import_features(first, **INTO, **drawn.proof)
    assert makers(store) == {("mean_rgb", True)}
    with pytest.raises(ConflictError, match="has the proven encoder mean_rgb"):
        store.import_features(second, **INTO, mpp=1)
    assert store.import_features(first.parent, **INTO, **drawn.proof)["state"].to_list() == ["unchanged", "imported"]


def test_a_proof_does_not_vouch_for_other_vectors_of_the_same_slide(store, drawn):
    store.import_features(drawn("a", lambda colours: 1 - colours), **INTO, mpp=1)
    drawn("a")
    folder = drawn("b").parent
    with pytest.raises(ConflictError, match="has an unknown encoder"):
        store.import_features(folder, **INTO, **drawn.proof)
    store.import_features(folder, **INTO, **drawn.proof, replace=True)
    assert makers(store) == {("mean_rgb", True)}
