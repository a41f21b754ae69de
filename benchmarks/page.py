"""docs/benchmarks.md: a section for each benchmark, above the projections."""

import re
from collections.abc import Sequence

from benchmarks.harness import ROOT, Figure
from benchmarks.projections import projections

PAGE = ROOT / "docs" / "benchmarks.md"
# In the order in which data flows.
NAMES = [
    *("peers", "tiles", "encoders", "rounding", "encoders_gpu", "ingest", "chosen_tiles", "workers"),
    *("import", "annotate", "bags", "sql", "search", "explore", "tile_models"),
    *("cohorts", "training", "training_gpu", "mil", "probes", "sgd", "probes_full", "intervals", "report"),
    *("store", "kills", "s3", "sharing", "scale"),
]
HEAD = """# Benchmarks

`python -m benchmarks` writes this page, in about two hours on an idle machine. `python -m benchmarks NAME` rewrites
the section that has that name below it. Each figure is measured beside its baseline, and a goal is met unless it is
marked. A section that needs a GPU is kept where there is none. Inputs take about 40 GB, in `TILEBANK_BENCH_DIR` or the
temporary folder.
"""


def table(figures: Sequence[Figure]) -> str:
    """Markdown without the empty columns. A baseline that all rows share heads its column."""
    baselines = [figure.baseline.rpartition(": ") for figure in figures]
    names = {name for name, _, value in baselines if value}
    shared = names.pop() if len(names) == 1 else ""
    columns = {
        "work": [figure.work for figure in figures],
        "tilebank": [figure.tilebank for figure in figures],
        shared or "baseline": [value if shared else name + colon + value for name, colon, value in baselines],
        "result": [figure.result for figure in figures],
        "goal": [
            figure.goal + (", **missed**" if figure.met is not None and not figure.met else "") for figure in figures
        ],
    }
    filled = [[title, "---", *cells] for title, cells in columns.items() if any(cells)]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*filled, strict=True))


def section(docstring: str, figures: Sequence[Figure], source: str) -> str:
    title, _, method = docstring.strip().partition("\n")
    return "\n\n".join([f"## {title.rstrip('.')}", method.strip(), table(figures), source])


def read() -> dict[str, str]:
    parts = re.split(r"^<!-- (\w+) -->\n", PAGE.read_text(), flags=re.MULTILINE)
    return {name: text.strip() for name, text in zip(parts[1::2], parts[2::2], strict=True) if name in NAMES}


def render(sections: dict[str, str]) -> str:
    ordered = {name: sections[name] for name in NAMES if name in sections}
    parts = ordered | {"projections": projections(ordered)}
    return "\n".join([HEAD, *(f"<!-- {name} -->\n{text}\n" for name, text in parts.items())])
