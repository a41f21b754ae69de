"""What every benchmark shares: timing side by side, and its section of docs/benchmarks.md."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("TILEBANK_TEST_DATA", ROOT.parent / "shared" / "data"))
# Large inputs are built once and kept here.
SCRATCH = Path(os.environ.get("TILEBANK_BENCH_DIR", Path(tempfile.gettempdir()) / "tilebank-benchmarks"))

CPU_INFO = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
# Some goals depend on the processor's instructions for 8-bit and 16-bit products.
HAS_VNNI, HAS_BFLOAT16 = "_vnni" in CPU_INFO, "_bf16" in CPU_INFO


@dataclass(frozen=True)
class Figure:
    """One row of a results table."""

    work: str
    tilebank: str
    baseline: str = ""
    result: str = ""
    goal: str = ""
    met: bool | None = None


def speedup(
    work: str, ours: float, baseline: str, theirs: float, goal: float | None, *, amount: float = 0, unit: str = ""
) -> Figure:
    """Compare two durations in seconds. With `amount` and `unit` they are shown as rates, such as `bags/s`."""

    def show(seconds: float) -> str:
        return f"{amount / seconds:,.{0 if amount / seconds >= 100 else 1}f} {unit}" if amount else f"{seconds:.3g} s"

    ratio = theirs / ours
    verdict = (f"{goal:g}x", ratio >= goal) if goal else ()
    return Figure(work, show(ours), f"{baseline}: {show(theirs)}", f"{ratio:.2f}x", *verdict)


def within(work: str, seconds: float, goal: float) -> Figure:
    return Figure(work, f"{seconds:.3g} s", goal=f"{goal:g} s", met=bool(seconds <= goal))


def cpu_time() -> float:
    """User plus system seconds of this process and its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def into_cache(files: Iterable[Path | str]) -> None:
    """Read files just before a warm timing, since an idle page cache may be taken back."""
    buffer = bytearray(1 << 20)
    for path in files:
        with Path(path).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def race(
    runners: Mapping[str, Callable[[], object]],
    repeats: int = 3,
    clock: Callable[[], float] = time.perf_counter,
    before: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Median seconds of each runner. They take turns, so a busy spell slows them alike. `before` is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeats):
        for name, runner in runners.items():
            before()
            start = clock()
            runner()
            seconds[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}
