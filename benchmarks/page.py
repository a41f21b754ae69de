"""docs/benchmarks.md: a section for each benchmark, above the projections."""

import re
from collections.abc import Iterable

from benchmarks.harness import ROOT, Figure
from benchmarks.projections import projections

PAGE = ROOT / "docs" / "benchmarks.md"
# In the order in which data flows.
NAMES = [
    *(
        "peers",
        "tiles",
        "encoders",
        "rounding",
        "encoders_gpu",
        "ingest",
        "chosen_tiles",
        "workers",
        "import",
        "annotate",
    ),
    *("bags", "sql", "search", "explore", "tile_models"),
    *("cohorts", "training", "training_gpu", "mil", "probes", "sgd", "probes_full", "intervals", "report"),
    *("store", "kills", "s3", "sharing", "scale"),
]
HEAD = """# Benchmarks

`python -m benchmarks` writes this page, in about two hours on an idle machine. `python -m benchmarks NAME` rewrites
one section. Each figure is measured beside its baseline in one run. A section that needs a GPU is kept as it is where
there is none. Inputs take about 40 GB, in `TILEBANK_BENCH_DIR` or the temporary folder.
"""
MET, MISSED = ", met", ", **missed**"


def row(figure: Figure) -> str:
    goal = figure.goal + {True: MET, False: MISSED, None: ""}[figure.met]
    return f"| {figure.work} | {figure.tilebank} | {figure.baseline} | {figure.result} | {goal} |"


def section(docstring: str, rows: Iterable[str], source: str) -> str:
    title, _, method = docstring.strip().partition("\n")
    table = ["| work | tilebank | baseline | result | goal |", "| --- | --- | --- | --- | --- |", *rows]
    return "\n\n".join([f"## {title.rstrip('.')}", method.strip(), "\n".join(table), source])


def read() -> dict[str, str]:
    parts = re.split(r"^<!-- (\w+) -->\n", PAGE.read_text(), flags=re.MULTILINE)
    return {name: text.strip() for name, text in zip(parts[1::2], parts[2::2], strict=True) if name in NAMES}


def render(sections: dict[str, str]) -> str:
    ordered = {name: sections[name] for name in NAMES if name in sections}
    parts = ordered | {"projections": projections(ordered)}
    return "\n".join([HEAD, *(f"<!-- {name} -->\n{text}\n" for name, text in parts.items())])
