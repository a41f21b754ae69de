"""Networks that turn a bag of tile vectors into one prediction.

Vectors are (bags, tiles, dim) of any float type. A mask is (bags, tiles), true for real tiles, or None without padding.
"""

from tilebank.models.aggregators.network import Aggregator

__all__ = ["Aggregator"]
