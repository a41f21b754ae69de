"""Feeds several engines from one stream of tiles: each batch reaches the device once, while the last one computes."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilebank.models.devices import free_memory
from tilebank.models.tile.engine import EncoderEngine
from tilebank.output.progress import log

WEIGHT_SHARE = 0.6  # of a GPU's free memory; activations need the rest
WINDOW_BYTES = 1 << 30  # of tiles held while groups of encoders take turns
IN_FLIGHT = 2


@dataclass
class PipelineOutput:
    """One engine's vectors, and how many rows each precision gave."""

    parts: list[np.ndarray] = field(default_factory=list)
    precisions: Counter[str] = field(default_factory=Counter)


class Pipeline:
    """Runs engines on one device. Those whose weights do not fit together take turns in groups."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cuda = device.type == "cuda"
        self.copies = torch.cuda.Stream(device) if self.cuda else None
        self.weight_budget = WEIGHT_SHARE * free_memory(device) if self.cuda else float("inf")
        self.device_name = torch.cuda.get_device_name(device) if self.cuda else device.type
        self.engines: set[EncoderEngine] = set()

    def run(
        self, batches: Iterable[np.ndarray], engines: Sequence[EncoderEngine], expected_tiles: int
    ) -> dict[EncoderEngine, PipelineOutput]:
        """Encode all batches with each engine."""
        self.engines.update(engines)
        results = {engine: PipelineOutput() for engine in engines}
        groups = self._groups(engines)
        staged = self._stage(batches, max(engine.batch_size for engine in engines), self.cuda and len(groups) == 1)
        windows = [staged] if len(groups) == 1 else _windows(staged)
        with torch.cuda.device(self.device) if self.cuda else nullcontext():
            for window in windows:
                for group in groups:
                    self._make_room(group)
                    self._stream(window, {engine: results[engine] for engine in group}, expected_tiles)
                groups.reverse()  # the last group is still on the device
        return results

    def _groups(self, engines: Sequence[EncoderEngine]) -> list[list[EncoderEngine]]:
        groups: list[list[EncoderEngine]] = [[]]
        for engine in sorted(engines, key=lambda engine: engine.placed is None):
            if groups[-1] and not self._fit([*groups[-1], engine]):
                groups.append([])
            groups[-1].append(engine)
        if len(groups) > 1 and not any(engine.tiles for engine in engines):
            log.info(f"The encoders do not fit on {self.device_name} together, so they run in {len(groups)} groups.")
        return groups

    def _fit(self, engines: Iterable[EncoderEngine]) -> bool:
        return sum(engine.weight_bytes for engine in engines) <= self.weight_budget

    def _make_room(self, group: Sequence[EncoderEngine]) -> None:
        others = [engine for engine in self.engines if engine.placed and engine not in group]
        while others and not self._fit([*group, *others]):
            others.pop().release()

    def _stage(self, batches: Iterable[np.ndarray], size: int, pinned: bool) -> Iterator[Tensor]:
        """Copies of the tiles, in batches of `size`. torch keeps pinned memory for reuse."""
        buffer = torch.empty(0)
        filled = 0
        for batch in batches:
            while len(batch):
                if filled and buffer.shape[1:] != batch.shape[1:]:
                    yield buffer[:filled]
                    filled = 0
                if not filled:
                    buffer = torch.empty((size, *batch.shape[1:]), dtype=torch.uint8, pin_memory=pinned)
                taken = min(size - filled, len(batch))
                buffer.numpy()[filled : filled + taken] = batch[:taken]
                batch = batch[taken:]
                filled = (filled + taken) % size
                if not filled:
                    yield buffer
        if filled:
            yield buffer[:filled]

    def _stream(
        self, staged: Iterable[Tensor], results: dict[EncoderEngine, PipelineOutput], expected_tiles: int
    ) -> None:
        pending: deque[tuple[Any, ...]] = deque()
        slides = {engine: slide for engine in results if (slide := engine.new_slide(expected_tiles))}
        for tiles in staged:
            for slide in slides.values():
                slide.add(tiles)
            on_device = self._upload(tiles)
            launched = [
                (engine, engine(on_device, expected_tiles).to("cpu", non_blocking=self.cuda), engine.precisions[0])
                for engine in results
                if engine not in slides
            ]
            pending.append((tiles, launched, torch.cuda.current_stream().record_event() if self.cuda else None))
            while len(pending) >= IN_FLIGHT:
                _collect(results, *pending.popleft())
        while pending:
            _collect(results, *pending.popleft())
        for engine, slide in slides.items():
            slide.settle()
            results[engine].parts += [part.numpy() for part in slide.parts]
            results[engine].precisions += slide.precisions

    def _upload(self, tiles: Tensor) -> Tensor:
        if self.copies is None:
            return tiles.to(self.device)
        with torch.cuda.stream(self.copies):
            on_device = tiles.to(self.device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.copies)
        on_device.record_stream(torch.cuda.current_stream())
        return on_device


def _collect(
    results: dict[EncoderEngine, PipelineOutput],
    tiles: Tensor,
    launched: list[tuple[EncoderEngine, Tensor, str]],
    done: Any,
) -> None:
    """Wait for a batch's vectors and add them to `results`. Those that are not finite are redone in float32."""
    if done:
        done.synchronize()
    for engine, tensor, precision in launched:
        vectors = tensor.numpy().copy()  # frees the pinned memory
        redo = ~np.isfinite(vectors).all(1) & (precision != "float32")
        if redo.any():
            vectors[redo] = engine.redo(tiles[torch.from_numpy(redo)]).numpy()
        results[engine].parts.append(vectors)
        results[engine].precisions.update("float32" if again else precision for again in redo.tolist())


def _windows(staged: Iterator[Tensor]) -> Iterator[list[Tensor]]:
    for first in staged:
        yield [first, *islice(staged, WINDOW_BYTES // first.nbytes)]
