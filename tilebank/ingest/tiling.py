"""The named, fixed rules by which slides are cut into tiles."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from tilebank.errors import UsageError
from tilebank.options import Choice, Count, Number, Options

# tissue: the edge test and faint tissue, after skipping glass, and without ink on bare glass.
# stamp: the edge test alone, on every tile of level 0, as in STAMP 1. none: every tile is kept.
BACKGROUNDS = ("tissue", "stamp", "none")
# raw: the scanner's values, which encoders were trained on. srgb: through the slide's ICC profile, if it has one.
COLOURS = ("raw", "srgb")
OVERLAP = Number("How much of its edge a tile shares with its neighbour.", "SHARE", least=0, most=0.9)
GIVEN_MPP = (0.01, 1000)  # the scales that a user may state for a slide


@dataclass(frozen=True)
class Tiling(Options):
    """A rule for cutting slides into tiles.

    `overlap` is a share of the edge. `max_tiles` keeps a sample of each slide's tiles, drawn by `seed`.
    """

    tile_um: Annotated[float, Number("A tile's edge in µm.", least=1, most=100_000)] = 256
    tile_px: Annotated[int, Count("A tile's edge in pixels.", least=16, most=4096)] = 224
    background: Annotated[str, Choice("The rule by which tiles are dropped.", among=BACKGROUNDS)] = "tissue"
    overlap: Annotated[float, OVERLAP] = 0
    max_tiles: Annotated[int | None, Count("Keep a sample of each slide's tiles.")] = None
    seed: Annotated[int, Count("That sample's seed.", least=0)] = 0
    colour: Annotated[str, Choice("srgb applies a slide's ICC profile.", among=COLOURS)] = "raw"
    outlines: str | None = None  # the column, and the classes, that its tiles lie within

    def __post_init__(self) -> None:
        super().__post_init__()
        # One rule has one spelling, so that equal names mean equal records.
        object.__setattr__(self, "tile_um", float(self.tile_um))
        object.__setattr__(self, "overlap", float(self.overlap))
        object.__setattr__(self, "seed", self.seed if self.max_tiles else 0)

    @classmethod
    def from_rule(cls, rule: dict[str, Any]) -> "Tiling | None":
        """The tiling of a stored rule, or None for that of patches or of another tool."""
        try:
            return cls(**rule) if rule.keys() - {"outlines"} == cls().rule.keys() else None
        except (TypeError, UsageError):
            return None

    @property
    def name(self) -> str:
        """The tiling's name: its sizes, then whatever differs from the default.

        For example `256um-224px`, `256um-224px-stamp` or `128um-224px-overlap0.5`.
        """
        parts = [f"{self.tile_um!r}".removesuffix(".0") + f"um-{self.tile_px}px"]
        if self.background != "tissue":
            parts.append({"stamp": "stamp", "none": "all"}[self.background])
        if self.overlap:
            parts.append(f"overlap{self.overlap!r}")
        if self.max_tiles:
            parts.append(f"max{self.max_tiles}")
        if self.seed:
            parts.append(f"seed{self.seed}")
        if self.colour == "srgb":
            parts.append("srgb")
        if self.outlines:
            parts.append(f"in-{self.outlines}")
        return "-".join(parts)

    @property
    def mpp(self) -> float:
        return self.tile_um / self.tile_px

    @property
    def stride_um(self) -> float:
        return self.tile_um * (1 - self.overlap)

    @property
    def rule(self) -> dict[str, Any]:
        """The whole rule, ready for JSON."""
        return {name: value for name, value in asdict(self).items() if name != "outlines" or value}
