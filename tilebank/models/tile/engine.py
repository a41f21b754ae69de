"""One encoder on one device: its precision, its batch size and its compiled form.

No fast path gives vectors until it has agreed with the plain float32 network on tiles of the same run. On a CPU, each
slide first tries the `shortcuts`, and the engine's own path is what is left when none agrees.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from tilebank.errors import EncoderError
from tilebank.models.devices import has_fast_bfloat16, is_out_of_memory
from tilebank.models.tile.agreement import CHOSEN_HALF, FLOAT32, GIVEN_HALF, Agreement, Bar
from tilebank.models.tile.networks import TileNetwork
from tilebank.models.tile.placed import PATH_ERRORS, Placed, has_fast_parts, is_foreign
from tilebank.models.tile.shortcuts import OPENING_TILES, CheckedSlide, Shortcut, Shortcuts
from tilebank.output.progress import log

MAX_REDONE_BATCHES = 3  # then the precision is given up
# How long a job must be to repay compiling: a whole network takes up to a minute, and lean blocks seconds.
LONG_JOB_S = 300
LONG_LEAN_JOB_S = 60


class EncoderEngine:
    """Runs one tile encoder on one device, by the fastest path that agrees with the plain float32 network."""

    def __init__(
        self,
        exact: TileNetwork,
        device: torch.device,
        precision: str | None,
        batch_size: int | None,
        compile: bool | None,
    ) -> None:
        self.exact = exact
        self.device = device
        self.name = exact.encoder.name
        self.compile = compile
        precision = precision or exact.encoder.precision
        self.wants_int8 = precision == "int8"
        if self.wants_int8 and device.type != "cpu":
            raise EncoderError(f"int8 runs only on a CPU. Leave it out for {self.name}, or use --device cpu.")
        precision = None if self.wants_int8 else precision
        halves = []
        if device.type != "cpu":
            halves = ["float16", "bfloat16"] if has_fast_bfloat16(device) else ["float16"]
        self.precisions = [precision] if precision else [*halves, "float32"]  # the first is in use
        # On a CPU, small batches stay in its cache.
        usual = {"cpu": min(4 * torch.get_num_threads(), 64), "mps": 32, "cuda": 256}[device.type]
        self.batch_size = batch_size or usual
        self.placed: Placed | None = None
        self.precision_is_given = precision is not None
        self.lean = not is_foreign(exact)
        self.fast_bar = CHOSEN_HALF  # for a half precision that has a plainer form, or was not given
        self.agreement: Agreement | None = None  # of the path in use, uncompiled
        self.sound_code: set[Hashable] = set()  # its compiled forms that have agreed
        self.long_job = False
        self.tiles = self.redone_batches = 0
        self.seconds_per_tile = 0.0

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.numel() for tensor in self.exact.parameters()) * (2 if self.precisions[0] == "float16" else 4)

    def release(self) -> None:
        self.placed = None

    @cached_property
    def shortcuts(self) -> Shortcuts | None:
        """The rounded paths that each slide tries first, on a CPU."""
        if self.device.type != "cpu" or self.precision_is_given:
            return None
        shortcuts = Shortcuts(self.exact, self._first_width) if has_fast_parts(self.exact) else None
        if self.wants_int8 and not (shortcuts and shortcuts.placed("int8")):
            log.warning(f"{self.name} has no int8 form on this CPU, so it runs as it would by default.")
            self.wants_int8 = False
        return shortcuts

    def new_slide(self, expected_tiles: int) -> CheckedSlide | None:
        """What encodes the next slide, if there are shortcuts. Otherwise the engine is called with its batches."""
        shortcuts = self.shortcuts
        if shortcuts is None:
            return None

        def encode(tiles: Tensor, shortcut: Shortcut | None) -> Tensor:
            if shortcut:
                return self._fitting(lambda: shortcuts.run(shortcut, tiles, self.batch_size), len(tiles))
            return self(tiles, expected_tiles)

        return CheckedSlide(shortcuts, encode, 1 if self.wants_int8 else OPENING_TILES)

    def __call__(self, tiles: Tensor, expected_tiles: int = 0) -> Tensor:
        """float16 vectors on the device, which may still be computing them."""
        long = LONG_LEAN_JOB_S if self.placed and self.placed.lean and self.device.type == "cuda" else LONG_JOB_S
        if not self.long_job and (self.compile or max(expected_tiles, self.tiles) * self.seconds_per_tile > long):
            self._tune_for_long_job()

        def encode() -> Tensor:
            self._verify_path(tiles)
            return torch.cat([self._run(part) for part in tiles.split(self.batch_size)])

        return self._fitting(encode, len(tiles))

    def _fitting(self, encode: Callable[[], Tensor], tiles: int) -> Tensor:
        while True:
            try:
                return encode()
            except (RuntimeError, MemoryError, AssertionError, ValueError) as error:
                self._back_off(error, tiles)

    def redo(self, tiles: Tensor) -> Tensor:
        """Encode tiles again in float32, after their vectors were not finite."""
        vectors = self._in_float32(tiles)
        if vectors.isfinite().all(1).any():
            self.redone_batches += 1
        if self.redone_batches >= MAX_REDONE_BATCHES and len(self.precisions) > 1:
            self.redone_batches = 0
            self._step_down("overflows")
        return vectors

    def _in_float32(self, tiles: Tensor) -> Tensor:
        batch_size = min(self.batch_size, CHOSEN_HALF.tiles)
        try:
            return Placed(self.exact, self.device, "float32", lean=False)(tiles, batch_size).cpu()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return Placed(self.exact, torch.device("cpu"), "float32", lean=False)(tiles, batch_size)

    def _place(self) -> Placed:
        self.placed = self.placed or Placed(self.exact, self.device, self.precisions[0], self.lean)
        return self.placed

    @cached_property
    def _first_width(self) -> int | None:
        """Where the mean token begins in a vector, if there is one."""
        outputs = self.exact.describe() if self.exact.mean_token else []
        return outputs[0][1] if len(outputs) > 1 else None

    @property
    def _has_plainer_form(self) -> bool:
        if self.lean and self.precisions[0] == "bfloat16":  # without fast parts, it runs the network's own layers
            return self.device.type == "cpu" and self._place().has_fast_parts
        return self.lean

    def _new_agreement(self) -> Agreement:
        precision = self.precisions[0]
        if precision == "float32":
            return Agreement(FLOAT32, self._first_width)
        bar = GIVEN_HALF if self.precision_is_given and not self._has_plainer_form else self.fast_bar
        return Agreement(bar, self._first_width, skip_overflows=self.precision_is_given)

    def _verify_path(self, tiles: Tensor) -> None:
        """Fall back until the path in use agrees with the plain network on some of these tiles, or is that network."""
        sample = plain = tiles[:0]
        while self.lean or self.precisions[0] != "float32":
            agreement = self.agreement = self.agreement or self._new_agreement()
            if agreement.is_complete:
                return
            rows = agreement.rows(len(tiles))
            if len(rows) > len(sample):
                sample = tiles[rows]
                plain = self._in_float32(sample)  # first, so that tiles which no path can take are not blamed on this
            try:
                agreement.add(self._place()(sample, self.batch_size).cpu(), plain)
                if not agreement.holds and self.precisions == ["bfloat16"] and self._has_plainer_form:
                    agreement.bar = self.fast_bar = self._bar_of_plain_form(sample, plain)
                finding = None if agreement.holds else f"has {agreement}"
            except PATH_ERRORS as error:
                if is_out_of_memory(error):
                    raise
                finding = f"fails ({error!r:.200})"
            if finding is None:
                return
            self.agreement = None
            self._fall_back(finding)

    def _bar_of_plain_form(self, sample: Tensor, plain: Tensor) -> Bar:
        """A given bfloat16 keeps its fast form where the network's own layers round worse, as DINOv2's do."""
        own = Agreement(GIVEN_HALF, self._first_width, skip_overflows=True)
        own.add(Placed(self.exact, self.device, "bfloat16", lean=False)(sample, self.batch_size).cpu(), plain)
        return replace(CHOSEN_HALF, cosine=min(CHOSEN_HALF.cosine, max(GIVEN_HALF.cosine, own.cosine)))

    def _fall_back(self, finding: str) -> None:
        precision = self.precisions[0]
        if self._has_plainer_form:
            log.info(f"In {precision}, the fast form of {self.name} {finding}. Trying its plain form.")
            self._take_path(self.precisions, lean=False)
        elif self.precision_is_given:
            where = "its record's `precision`" if self.exact.encoder.precision == precision else "--precision"
            raise EncoderError(f"In {precision}, {self.name} {finding}. Leave out {where}, or choose float32.")
        else:
            self._step_down(finding)

    def _step_down(self, finding: str) -> None:
        log.info(f"In {self.precisions[0]}, {self.name} {finding}. Trying {self.precisions[1]}.")
        self._take_path(self.precisions[1:])

    def _take_path(self, precisions: list[str], lean: bool = True) -> None:
        self.precisions = precisions
        self.lean = lean and not is_foreign(self.exact)
        self.agreement = None
        self.sound_code = set()
        self.release()

    def _tune_for_long_job(self) -> None:
        self.long_job = True
        if self.device.type == "cpu" and self._place().has_fast_parts and not (self.compile and self._place().lean):
            self.compile = False  # it adds little to them, and only a ViT's have anything to compile
            return
        if self.compile is None:
            self.compile = self.device.type != "mps"
        if (
            self.device.type == "cpu"
            and not (self.precision_is_given or self.shortcuts)
            and has_fast_bfloat16(self.device)
        ):
            self._take_path(["bfloat16", "float32"])
        if self.compile:
            log.info(f"Compiling {self.name} for speed, which takes up to a minute.")

    def _run(self, tiles: Tensor) -> Tensor:
        warm = self.tiles >= self.batch_size
        self.tiles += len(tiles)
        if self.compile and (vectors := self._run_compiled(tiles)) is not None:
            return vectors
        if self.seconds_per_tile or not warm or 4 * len(tiles) < self.batch_size:
            return self._place()(tiles, self.batch_size)
        tiles[:1].cpu()  # waits for the work ahead of this batch
        start = time.perf_counter()
        vectors = self._place()(tiles, self.batch_size)
        vectors[:1].cpu()
        self.seconds_per_tile = (time.perf_counter() - start) / len(tiles)
        return vectors

    def _run_compiled(self, tiles: Tensor) -> Tensor | None:
        """The vectors, or None if compiling is given up. New code is judged by its own batch."""
        try:
            vectors, code = self._place().run_compiled(tiles, self.batch_size)
        except torch._dynamo.exc.TorchDynamoException as error:  # such as on a machine with no C++ compiler
            finding = str(error).splitlines()[0]
        else:
            if code is None or code in self.sound_code:
                return vectors
            agreement = self._new_agreement()
            rows = agreement.rows(len(tiles))
            agreement.add(vectors[rows].cpu(), self._in_float32(tiles[rows]))
            if agreement.holds:
                if len(agreement.cosines):
                    self.sound_code.add(code)
                return vectors
            finding = f"compiled, it has {agreement}."
        log.warning(f"{self.name} runs uncompiled, and so more slowly: {finding}")
        self.compile = False
        self.release()
        return None

    def _back_off(self, error: BaseException, tiles: int) -> None:
        """Halve the batch size after running out of memory. Any other error becomes an EncoderError."""
        if not is_out_of_memory(error):
            raise EncoderError(
                f"{self.name} cannot encode these tiles: {error!r}. Check --tile-px and its record."
            ) from error
        if self.batch_size == 1:
            raise EncoderError(
                f"{self.name} does not fit in the memory of {self.device}. Free some, or use --device cpu."
            )
        self.batch_size = max(1, min(self.batch_size, tiles) // 2)
        log.info(f"{self.name} ran out of memory; its batches now hold {self.batch_size} tiles.")
