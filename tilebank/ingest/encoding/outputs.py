"""An encoder runner's outputs as the store's models."""

from collections.abc import Mapping

from tilebank.errors import ConflictError
from tilebank.models.encoder import Output
from tilebank.models.tile.runner import Encoded, Runner
from tilebank.store.records import Column, Model
from tilebank.store.references import reference_of
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import require_same
from tilebank.store.write.entries import Embedding, as_json


def require_recipes(snapshot: Snapshot, outputs: Mapping[str, Output]) -> None:
    """Refuse a name that is bound to another recipe, or that a label has, before any tile is encoded."""
    if clash := snapshot.find(Column, name=outputs.keys()):
        raise ConflictError(
            f"{clash[0].name!r} is a label in this store, so it cannot name a model. Choose another with NAME=ENCODER."
        )
    for name in outputs.keys() & snapshot.models.keys():
        require_same(snapshot.models[name], Model(name, outputs[name].dim, "float16", as_json(outputs[name].recipe)))


def embeddings(runner: Runner, encoded: Mapping[str, Encoded], rows: slice = slice(None)) -> list[Embedding]:
    """Wrap encoded vectors as the store's embeddings.

    Each carries its encoder's reference vectors, so that the commit refuses a worker whose code differs.
    """
    items = []
    for name, item in encoded.items():
        output = runner.outputs[name]
        reference = reference_of(name, runner.reference(name))
        items.append(
            Embedding(name, item.vectors[rows], output.recipe, output.licence, item.provenance, reference=reference)
        )
    return items
