"""The report's last section: the store, the models and the settings."""

import json
from typing import Any

import polars as pl

from tilebank.evaluate.report.page import Page
from tilebank.evaluate.report.results import Results
from tilebank.evaluate.runs import local_paths


def provenance(page: Page, results: Results) -> None:
    record = results.record
    page.heading("Provenance")
    store = record["store"]
    store_name = local_paths.last_part(store["location"])
    page.text(
        f"tilebank {record['tilebank']} read version {store['version']} of the store {store_name} "
        f"({store['uuid']}). Beside this page, report/figures has each figure and report/tables all the numbers."
    )
    rows: dict[tuple[str, str], str] = {}  # in words, by what it is of and its JSON
    examples: dict[Any, int] = {}  # a run of each model, and of each task and method
    for number, cell in enumerate(results.cells):
        examples.setdefault(cell["stored"], number)
        examples.setdefault((cell["task"], cell["command"], cell["method"]), number)
    for number in set(examples.values()):
        run, own = results.run(number), results.cells[number]
        settings = {k: v for k, v in run.settings.items() if v not in (None, []) and k not in ("model", "models")}
        parts = {f"model {name}": model for name, model in run.models.items()}
        parts |= {"tiling": run.tiling, f"method {own['method']}": run.training}
        parts |= {f"task {own['task']}": {k: v for k, v in settings.items() if k not in ("aggregator", "patients")}}
        for what, value in local_paths.shortened(parts).items():
            rows[what, json.dumps(value, ensure_ascii=False)] = _in_words(value)
    for task in (task for task in record["tasks"] if task["rule"]):
        rule, values = local_paths.shortened([task["rule"], task["values"]])
        given = f", where {_in_words(values)}" if values else ""
        what, label = f"task {task['name']}", task["label"]
        rows[what, f"{label} = {rule} {values or ''}"] = f"{label} = {_in_words(rule)}{given}"
    page.save("provenance", pl.DataFrame(sorted(rows), ["what", "settings"], orient="row"))
    with page.folded("Recipes, tilings, selections, label rules and seeds"):
        shown = [(what, words) for (what, _), words in sorted(rows.items())]
        page.table(pl.DataFrame(shown, ["what", "settings"], orient="row"))


def _in_words(value: Any) -> str:
    """A JSON value as `name: value; name: value`, without what is empty."""
    if isinstance(value, dict):
        filled = {name.replace("_", " "): each for name, each in value.items() if each not in (None, "", [], {})}
        return "; ".join(
            f"{name} ({_in_words(each)})" if isinstance(each, dict) else f"{name}: {_in_words(each)}"
            for name, each in filled.items()
        )
    if isinstance(value, list):
        return ", ".join(map(_in_words, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
