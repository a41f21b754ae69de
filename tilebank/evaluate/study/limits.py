"""How large a study may be."""

import re

from tilebank.errors import InputError

# The benchmark paper's study has 23 tasks, 22 models, 5,456 runs and 27,280 fits, in 9 kB.
MAX_RUNS, MAX_FITS, MAX_TASKS, MAX_MODELS = 100_000, 2_000_000, 5_000, 2_000
MAX_BYTES, MAX_INHERITED_BYTES = 1_000_000, 10_000_000
MAX_JOINED = 100  # models or cohorts in one `a+b`
MAX_EPOCHS = MAX_BAG_TILES = 1_000_000
# tomllib's memory grows with the square of the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


def require(number: int, most: int, what: str, step: str = "Make it smaller, or split it into several.") -> None:
    if number > most:
        raise InputError(f"The study has {number:,} {what}, and the limit is {most:,}. {step}")


def require_short_keys(text: str) -> None:
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"Line {line} of the study has a key of over 64 parts. Correct it.")
