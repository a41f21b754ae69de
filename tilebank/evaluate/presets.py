"""How aggregators and the `sgd` probe are trained, as data. Nothing here imports torch."""

from dataclasses import dataclass, field, replace
from typing import Any

from tilebank.errors import UsageError, listing
from tilebank.models.architecture import OPTIONAL, Architecture


@dataclass(frozen=True)
class Preset:
    """An aggregator and how it is trained.

    The optimiser is AdamW. Without validation bags every epoch runs, and the last is kept.
    """

    architecture: Architecture
    learning_rate: float
    weight_decay: float = 0.01
    schedule: str = "one-cycle"  # or "cosine", stepped once an epoch, or "constant"
    epochs: int = 32
    patience: int = 8
    stop_on: str = "loss"  # or one of the objective's metrics, to be maximised
    bag_size: int = 512
    fixed_tiles: bool = False  # one sample of each bag serves every epoch, and prediction
    mask_padding: bool = True  # otherwise short training bags are filled with zero tiles
    batch_size: int = 64
    min_batches: int = 8  # a small cohort gets smaller batches, so that an epoch has this many
    drop_last: bool = False
    balance_classes: bool = True
    standardise: bool = True  # scale each feature by the training tiles' mean and deviation
    half_precision: bool = True  # on a GPU; otherwise float32 with TF32 products
    # Settings with several values each, among which every fold chooses. The fields above hold the first.
    search: tuple[tuple[str, tuple[float, ...]], ...] = field(default=(), metadata=OPTIONAL)

    @property
    def is_steadied(self) -> bool:
        """Whether epochs are averaged, and classes learned from halves of bags, as suits the default ABMIL."""
        return self.half_precision and self.architecture.kind == "abmil"


ABMIL = Architecture("abmil", width=256, attention_width=128, dropout=0.25)
DEFAULTS = {
    "transformer": Preset(Architecture("transformer"), learning_rate=1e-4),
    "abmil": Preset(ABMIL, learning_rate=1e-3),
    "abmil-plain": Preset(replace(ABMIL, gated=False), learning_rate=1e-3),
    "mean": Preset(Architecture("mean"), learning_rate=1e-2),
    "clam": Preset(Architecture("clam", dropout=0.25), learning_rate=1e-3),
    "transmil": Preset(Architecture("transmil", dropout=0.1), learning_rate=2e-4),
}
# How a user's own class is trained.
OWN = Preset(Architecture("own"), learning_rate=1e-3, half_precision=False)
AS_PUBLISHED: dict[str, Any] = {"min_batches": 1, "standardise": False, "half_precision": False}
STAMP = replace(DEFAULTS["transformer"], mask_padding=False, drop_last=True, **AS_PUBLISHED)
EVA = Preset(
    Architecture("abmil", width=128, attention_width=128, relu=False, head_widths=(128, 64), one_logit=True),
    learning_rate=1e-3,
    schedule="cosine",
    epochs=100,
    patience=10,
    stop_on="balanced_accuracy",
    bag_size=1000,
    fixed_tiles=True,
    batch_size=32,
    balance_classes=False,
    **AS_PUBLISHED,
)
# The first aggregator of each is its default.
PRESETS = {
    "default": DEFAULTS,
    "stamp": {
        "transformer": STAMP,
        "abmil": replace(STAMP, architecture=Architecture("abmil"), mask_padding=True),
        "abmil-plain": replace(STAMP, architecture=Architecture("abmil", gated=False), mask_padding=True),
    },
    "eva": {"abmil": EVA},
}


@dataclass(frozen=True)
class SgdSchedule:
    """How the `sgd` probe is trained. `patience` is in epochs, and the cosine is laid over `steps`."""

    adamw: bool
    cosine_by_epoch: bool
    steps: int = 12_500
    batch_size: int = 256
    learning_rate: float = 3e-4
    patience: int | None = None


SGD_PRESETS = {
    "paper": SgdSchedule(adamw=False, cosine_by_epoch=False),
    "eva": SgdSchedule(adamw=True, cosine_by_epoch=True),
}


def preset(name: str = "default", aggregator: str | None = None) -> Preset:
    """The preset of this name for an aggregator, by default for its first."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. Choose from {listing(PRESETS)}.")
    choices = PRESETS[name]
    if aggregator is not None and aggregator not in choices:
        raise UsageError(f"The {name} preset has no aggregator {aggregator!r}. Choose from {listing(choices)}.")
    return choices[aggregator or next(iter(choices))]
