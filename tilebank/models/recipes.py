"""What identifies an encoder's vectors. Finding out takes a load, so the answer is kept per weights file."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from tilebank.errors import EncoderError
from tilebank.models import weights
from tilebank.models.encoder import Encoder, EncoderRecord
from tilebank.output.files import replacing

VERSION = 1  # of what `Facts` mean
# The hash of the weights, and the pooling and width of each output.
Facts = tuple[str, list[tuple[str, int]]]


def facts(record: EncoderRecord, measure: Callable[[], Facts]) -> Facts:
    """The hash of a record's weights and its outputs, from `measure()` or the cache of what it gave for these files."""
    if record.build or not record.weights:
        return measure()
    files = [(str(path), path.stat()) for path in weights.parts(weights.fetch(record))]
    stamps = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in files]
    key = _hash([VERSION, vars(record) | {"name": ""}, stamps, weights.config(record)])
    path = weights.cache_folder() / "recipes" / f"{key}.json"
    with suppress(OSError, ValueError):
        digest, outputs = json.loads(path.read_bytes())
        return digest, outputs
    found = measure()
    with suppress(OSError), replacing(path) as part:  # a read-only home only costs time
        part.write_text(json.dumps(found))
    return found


def recipe(record: EncoderRecord, digest: str, pooling: str, dim: int, **more: Any) -> dict[str, Any]:
    """Everything that identifies one output's vectors. `digest` is the hash of the weights."""
    config = {key: value for key, value in weights.config(record).items() if key != "transformers_version"}
    return declared(record) | {
        "weights": digest,
        **({"config": _hash(config)} if config else {}),
        **({"code": record.revision} if record.remote_code else {}),
        "pooling": pooling,
        "dim": dim,
        "dtype": "float16",
        **more,
    }


def declared(record: EncoderRecord) -> dict[str, Any]:
    """The part of a recipe that can be told without the weights."""
    fields = {"architecture": record.architecture or record.loader, "arguments": record.arguments}
    if isinstance(record, Encoder):
        fields |= record.preprocessing
    return dict(json.loads(json.dumps(fields, default=_name)))


def require_dim(record: EncoderRecord, dim: int) -> None:
    """Refuse an encoder whose vectors have another width than its record declares."""
    if record.dim not in (None, dim):
        raise EncoderError(f"{record.name} declares dim = {record.dim} but gives {dim} numbers. Correct its record.")


def _name(value: Any) -> str:
    """A class or function by its name, since its repr may hold an address."""
    return str(getattr(value, "__qualname__", value))


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=_name, sort_keys=True).encode())
