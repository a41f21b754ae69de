"""Runs several tile encoders over one stream of tiles. torch loads only when a network does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilebank.errors import EncoderError, InputError, SlideError, count
from tilebank.models import recipes, weights
from tilebank.models.drawn import drawn_tiles
from tilebank.models.encoder import Encoder, Output
from tilebank.output.progress import log

if TYPE_CHECKING:
    from tilebank.models.tile.engine import EncoderEngine
    from tilebank.models.tile.networks import TileNetwork
    from tilebank.models.tile.pipeline import Pipeline


@dataclass(frozen=True)
class Encoded:
    """One output's float16 vectors, a row a tile, and how they were computed."""

    vectors: np.ndarray
    provenance: dict[str, Any]

    @classmethod
    def joined(cls, parts: "Sequence[Encoded]") -> "Encoded":
        """The rows of several calls, in order."""
        if len(parts) == 1:
            return parts[0]
        precisions = dict.fromkeys(name for part in parts for name in part.provenance["precision"].split("+") if name)
        provenance = parts[0].provenance | {"precision": "+".join(precisions)}
        return cls(np.concatenate([part.vectors for part in parts]), provenance)


class Runner:
    """Runs tile encoders over batches of tiles.

    `outputs` says what the encoders give, and `encode` computes it. Options left at None are chosen by measuring. Set
    `expected_tiles` to the size of the job, if it is known, and a long job is compiled from its start.
    """

    def __init__(
        self,
        encoders: Sequence[Encoder],
        *,
        mean_token: bool = False,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        compile: bool | None = None,
    ) -> None:
        weights.check(encoders)
        self.encoders = encoders
        self.expected_tiles = 0
        self.outputs: dict[str, Output] = {}
        self._mean_token = mean_token
        self._device = device
        self._options = (precision, batch_size, compile)
        self._columns: dict[str, tuple[Encoder, slice]] = {}
        self._networks: dict[str, tuple[TileNetwork, str]] = {}
        self._engines: dict[str, EncoderEngine] = {}
        self._drawn: dict[str, np.ndarray] = {}
        for encoder in encoders:
            self._describe(encoder)

    def encode(self, batches: Iterable[np.ndarray], names: Iterable[str] | None = None) -> dict[str, Encoded]:
        """Encode one slide's uint8 (n, height, width, 3) batches, for all outputs or the named ones.

        A batch is copied before the next is asked for. Vectors that are not finite even in float32 are a SlideError.
        """
        wanted = {name: self._columns[name] for name in (self.outputs if names is None else names)}
        engines = {e.name: self._engine(e) for e, _ in wanted.values() if not _is_mean_rgb(e)}
        colours: list[np.ndarray] = []
        stream = _checked(batches, colours if any(_is_mean_rgb(e) for e, _ in wanted.values()) else None)
        if engines:
            results = self._pipeline.run(stream, list(engines.values()), self.expected_tiles)
        for _ in stream:  # without an engine, nothing has read it yet
            pass
        encoded = {}
        for name, (encoder, columns) in wanted.items():
            parts = colours
            provenance = {"device": "cpu", "precision": "float32"}
            if engine := engines.get(encoder.name):
                parts = results[engine].parts
                precisions = dict(results[engine].precisions.most_common())
                provenance = {"device": self._pipeline.device_name, "precision": "+".join(precisions)}
            empty = np.empty((0, self.outputs[name].dim), np.float16)
            vectors = np.concatenate([empty, *(part[:, columns] for part in parts)])
            if bad := int((~np.isfinite(vectors).all(1)).sum()):
                raise SlideError(
                    f"{name} gave values that are not finite in float16 for {count(bad, 'tile')}, even when computed"
                    " in float32. Check its weights and statistics."
                )
            encoded[name] = Encoded(vectors, provenance)
        return encoded

    def rehearse(self, tiles: np.ndarray, name: str) -> None:
        """Run a few tiles as those of a whole slide would run, so that it can be timed."""
        encoder, _ = self._columns[name]
        slide = None if _is_mean_rgb(encoder) else self._engine(encoder).new_slide(0)
        if slide:
            import torch

            slide.encode(torch.from_numpy(tiles), next(slide.shortcuts.fastest_first(), None))
        else:
            self.encode([tiles], [name])

    def judges_each_slide(self, names: Iterable[str]) -> bool:
        """Whether the precision of these outputs is chosen in each call of `encode`, which must then get one slide."""
        encoders = [self._columns[name][0] for name in names]
        return any(self._engine(encoder).shortcuts for encoder in encoders if not _is_mean_rgb(encoder))

    def names(self, encoder: Encoder) -> list[str]:
        """The outputs that one of the encoders gives."""
        return [name for name, (source, _) in self._columns.items() if source.name == encoder.name]

    def reference(self, name: str) -> np.ndarray | None:
        """An output's vectors for the drawn tiles, or None if it has no network."""
        encoder, columns = self._columns[name]
        if _is_mean_rgb(encoder):
            return None
        if encoder.name not in self._drawn:
            # Larger than the input, so that resizing is part of what must repeat.
            edge = encoder.input_px * 5 // 4 if encoder.input_px else 224
            self._drawn[encoder.name] = self._plain(encoder, drawn_tiles(edge))
        return self._drawn[encoder.name][:, columns]

    def plain_vectors(self, name: str, tiles: np.ndarray) -> np.ndarray:
        """An output's vectors for a few tiles by no fast path: in float32 on the CPU, on which all machines agree."""
        encoder, columns = self._columns[name]
        if _is_mean_rgb(encoder):
            return self.encode([tiles], [name])[name].vectors
        return self._plain(encoder, tiles)[:, columns]

    def _plain(self, encoder: Encoder, tiles: np.ndarray) -> np.ndarray:
        import torch

        network = self._ready(encoder)
        try:
            with torch.no_grad():
                return torch.cat([network(tile) for tile in torch.tensor(tiles).split(1)]).numpy()
        except (RuntimeError, AssertionError, ValueError) as error:
            raise EncoderError(f"{encoder.name} cannot encode a tile: {error!r}. Check its record.") from error

    def _describe(self, encoder: Encoder) -> None:
        digest, outputs = recipes.facts(encoder, partial(self._measure, encoder))
        recipes.require_dim(encoder, outputs[0][1])
        if self._mean_token and len(outputs) == 1:
            log.info(f"{encoder.name} has no patch tokens, so there is no {encoder.name}_mean.")
        named = encoder
        if encoder.build and not encoder.architecture:
            named = replace(encoder, architecture=type(self._network(encoder)[0].body).__qualname__)
        start = 0
        suffixes = ["", "_mean"] if self._mean_token else [""]
        for suffix, (pooling, dim) in zip(suffixes, outputs, strict=False):
            name = encoder.name + suffix
            if name in self.outputs:
                raise EncoderError(f"Two outputs would be stored as {name}. Rename one with NAME=ENCODER.")
            recipe = recipes.recipe(named, digest, pooling, dim)
            self.outputs[name] = Output(name, dim, recipe, encoder.licence, encoder.origin)
            self._columns[name] = (encoder, slice(start, start + dim))
            start += dim

    def _measure(self, encoder: Encoder) -> recipes.Facts:
        if _is_mean_rgb(encoder):
            return "none", [("mean colour", 3)]
        network, digest = self._network(encoder)
        return digest, network.describe()

    def _network(self, encoder: Encoder) -> "tuple[TileNetwork, str]":
        from tilebank.models.tile.loaders import load

        if encoder.name not in self._networks:
            self._networks[encoder.name] = load(encoder)
        return self._networks[encoder.name]

    def _ready(self, encoder: Encoder) -> "TileNetwork":
        """The network, set to give the outputs that were described."""
        network, digest = self._network(encoder)
        if digest != self.outputs[encoder.name].recipe["weights"]:
            raise EncoderError(f"The weights of {encoder.name} changed during the run. Run it again.")
        network.mean_token = self._mean_token
        return network

    def _engine(self, encoder: Encoder) -> "EncoderEngine":
        from tilebank.models.tile.engine import EncoderEngine

        if encoder.name not in self._engines:
            device = self._pipeline.device
            self._engines[encoder.name] = EncoderEngine(self._ready(encoder), device, *self._options)
        return self._engines[encoder.name]

    @cached_property
    def _pipeline(self) -> "Pipeline":
        from tilebank.models.devices import choose_device
        from tilebank.models.tile.pipeline import Pipeline

        return Pipeline(choose_device(self._device))


def _is_mean_rgb(encoder: Encoder) -> bool:
    return encoder.loader == "mean_rgb"


def _checked(batches: Iterable[np.ndarray], colours: list[np.ndarray] | None) -> Iterator[np.ndarray]:
    """Passes the batches on, noting each tile's mean colour if there is a list for it."""
    for batch in map(np.asarray, batches):
        if batch.dtype != np.uint8 or batch.ndim != 4 or batch.shape[3] != 3:
            raise InputError(f"Tiles must be uint8 of shape (n, height, width, 3), not {batch.dtype} {batch.shape}.")
        if colours is not None:
            sums = batch.sum(1, dtype=np.uint32).sum(1)  # rows first: numpy is slow over a stride of three
            colours.append((sums / (255 * batch.shape[1] * batch.shape[2])).astype(np.float16))
        yield batch


def check_device(name: str | None) -> None:
    """Refuse a device that this machine lacks. The CPU needs no check, and so no torch."""
    if name not in (None, "cpu"):
        from tilebank.models.devices import choose_device

        choose_device(name)
