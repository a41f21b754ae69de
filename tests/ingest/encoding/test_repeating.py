"""An encoder whose code has changed never adds to the vectors that the old code made."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import xxhash

import tilebank
from tests.ingest.patches.sets import write_patches
from tests.ingest.readers.drawn_formats import frames_of, item, padded, write_dicom, write_tiff
from tests.ingest.service.tools import contents, ingest, make_slides, states, stored
from tests.ingest.slides import make_slide, save
from tests.ingest.tiles.test_sparse_tissue import KEPT
from tests.models.makers import Apply, stub
from tilebank.demo.synthetic import draw_tissue
from tilebank.errors import ConflictError, StoreError
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.misread import LEVELS_CHECKED
from tilebank.ingest.service.results import NO_TISSUE, SlideResult, record
from tilebank.models import SlideEncoder
from tilebank.models.drawn import drawn_bag, drawn_tiles
from tilebank.store.records import Deleted, Outcome, Reference, Slide, Vectors
from tilebank.store.references import reference_of, require_repeated

OLD = stub(lambda images: images.mean((2, 3)))
NEW = stub(lambda images: images.pow(1.2).mean((2, 3)))
HASHES = ["a4d7695dee834359", "ec19b8f091cde2f4", "ac03d72b9f858e5e"]


def as_released(store):
    """Take away what release 0.2.0 did not write."""

    def change(snapshot):
        def without(values):
            return {name: value for name, value in values.items() if name != LEVELS_CHECKED}

        yield from map(Deleted, snapshot.find(Reference))
        yield from (replace(slide, details=without(slide.details)) for slide in snapshot.find(Slide))
        yield from (replace(outcome, details=without(outcome.details)) for outcome in snapshot.find(Outcome))
        yield from (replace(vectors, provenance=without(vectors.provenance)) for vectors in snapshot.find(Vectors))

    store.bank.commit(change, "ingest")


@pytest.fixture
def slides(store, tmp_path):
    """Two slides, of which the first is stored."""
    folder = make_slides(tmp_path / "in", "ab")
    ingest(store, folder / "a.tif", models=[OLD])
    return folder


def test_the_drawn_inputs_never_change():
    assert [xxhash.xxh3_64_hexdigest(array.tobytes()) for array in (drawn_tiles(280), *drawn_bag(768))] == HASHES


def test_rounding_passes_and_a_small_change_of_code_does_not():
    rng = np.random.default_rng(0)
    for width in (3, 768, 5000):
        vectors = rng.normal(size=(3, width)) * rng.choice([1e-2, 1, 300])
        held = reference_of("m", vectors)
        require_repeated(held, reference_of("m", vectors + 1e-4 * vectors.std() * rng.normal(size=vectors.shape)))
        with pytest.raises(ConflictError, match=r"differ by 1\.0%\. They were made with timm 0\.1, now "):
            require_repeated(replace(held, libraries={"timm": "0.1"}), reference_of("m", vectors * 1.01))
    with pytest.raises(StoreError, match="invalid reference"):
        require_repeated(replace(held, vectors=["?a"]), held)


@pytest.mark.parametrize("options", [{}, {"dry_run": True}, {"cohort": "d"}, {"tile_um": 128}, {"replace": True}])
def test_changed_code_is_refused_before_anything_is_written(store, slides, options):
    version = store.bank.snapshot.version
    with pytest.raises(ConflictError, match="does not repeat the vectors that the model 'stub' keeps"):
        ingest(store, slides, models=[NEW], **options)
    assert store.refresh().bank.snapshot.version == version
    assert states(ingest(store, slides, models=[OLD])) == {"a": "already stored", "b": "stored"}


def test_changed_code_is_refused_for_patches_searches_and_a_worker_of_its_own(store, slides, tmp_path, monkeypatch):
    write_patches(tmp_path / "set", ["a/1.png"])
    with pytest.raises(ConflictError, match="does not repeat"):
        store.ingest_patches(tmp_path / "set", cohort="p", models=[NEW])
    with pytest.raises(ConflictError, match="does not repeat"):
        store.similar(model="stub", image=tmp_path / "set/a/1.png", encoder=NEW)
    monkeypatch.setattr(
        "tilebank.ingest.service.running.require_repeatable", lambda *_: None
    )  # as on a node with other code
    assert "does not repeat" in ingest(store, slides, models=[NEW])["b"]["cause"]
    assert stored(store) == {"a"}


def test_the_reference_travels_with_a_model(store, slides, tmp_path):
    store.share(tmp_path / "share", cohort="c")
    store.share(tmp_path / "share", cohort="c")
    partner, rival = (tilebank.open(tmp_path / name, create=True) for name in ("partner", "rival"))
    partner.pull(tmp_path / "share", rename={"stub": "theirs"})
    with pytest.raises(ConflictError, match="does not repeat"):
        ingest(partner, slides, models=[replace(NEW, name="theirs")], cohort="d")
    ingest(rival, slides / "b.tif", models=[NEW], cohort="d")
    with pytest.raises(ConflictError, match=r"does not repeat.*--rename stub=NEW"):
        rival.pull(tmp_path / "share")
    assert stored(rival) == {"b"}


@pytest.mark.parametrize("moved", [False, True])
def test_a_released_model_is_checked_on_its_own_tiles(store, slides, moved):
    as_released(store)
    if moved:
        slides = slides.rename(slides.with_name("elsewhere"))
    with pytest.raises(ConflictError, match="those of slide a differ by"):
        ingest(store, slides if moved else slides / "b.tif", models=[NEW])
    assert states(ingest(store, slides, models=[OLD])) == {"a": "already stored", "b": "stored"}
    assert store.bank.snapshot.get(Reference, "stub")


def test_a_released_model_whose_slides_are_gone_or_changed_goes_on_and_says_so(store, slides, caplog):
    as_released(store)
    make_slide(slides / "a.tif", seed=9, nuclei=100)
    assert states(ingest(store, slides / "b.tif", models=[OLD])) == {"b": "stored"}
    assert "None of the slides of stub can be reached" in caplog.text


@pytest.mark.parametrize("released", [False, True])
def test_a_slide_encoder_is_held_to_its_vectors_too(store, slides, released):
    class Pool(Apply):
        def forward(self, vectors, positions):
            return self.function(vectors), None

    def reader(function):
        return SlideEncoder(name="pooled", reads=["stub"], build=lambda: Pool(function))

    ingest(store, [], models=[reader(lambda vectors: vectors.mean(0))])
    if released:
        as_released(store)
    with pytest.raises(ConflictError, match="does not repeat"):
        ingest(store, slides, models=[OLD, reader(lambda vectors: torch.tanh(vectors).mean(0))])
    assert states(ingest(store, [], models=[reader(lambda vectors: vectors.mean(0))]))["b"] == "stored"


def test_a_released_slide_with_padded_levels_is_stored_anew_only_when_asked(store, tmp_path):
    image = draw_tissue(2200, 2200, 0.25, 0, margin=0.1)
    (tmp_path / "in").mkdir()
    write_tiff(tmp_path / "in/padded.tif", [image, padded(image[::4, ::4])], [0.25, 1.0])
    write_tiff(tmp_path / "in/sound.tif", [image[::-1], image[::-1][::4, ::4]], [0.25, 1.0])
    ingest(store, tmp_path / "in", models=["mean_rgb", OLD])
    right = contents(store)
    partner = tilebank.open(tmp_path / "partner", create=True)
    partner.pull(store.bank.location)
    assert set(states(ingest(partner, tmp_path / "in")).values()) == {"already stored"}

    as_released(store)
    rows = ingest(store, tmp_path / "in")
    assert states(rows) == {"padded": "failed", "sound": "already stored"}
    assert "wrong places" in rows["padded"]["cause"]
    assert contents(store) == right
    assert states(ingest(store, tmp_path / "in", replace=True)) == {"padded": "stored", "sound": "already stored"}
    assert right.keys() - contents(store).keys() == {("c", "padded", "256um-224px", "stub")}
    assert set(states(ingest(store, tmp_path / "in")).values()) == {"already stored"}


def test_a_released_slide_stays_if_no_tile_or_thumbnail_came_from_its_wrong_level(store, tmp_path):
    image = draw_tissue(1024, 1024, 1, 0, margin=0.1)
    path = write_tiff(tmp_path / "a.tif", [image, image[::8, ::8], padded(image[::100, ::100], 16)], [1, 8, 100])
    ingest(store, path)
    as_released(store)
    assert states(ingest(store, path, models=[OLD])) == {"a": "stored"}


def test_a_released_slide_of_another_optical_path_gains_no_model(store, tmp_path):
    image = draw_tissue(512, 512, 1, 0, margin=0)
    paths = [item(), item(IlluminationTypeCodeSequence=[item(CodeValue="111744")])]
    frames = [*frames_of(255 - image).values(), *frames_of(image).values()]
    path = write_dicom(tmp_path / "in/a.dcm", image, 1, frames, OpticalPathSequence=paths)
    single = write_dicom(tmp_path / "single/b.dcm", image, 1, OpticalPathSequence=paths)
    ingest(store, [path, single], background="stamp")
    as_released(store)
    rows = ingest(store, [path, single], models=[OLD], background="stamp")
    assert "optical path" in rows["a"]["cause"] and rows["b"]["state"] == "stored"
    assert states(ingest(store, path, models=[OLD], background="stamp", replace=True)) == {"a": "stored"}


def test_a_smear_that_the_release_called_bare_is_looked_at_again(store, tmp_path):
    path = save(tmp_path / "smear.tif", KEPT["lymphocytes"]())
    slide = Slide("c", "smear", "smear", True, str(path), fingerprint=SlideFile.of(path).fingerprint())
    record(store.bank, [SlideResult(slide, NO_TISSUE, 0, "No tile holds tissue.", {"mpp": 1.0}, "256um-224px")])
    assert states(ingest(store, path)) == {"smear": "stored"}


def test_a_second_file_with_a_stored_name_is_refused_with_both_paths(store, slides, tmp_path):
    (tmp_path / "other").mkdir()
    second = shutil.copy(slides / "b.tif", tmp_path / "other/a.tif")
    cause = ingest(store, second, models=[OLD])["a"]["cause"]
    assert str(slides / "a.tif") in cause
    assert str(second) in cause
