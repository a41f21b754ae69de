"""The built-in aggregators, by the `kind` of their architecture."""

from tilebank.models.aggregators.abmil import Abmil
from tilebank.models.aggregators.clam import Clam
from tilebank.models.aggregators.pool import Mean, Pool
from tilebank.models.aggregators.transformer import Transformer
from tilebank.models.aggregators.transmil import TransMil

POOLS: dict[str, type[Pool]] = {
    "transformer": Transformer,
    "abmil": Abmil,
    "mean": Mean,
    "clam": Clam,
    "transmil": TransMil,
}
