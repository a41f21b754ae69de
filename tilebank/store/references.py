"""A model's vectors for fixed, synthetic inputs. A recipe names the weights; these tell when the code has changed."""

import base64
import math
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
from numpy.typing import NDArray

from tilebank.errors import ConflictError, StoreError
from tilebank.store.records import Reference

LIBRARIES = ("tilebank", "torch", "timm", "transformers")
MAX_COLUMNS = 2048  # of a wider model, evenly spread ones are kept
# Each value may differ by this share of its own size and of the vector's usual size: two steps of float16.
TOLERANCE = 2**-9


def reference_of(model: str, vectors: NDArray | None) -> Reference | None:
    """The record of what an encoder gave here, if it gave anything."""
    if vectors is None:
        return None
    with np.errstate(over="ignore"):
        step = math.ceil(vectors.shape[1] / MAX_COLUMNS)
        kept = vectors[:, ::step].astype("<f2")
    return Reference(model, [base64.b64encode(row.tobytes()).decode() for row in kept], _libraries())


def require_repeated(held: Reference, given: Reference) -> None:
    """Refuse an encoder that gives other vectors than those that its model keeps."""
    old, new = _vectors(held), _vectors(given)
    if old.shape != new.shape:
        raise _invalid(held)
    usual = np.sqrt(np.mean(old**2, axis=1, keepdims=True))
    if (np.abs(new - old) <= TOLERANCE * (np.abs(old) + usual)).all():
        return
    changes = [
        f"{name} {held.libraries[name]}, now {now}"
        for name, now in given.libraries.items()
        if held.libraries.get(name, now) != now
    ]
    cause = f"They were made with {'; '.join(changes)}." if changes else "Its code must have changed."
    raise ConflictError(
        f"The encoder does not repeat the vectors that the model {held.model!r} keeps for a few drawn inputs: with the "
        f"same weights, they differ by {difference(old, new).max():.1%}. {cause} Go back to that code, or use another "
        "name."
    )


def difference(stored: NDArray, again: NDArray) -> NDArray[np.float64]:
    """For each row, how far the two vectors are apart, as a share of the longer one's length."""
    stored = stored.astype(np.float64)
    again = again.astype(np.float64)
    lengths = np.maximum(np.linalg.norm(stored, axis=1), np.linalg.norm(again, axis=1))
    return np.linalg.norm(again - stored, axis=1) / np.maximum(lengths, np.finfo(np.float64).tiny)


@cache
def _libraries() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _vectors(reference: Reference) -> NDArray[np.float64]:
    try:
        rows = np.stack([np.frombuffer(base64.b64decode(row), "<f2") for row in reference.vectors])
    except (TypeError, ValueError):
        raise _invalid(reference) from None
    return np.nan_to_num(rows, posinf=0, neginf=0).astype(np.float64)


def _invalid(reference: Reference) -> StoreError:
    return StoreError(f"The ledger holds invalid reference vectors for {reference.model!r}. Get a fresh copy.")
