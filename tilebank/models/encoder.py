"""What an encoder is: one frozen record. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilebank.errors import EncoderError

PRECISIONS = ("float32", "float16", "bfloat16", "int8")
MEAN_TOKEN = "mean patch token"


@dataclass(frozen=True, kw_only=True)
class EncoderRecord:
    """The fields that tile and slide encoders share. docs/encoders.md describes each."""

    name: str  # the vectors are stored under it
    origin: str = ""  # the name before `NAME=ENCODER` changed it
    dim: int | None = None
    loader: str = "timm"
    architecture: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    build: Callable[[], Any] | None = None  # returns a torch module, in place of a loader
    weights: str = ""  # `hf:OWNER/REPO`, `gdrive:ID`, a URL (of a folder if it ends in /), or a local path
    files: Sequence[str] = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")  # any one
    config: str = ""  # a JSON file beside the weights that describes the network
    revision: str | None = None
    sha256: str = ""
    entry: str = ""  # where a training checkpoint keeps the tensors
    rename: Sequence[Sequence[str]] = ()  # (pattern, replacement) for tensor names; an empty result drops one
    remote_code: bool = False
    gated: bool = False
    licence: str = "unknown"
    tile_um: float | None = None  # recommended, as is tile_px
    tile_px: int | None = None
    checked: str = ""  # the strongest check that a record of the catalogue passed

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin", self.origin or self.name)
        object.__setattr__(self, "weights", str(self.weights))
        if not (self.weights or self.build or self.loader in ("mean_rgb", "mean")):
            raise EncoderError(f"{self.name} names no weights. Set `weights` to its checkpoint.")
        if isinstance(self.files, str) or not self.files or any(len(rule) != 2 for rule in self.rename):
            raise EncoderError(f"Correct {self.name}: `files` is a list of names, and `rename` a list of pairs.")


@dataclass(frozen=True, kw_only=True)
class Encoder(EncoderRecord):
    """Code and weights that turn tiles into vectors. Preprocessing has no defaults: a wrong one raises no error."""

    mean: Sequence[float]  # of RGB scaled to 0..1
    std: Sequence[float]
    input_px: int | None  # None: the tile's own size
    resize_px: int | None = None  # resize to this, then crop the centre to input_px
    interpolation: str = "bicubic"
    prefix_tokens: int | None = None  # class token and registers, where the network does not say
    precision: str | None = None  # None: the fastest that agrees with float32

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = {
            "mean needs three numbers from 0 to 1": len(self.mean) == 3 and all(0 <= m <= 1 for m in self.mean),
            "std needs three numbers above 0, at most 1": len(self.std) == 3 and all(0 < s <= 1 for s in self.std),
            "input_px must be a whole number of pixels": isinstance(self.input_px or 0, int)
            and (self.input_px or 0) >= 0,
            "resize_px must be at least input_px": not self.resize_px or 0 < (self.input_px or 0) <= self.resize_px,
            "interpolation must be bilinear or bicubic": self.interpolation in ("bilinear", "bicubic"),
            f"precision must be one of {', '.join(PRECISIONS)}": self.precision in (None, *PRECISIONS),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise EncoderError(f"Correct the encoder {self.name}: {'; '.join(broken)}.")

    @property
    def least_px(self) -> int:
        """The edge of the smallest tile that it does not enlarge."""
        return self.resize_px or self.input_px or 0

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {
            "mean": [float(value) for value in self.mean],
            "std": [float(value) for value in self.std],
            "input_px": self.input_px or "the tile's own",
            "resize_px": self.resize_px or self.input_px or "the tile's own",
            "interpolation": self.interpolation,
        }


@dataclass(frozen=True, kw_only=True)
class SlideEncoder(EncoderRecord):
    """Turns one slide's stored tile vectors into a slide vector."""

    reads: Sequence[str]  # the stored models that it takes, joined in this order
    expects: Sequence[str] = ()  # the catalogue's outputs that those must be; empty for any
    also_takes: Sequence[str] = ()  # others that may stand in for the first of `expects`

    @property
    def chooses_tiles(self) -> bool:
        """Whether it needs its second model only for the few tiles that it chooses by its first."""
        return self.loader == "eagle" and len(self.reads) == 2


@dataclass(frozen=True)
class Output:
    """One stored model that an encoder produces."""

    name: str
    dim: int
    recipe: dict[str, Any]
    licence: str
    encoder: str
