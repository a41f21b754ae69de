"""The shape of an aggregator, as data. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The shape of an aggregator. `attention_width`, `gated`, `relu` and `dropout` are ABMIL's."""

    kind: str
    width: int = 512
    attention_width: int = 256
    gated: bool = True
    relu: bool = True
    dropout: float = 0.0
    head_widths: tuple[int, ...] = ()
    one_logit: bool = False  # two classes share one output
