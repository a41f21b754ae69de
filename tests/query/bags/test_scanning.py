import numpy as np
import pytest

from tilebank.errors import MissingDataError
from tilebank.query.bags import scanning


def test_every_finite_half_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    assert scanning.widen(halves, np.empty(len(halves), np.float32)).tobytes() == halves.astype(np.float32).tobytes()


@pytest.mark.parametrize("models", ["a", "b", "b+a"])
def test_blocks_give_a_slides_vectors_and_damage_is_refused(store, monkeypatch, models):
    monkeypatch.setattr(scanning, "BLOCK_VALUES", 5000)
    random, xy = np.random.default_rng(0), [[256.0 * n, 0] for n in range(700)]
    held = {"a": random.normal(size=(700, 64)).astype("f2"), "b": random.normal(size=(700, 48)).astype("f4")}
    for model, vectors in held.items():
        store.add(cohort="c", patient_id="p", slide_id="s", model=model, vectors=vectors, xy=xy, tile_um=256)
    [slide] = store.cohort("c").tiles(models).pieces
    expected, some = np.hstack([held[model] for model in models.split("+")]), np.arange(3, 700, 4)
    np.testing.assert_array_equal(scanning.map_tiles(slide, np.copy), expected)
    np.testing.assert_array_equal(scanning.map_tiles(slide.only(some), np.copy), expected[some])

    with open(slide.vectors[-1].ref.uri, "r+b") as file:  # noqa: PTH123
        file.seek(50_000)
        file.write(b"\xff" * 8)
    with pytest.raises(MissingDataError, match="c/s is damaged"):
        list(scanning.in_threads(lambda each: scanning.map_tiles(each, np.copy), [slide]))
