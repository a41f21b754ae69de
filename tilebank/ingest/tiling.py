"""The named, fixed rules by which slides are cut into tiles."""

from dataclasses import asdict, dataclass
from typing import Any

from tilebank.errors import UsageError

# tissue: the edge test and faint tissue, after skipping glass, and without ink on bare glass.
# stamp: the edge test alone, on every tile of level 0, as in STAMP 1. none: every tile is kept.
BACKGROUNDS = ("tissue", "stamp", "none")
# raw: the scanner's values, which encoders were trained on. srgb: through the slide's ICC profile, if it has one.
COLOURS = ("raw", "srgb")


@dataclass(frozen=True)
class Tiling:
    """`overlap` is a share of the edge. `max_tiles` keeps a sample of each slide's tiles, drawn by `seed`."""

    tile_um: float = 256.0
    tile_px: int = 224
    background: str = "tissue"
    overlap: float = 0.0
    max_tiles: int | None = None
    seed: int = 0
    colour: str = "raw"

    def __post_init__(self) -> None:
        for option, value, allowed, valid in (
            ("--tile-um", self.tile_um, "from 1 to 100,000", 1 <= self.tile_um <= 100_000),
            ("--tile-px", self.tile_px, "a whole number from 16 to 4,096", self.tile_px in range(16, 4097)),
            ("--background", self.background, " or ".join(BACKGROUNDS), self.background in BACKGROUNDS),
            ("--overlap", self.overlap, "a share of the edge from 0 to 0.9", 0 <= self.overlap <= 0.9),
            ("--max-tiles", self.max_tiles, "1 or more", self.max_tiles is None or self.max_tiles >= 1),
            ("--seed", self.seed, "0 or more", self.seed >= 0),
            ("--colour", self.colour, " or ".join(COLOURS), self.colour in COLOURS),
        ):
            if not valid:
                raise UsageError(f"{option} cannot be {value!r}. It must be {allowed}.")
        # One rule has one spelling, so that equal names mean equal records.
        object.__setattr__(self, "tile_um", float(self.tile_um))
        object.__setattr__(self, "tile_px", int(self.tile_px))
        object.__setattr__(self, "overlap", float(self.overlap))
        object.__setattr__(self, "seed", self.seed if self.max_tiles else 0)

    @classmethod
    def from_rule(cls, rule: dict[str, Any]) -> "Tiling | None":
        """The tiling of a stored rule, or None for that of patches or of another tool."""
        try:
            return cls(**rule) if rule.keys() == cls().rule.keys() else None
        except (TypeError, UsageError):
            return None

    @property
    def name(self) -> str:
        """`256um-224px`, then whatever differs from the default: `256um-224px-stamp`, `128um-224px-overlap0.5`."""
        parts = (
            f"{self.tile_um!r}".removesuffix(".0") + f"um-{self.tile_px}px",
            {"tissue": "", "stamp": "stamp", "none": "all"}[self.background],
            self.overlap and f"overlap{self.overlap!r}",
            self.max_tiles and f"max{self.max_tiles}",
            self.seed and f"seed{self.seed}",
            self.colour == "srgb" and "srgb",
        )
        return "-".join(part for part in parts if part)

    @property
    def mpp(self) -> float:
        return self.tile_um / self.tile_px

    @property
    def stride_um(self) -> float:
        return self.tile_um * (1 - self.overlap)

    @property
    def rule(self) -> dict[str, Any]:
        """The whole rule, ready for JSON."""
        return asdict(self)
