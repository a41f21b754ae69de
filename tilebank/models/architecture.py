"""The shape of an aggregator, as data. Nothing here imports torch."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

HEADS = 8  # of the transformers' attention
# Run folders are named by their settings, so a field of this kind is recorded only where it is set.
OPTIONAL = {"optional": True}


@dataclass(frozen=True)
class Architecture:
    """The shape of an aggregator. `attention_width`, `gated` and `relu` are ABMIL's."""

    kind: str  # or the name of a user's own class
    width: int = 512
    attention_width: int = 256
    gated: bool = True
    relu: bool = True
    dropout: float = 0.0
    head_widths: tuple[int, ...] = ()
    one_logit: bool = False  # two classes share one output
    # Where several labels share the network: this label's first output, and how many there are in all.
    among: tuple[int, int] | None = field(default=None, metadata=OPTIONAL)
    code: str = field(default="", metadata=OPTIONAL)  # a hash of the source of a user's class
    arguments: tuple[tuple[str, float], ...] = field(default=(), metadata=OPTIONAL)  # its keywords
    own_class: type | None = field(default=None, compare=False)


def recorded(settings: Any) -> dict[str, Any]:
    """An architecture or a preset, as a run folder records it."""
    values = {each: getattr(settings, each.name) for each in fields(settings) if each.compare}
    return {
        each.name: recorded(value) if is_dataclass(value) else value
        for each, value in values.items()
        if not (each.metadata == OPTIONAL and value == each.default)
    }
