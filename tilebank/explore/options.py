"""The options of `explore`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from tilebank.evaluate.options import AnyRun
from tilebank.options import Count, Flag, Option, Options

RUN = Option("A folder written by `train`, whose heatmaps to offer.", "RUN", flags="--run", repeatable=True)
AGGREGATOR = Option("The runs' aggregator, if it is your own.", "MODULE:CLASS")


@dataclass(frozen=True, kw_only=True)
class ExploreOptions(Options):
    run: Annotated[AnyRun | Iterable[AnyRun], RUN] = ()
    port: Annotated[int | None, Count("The port, on 127.0.0.1.", least=0, most=65535, unset="a free one")] = None
    edit: Annotated[bool, Flag("Allow teaching, which saves tile columns in the store.")] = False
    aggregator: Annotated[str | type | None, AGGREGATOR] = None
