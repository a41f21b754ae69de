"""How far an ingest has come: a bar on a terminal, and plain lines anywhere else."""

import time
from collections import Counter

from tilebank.errors import count
from tilebank.output.progress import log, progress

LINE_EVERY_S = 15
ADVICE = {
    "reading": "Give it more cores (--readers), or keep the slides on a faster disk.",
    "encoding": "A GPU, or more or faster ones, would help; more readers would not.",
    "writing": "Keep the store on a faster disk.",
}


def duration(seconds: float) -> str:
    """A length of time as text: `40 s`, `12 min`, `5.5 h`."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


class ProgressMeter:
    """Shows an ingest's progress, and sums up where its time went.

    It counts grid positions, glass included, since the headers tell how many there are.
    """

    def __init__(self, slides: int, positions: int) -> None:
        self.slides = slides
        self.positions = positions
        self.slides_done = 0
        self.positions_done = 0.0
        self.tiles = 0
        self.seconds: Counter[str] = Counter()
        self._warned = ""
        self._began = self._logged = time.monotonic()
        self._bar = progress(unit="", total=max(positions, 1), bar_format="{percentage:3.0f}%|{bar}| {desc}")

    def advance(self, positions: float, tiles: int, slides: int = 0) -> None:
        self.positions_done = self.positions_done + positions
        self.tiles = self.tiles + tiles
        self.slides_done += slides
        now = time.monotonic()
        left = (now - self._began) * max(self.positions / max(self.positions_done, 1) - 1, 0)
        line = f"{self.slides_done:,}/{self.slides:,} slides, {self._rate}, {duration(max(left, 1))} left"
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(min(positions, self._bar.total - self._bar.n))
        elif now - self._logged > LINE_EVERY_S:
            self._logged = now
            log.info(line)

    def warn(self, message: str) -> None:
        """Log a warning once, though each of a slide's tilings may give it."""
        if message != self._warned:
            self._warned = message
            self._bar.clear()
            log.warning(message)

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> str:
        took = duration(time.monotonic() - self._began)
        text = f"Encoded {count(self.tiles, 'tile')} in {took}, at {self._rate}."
        for limit, seconds in self.seconds.most_common(1):
            share = f"{seconds / self.seconds.total():.0%} of the time"
            text += f" {limit.capitalize()} was the limit ({share})."
            if seconds > 60:
                text += f" {ADVICE[limit]}"
        return text

    @property
    def _rate(self) -> str:
        rate = self.tiles / max(time.monotonic() - self._began, 1e-3)
        decimals = 1 if rate < 10 else 0
        return f"{rate:,.{decimals}f} tiles/s"
