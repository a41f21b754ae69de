"""Runs one slide encoder over slides' tile vectors. torch loads only when its network does."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tilebank.errors import EncoderError, SlideError
from tilebank.models import catalogue, recipes, weights
from tilebank.models.drawn import drawn_bag
from tilebank.models.encoder import MEAN_TOKEN, Encoder, Output, SlideEncoder
from tilebank.models.tile.runner import Encoded, Runner

# What is known of a stored model: its width and its recipe.
Input = tuple[int, Mapping[str, Any]]
LATENTS = "latents"
# An import has no recipe, so a slide encoder's recipe holds {} for it. In stores of 0.2.0 that can stand for
# chief_ctranspath or conch, so their twins go by name.
NAMED_IMPORTS = ("ctranspath", "conch_224")


def require_inputs(encoder: SlideEncoder, models: Mapping[str, Input]) -> None:
    """Refuse to go on unless the models that it reads are among these, and come from the right tile encoder."""
    if not encoder.reads:
        raise EncoderError(f"Say which stored model {encoder.origin} reads: --model {encoder.origin}:MODEL.")
    if missing := [name for name in encoder.reads if name not in models]:
        options = list(dict.fromkeys(f"--model {name.removesuffix('_mean')}" for name in missing))
        if any(name.endswith("_mean") for name in missing):
            options.append("--mean-token")
        instead = f"name stored ones with --model {encoder.origin}:MODEL"
        if missing == [encoder.reads[0]] and (other := _stand_in(encoder, models)):
            spec = f"{encoder.name}={encoder.origin}:{'+'.join([other, *encoder.reads[1:]])}"
            instead = f"let it read {other} with --model {spec}"
        raise EncoderError(
            f"{encoder.origin} reads tile vectors of {'+'.join(encoder.reads)}, and there are none of {missing[0]}."
            f" Add {' '.join(options)}, or {instead}."
        )
    wanted = "+".join(encoder.expects)
    if len(encoder.reads) == 1 < len(encoder.expects) and "architecture" not in models[encoder.reads[0]][1]:
        joined = sum(_tile_encoder(name).dim or 0 for name in encoder.expects)
        if models[encoder.reads[0]][0] == joined:  # other tools store class and mean token as one vector
            return
    if encoder.expects and len(encoder.reads) != len(encoder.expects):
        raise EncoderError(f"{encoder.origin} was trained on {wanted}. Name a stored model for each.")
    for name, expected in zip(encoder.reads, encoder.expects, strict=False):
        if difference := _misfit(encoder, name, models[name], expected):
            raise EncoderError(
                f"{encoder.origin} was trained on {wanted}, but {name} differs from {expected} in its {difference}."
                f" Ingest {expected.removesuffix('_mean')} and let it read that."
            )


def _misfit(encoder: SlideEncoder, name: str, model: Input, expected: str) -> str | None:
    """How a stored model differs from the expected one, unless it is another that the encoder takes in its place."""
    difference = _difference(name, *model, expected)
    if difference and expected == encoder.expects[0]:
        return difference if all(_difference(name, *model, other) for other in encoder.also_takes) else None
    return difference


def _stand_in(encoder: SlideEncoder, models: Mapping[str, Input]) -> str | None:
    """A stored model, under a name of the catalogue, that could be the first that the encoder reads."""
    if not encoder.expects:
        return None
    names = sorted(models.keys() & catalogue.builtin().keys())
    return next((name for name in names if not _misfit(encoder, name, models[name], encoder.expects[0])), None)


def _tile_encoder(output: str) -> Encoder:
    return catalogue.resolve_all(output.removesuffix("_mean"))[0][0]


def _difference(name: str, dim: int, recipe: Mapping[str, Any], expected: str) -> str | None:
    """What sets a stored model apart from the expected output of the catalogue, or None if nothing does."""
    encoder = _tile_encoder(expected)
    builtin = catalogue.builtin()
    if dim != encoder.dim:
        return "width"
    if "architecture" not in recipe:  # imported vectors, of which only the name says more
        return _difference_in_name(name, expected)
    if recipe.get("pooling", "").startswith(MEAN_TOKEN) != expected.endswith("_mean"):
        return "pooling"
    known = recipes.declared(encoder)
    if weights.locate(encoder):
        known["weights"] = Runner([encoder]).outputs[encoder.name].recipe["weights"]
    elif name != expected and sum(recipes.declared(other) == known for other in builtin.values()) > 1:
        return "name, and only their weights could tell them apart"  # such as the two CTransPaths
    return next((key for key, value in known.items() if recipe.get(key) != value), None)


def _difference_in_name(name: str, expected: str) -> str | None:
    """How an imported model differs from the expected one, going by its name.

    Other tools call both CTransPaths `ctranspath`, and CONCH at any size `conch`, so only the network counts.
    """
    named = catalogue.builtin().get(name.removesuffix("_mean"))
    wanted = _tile_encoder(expected)
    if named is None:
        return None
    if (named.architecture, named.loader, named.arguments) != (wanted.architecture, wanted.loader, wanted.arguments):
        return "encoder"
    return "pooling" if name.endswith("_mean") != expected.endswith("_mean") else None


def _identity(encoder: SlideEncoder, name: str, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """What a slide encoder's recipe holds of a model that it reads."""
    return {"imported": name} if encoder.expects and not recipe and name in NAMED_IMPORTS else dict(recipe)


class SlideRunner:
    """Runs one slide encoder. `outputs` holds the slide vector, and then any encoded tiles or latents."""

    def __init__(self, encoder: SlideEncoder, models: Mapping[str, Input], device: str | None = None) -> None:
        require_inputs(encoder, models)
        self.encoder, self._device = encoder, device
        self._width = sum(models[name][0] for name in encoder.reads)
        tiles = [_identity(encoder, name, models[name][1]) for name in encoder.reads]
        digest, outputs = recipes.facts(encoder, self._measure)
        recipes.require_dim(encoder, outputs[0][1])
        self.has_latents = outputs[-1][0] == LATENTS
        self.outputs = [
            Output(
                encoder.name + suffix,
                dim,
                recipes.recipe(encoder, digest, pooling, dim, tiles=tiles),
                encoder.licence,
                encoder.origin,
            )
            for suffix, (pooling, dim) in zip(("", "_tiles"), outputs, strict=False)
        ]

    def encode(self, vectors: np.ndarray, positions: np.ndarray) -> list[Encoded]:
        """A result per output, from (n, dim) tile vectors and their (n, 2) x and y, counted in tile edges."""
        if self.encoder.loader == "mean":
            device, arrays = "cpu", [vectors.mean(0, dtype=np.float64, keepdims=True)]
        else:
            device, arrays = self._run(vectors, positions)
        if not all(np.abs(array).max() <= np.finfo(np.float16).max for array in arrays):
            raise SlideError(f"{self.encoder.name} gave values that are not finite in float16. Check its input.")
        return [Encoded(array.astype(np.float16), {"device": device, "precision": "float32"}) for array in arrays]

    def choose(self, vectors: np.ndarray) -> np.ndarray:
        """The rows that an encoder which `chooses_tiles` takes, by its first model. The CPU repeats them."""
        import torch

        with torch.no_grad():
            return np.sort(self._loaded[0].cpu().choose(torch.tensor(vectors, dtype=torch.float32)).numpy())

    @cached_property
    def references(self) -> list[np.ndarray | None]:
        """For each output, its first vectors for the drawn bag, or None if there is no network."""
        if self.encoder.loader == "mean":
            return [None]
        return [array[:2] for array in self._run(*drawn_bag(self._width), device_name="cpu")[1]]

    @cached_property
    def _loaded(self) -> tuple[Any, str]:
        from tilebank.models.slide.networks import LOADERS
        from tilebank.models.tile.loaders import load_module

        return load_module(self.encoder, LOADERS)

    def _measure(self) -> recipes.Facts:
        if self.encoder.loader == "mean":
            return "none", [("mean of the tiles", self._width)]
        _, (vector, *rows) = self._run(np.ones((3, self._width), np.float32), np.eye(3, 2))
        more = [("encoded tiles" if len(tiles) == 3 else LATENTS, tiles.shape[1]) for tiles in rows]
        return self._loaded[1], [("slide", vector.shape[1]), *more]

    def _run(self, *arrays: np.ndarray, device_name: str | None = None) -> tuple[str, list[np.ndarray]]:
        import torch

        from tilebank.models.devices import choose_device, is_out_of_memory

        for device in dict.fromkeys([choose_device(device_name or self._device), torch.device("cpu")]):
            try:
                network = self._loaded[0].to(device)
                with torch.no_grad():
                    vector, tiles = network(*(torch.tensor(a, dtype=torch.float32, device=device) for a in arrays))
                return device.type, [part.cpu().numpy() for part in (vector[None], tiles) if part is not None]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise EncoderError(f"{self.encoder.name} cannot encode these vectors: {error}.") from error
        raise SlideError(f"{self.encoder.name} ran out of memory on {len(arrays[0]):,} tiles. Use larger tiles.")
