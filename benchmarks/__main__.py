"""Run benchmarks and rewrite their sections of docs/benchmarks.md: `python -m benchmarks [NAME ...]`.

A benchmark is a module `bench_NAME.py`, listed in `page.NAMES`. Its docstring is a title line and the method; `run()`
yields its figures.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import astuple
from datetime import date
from importlib import import_module

from benchmarks import page
from benchmarks.harness import CPU_INFO, HAS_BFLOAT16, HAS_VNNI, SCRATCH


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", CPU_INFO)
    units = " and ".join(name for name, has in (("VNNI", HAS_VNNI), ("bfloat16", HAS_BFLOAT16)) if has)
    name = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores, {name} {f'with {units}' if units else 'without VNNI or bfloat16'}"


def measure(name: str) -> None:
    module, figures = import_module(f"benchmarks.bench_{name}"), []
    for figure in module.run():
        figures.append(figure)
        print(*astuple(figure), sep=" | ", flush=True)
    source = f"`{name}`: {getattr(module, 'hardware', hardware)()}, {date.today()}."
    page.PAGE.write_text(page.render(page.read() | {name: page.section(module.__doc__, figures, source)}))


def main(names: list[str]) -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if unknown := set(names) - set(page.NAMES):
        sys.exit(f"There is no benchmark {unknown.pop()}. There are: {', '.join(page.NAMES)}.")
    if len(names) == 1:
        return measure(names[0])
    names = names or [name for name in page.NAMES if shutil.which("nvidia-smi") or not name.endswith("_gpu")]
    # A process each, so that none inherits another's threads or caches.
    if failed := [name for name in names if subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode]:
        sys.exit(f"These failed, and their sections are as they were: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
