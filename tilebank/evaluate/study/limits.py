"""How large a study may be."""

import re

from tilebank.errors import InputError

# The benchmark paper's study has 23 tasks, 22 models, 5,456 runs and 27,280 fits, in 9 kB.
MAX_RUNS = 100_000
MAX_FITS = 2_000_000
MAX_TASKS = 5_000
MAX_MODELS = 2_000
MAX_BYTES = 1_000_000
MAX_INHERITED_BYTES = 10_000_000
MAX_JOINED = 100  # models or cohorts in one `a+b`
MAX_EPOCHS = 1_000_000
MAX_BAG_TILES = 1_000_000
# tomllib's memory grows with the square of the parts of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


def require(number: int, most: int, what: str, step: str = "Make it smaller, or split it into several.") -> None:
    """Refuse a study that has more than `most` of something."""
    if number > most:
        raise InputError(f"The study has {number:,} {what}, and the limit is {most:,}. {step}")


def require_short_keys(text: str) -> None:
    """Refuse a study whose text has a dotted key too long to parse."""
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"Line {line} of the study has a key of over 64 parts. Correct it.")
