"""Attention-based multiple-instance learning."""

from torch import Tensor, nn

from tilebank.models.aggregators.pool import Pool, masked_softmax
from tilebank.models.architecture import Architecture


class Abmil(Pool):
    """Attention pooling, plain or gated (Ilse et al., arXiv:1802.04712)."""

    def __init__(self, shape: Architecture, dim: int, outputs: int) -> None:
        super().__init__(shape, dim, outputs)
        self.width = shape.width
        activation = nn.ReLU() if shape.relu else nn.Identity()
        self.embed = nn.Sequential(nn.Linear(dim, shape.width), activation, nn.Dropout(shape.dropout))
        self.hidden = nn.Linear(shape.width, shape.attention_width)
        self.gate = nn.Linear(shape.width, shape.attention_width) if shape.gated else None
        self.score = nn.Linear(shape.attention_width, 1)

    def attention(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        hidden = self.hidden(tiles).tanh()
        return masked_softmax(self.score(hidden if self.gate is None else hidden * self.gate(tiles).sigmoid()), mask)

    def forward(self, tiles: Tensor, mask: Tensor | None) -> Tensor:
        return (self.attention(tiles, mask) @ tiles)[:, 0]
