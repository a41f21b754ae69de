"""What a store holds, and which slides did not make it in."""

from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

import polars as pl

from tilebank.errors import count, listing
from tilebank.output.progress import size, text_table
from tilebank.store.bank import Bank
from tilebank.store.ledger.events import FORMAT
from tilebank.store.records import Column, Computation, Grid, Outcome, Slide, Tag, Vectors

SHOWN_PROBLEMS = 50
SHOWN_SETTINGS = 70  # characters
SHOWN_FEATURES = 30  # rows; with more, the cohorts are summed


@dataclass(frozen=True)
class Status:
    store: str
    format: int
    version: int
    cohorts: list[dict[str, Any]]  # cohort, patients, slides, labels (of patients and slides)
    features: list[dict[str, Any]]  # cohort, tiling, model, dim, slides, tiles, bytes
    not_stored: list[dict[str, Any]]  # cohort, slide_id, tiling, state, cause, path
    tags: list[dict[str, Any]]  # name, target, lost
    damaged_files: int
    computed: list[dict[str, Any]] = field(default_factory=list)  # cohort, column, columns, made_by

    @property
    def headline(self) -> str:
        totals = [count(sum(cohort[f"{noun}s"] for cohort in self.cohorts), noun) for noun in ("patient", "slide")]
        models = count(len({row["model"] for row in self.features}), "model")
        return (
            f"{self.store}, version {self.version}: {count(len(self.cohorts), 'cohort')}, {', '.join(totals)}, {models}"
        )

    def __str__(self) -> str:
        features = self.features
        if len(features) > SHOWN_FEATURES:
            models = pl.DataFrame(features).group_by("tiling", "model", "dim", maintain_order=True)
            features = models.agg(pl.len().alias("cohorts"), pl.sum("slides", "tiles", "bytes")).to_dicts()
        features = [row | {"bytes": size(row["bytes"])} for row in features]
        shown = ("cohort", "slide_id", "state", "cause")
        problems = [{name: row[name] for name in shown} for row in self.not_stored[:SHOWN_PROBLEMS]]
        parts = [self.headline, text_table(self.cohorts), text_table(features)]
        if self.computed:
            made = [
                {name: row[name] for name in ("cohort", "column")} | _brief(row["made_by"]) for row in self.computed
            ]
            parts.append(f"Computed tile columns; --json has all that made them:\n{text_table(made)}")
        if self.not_stored:
            more = "; --json lists them all" if len(self.not_stored) > SHOWN_PROBLEMS else ""
            parts.append(f"{count(len(self.not_stored), 'slide')} not stored{more}:\n{text_table(problems)}")
        if self.tags:
            parts.append("Tags: " + ", ".join(describe_tag(Tag(**tag)) for tag in self.tags))
        if self.damaged_files:
            parts.append(f"{count(self.damaged_files, 'file')} damaged: `tilebank verify` names the slides.")
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__


def status(bank: Bank) -> Status:
    """Counts by cohort and model, and each slide that failed or had no tissue, with the cause."""
    snapshot = bank.snapshot
    labels = snapshot.table(Column).filter(pl.col("level") != "tile").group_by("cohort").agg(labels=pl.len())
    cohorts = snapshot.table(Slide).group_by("cohort").agg(patients=pl.col("patient_id").n_unique(), slides=pl.len())
    cohorts = cohorts.join(labels, on="cohort", how="full", coalesce=True).fill_null(0).sort("cohort")
    keys = ["cohort", "tiling", "model"]
    dims = {name: model.dim for name, model in snapshot.models.items()}
    vectors = snapshot.table(Vectors)
    features = vectors.group_by(keys).agg(slides=pl.len(), tiles=pl.sum("rows"), bytes=pl.sum("size")).sort(keys)
    features.insert_column(3, pl.Series("dim", [dims[model] for model in features["model"]], pl.Int64))
    outcomes = snapshot.table(Outcome).sort("state", "cohort", "slide_id")
    in_use = [*vectors["file"], *snapshot.table(Grid)["file"]] if snapshot.damaged else []
    derived = [
        Computation(column.cohort, column.name, [column.name], {"command": "derive", "expression": column.expression})
        for column in snapshot.find(Column)
        if column.level == "tile" and column.expression
    ]
    return Status(
        bank.location,
        FORMAT,
        snapshot.version,
        cohorts.to_dicts(),
        features.to_dicts(),
        outcomes.select("cohort", "slide_id", "tiling", "state", "cause", "path").to_dicts(),
        [vars(tag) for tag in snapshot.find(Tag)],
        len(snapshot.damaged.intersection(in_use)),
        [
            {"cohort": made.cohort, "column": made.name, "columns": made.columns, "made_by": made.made_by}
            for made in sorted([*snapshot.find(Computation), *derived], key=lambda made: made.key)
        ],
    )


def _brief(made_by: dict[str, Any]) -> dict[str, Any]:
    """The command, the version that it read, and the start of its plain settings."""
    plain = {name: value for name, value in made_by.items() if value is not None and not isinstance(value, dict)}
    first = {"command": plain.pop("command", ""), "from version": str(plain.pop("version", ""))}
    settings = (f"{name}={listing(value) if isinstance(value, list) else value}" for name, value in plain.items())
    return first | {"with": shorten("; ".join(settings), SHOWN_SETTINGS, placeholder=" ...")}


def describe_tag(tag: Tag) -> str:
    lost = f", has lost {count(tag.lost, 'patient')} to forget" if tag.lost else ""
    return f"{tag.name} (version {tag.target}{lost})"
