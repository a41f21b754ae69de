"""Running a user's SQL in a process of its own, within a time and a memory limit."""

import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from tilebank.errors import QueryError
from tilebank.output.progress import size
from tilebank.query.engine import isolation

Result = TypeVar("Result")

SECONDS = 20
MEMORY = 1_000_000_000
_turns = threading.Semaphore(2)


def limited(function: Callable[..., Result], /, *arguments: Any) -> Result:
    """`function(*arguments)`. It, its arguments and its result must pickle."""
    advice = "Select less, or run it with `tilebank sql`."
    too_much = QueryError(f"The query needs more than the explorer's limit of {size(MEMORY)}. {advice}")
    too_long = QueryError(f"The query takes longer than the explorer's limit of {SECONDS} s. {advice}")
    limits = isolation.Limit(MEMORY, too_much), isolation.Limit(SECONDS, too_long)
    with _turns:
        [batch] = isolation.batches(partial(_pickled, function, arguments), SECONDS, *limits)
    return pickle.loads(batch["result"][0].as_py())


def _pickled(function: Callable[..., Any], arguments: tuple) -> isolation.Batches:
    yield pa.record_batch({"result": [pickle.dumps(function(*arguments))]})
