"""The run folder of `probe`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from tilebank.errors import listing
from tilebank.evaluate.estimates import ALONE, Estimate, people_of
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.for_probing import ProbeExperiment
from tilebank.evaluate.experiment.samples import Rows
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Objective, Survival
from tilebank.evaluate.options import CLASS_METRICS, ProbeOptions
from tilebank.evaluate.runs import folders, local_paths, records
from tilebank.evaluate.runs.folders import OccupiedError
from tilebank.evaluate.runs.run_folder import RunFolder
from tilebank.names import as_list, split_names
from tilebank.query.labels.catalog import IDS, PATIENT

CLASSIFIERS = "classifiers.safetensors"


@dataclass(frozen=True, repr=False)
class ProbeRun(RunFolder):
    """A folder written by `probe`. It keeps scores, predictions and the linear classifiers."""

    kind: ClassVar = "probe"

    @classmethod
    def of(
        cls, folder: Path, experiment: ProbeExperiment, options: ProbeOptions, models: list[str], method: dict[str, Any]
    ) -> Self:
        """The run that an experiment is to become. `method` has every setting of its protocol."""
        samples, (training, *tests) = experiment.samples, experiment.participants
        settings = {
            name: getattr(options, name) for name in ("label", "protocol", "where", "test_where", "patients", "group")
        }
        settings |= {"cohort": training.name, "test": split_names(test.name for test in tests), "models": models}
        settings |= {"per": samples.per, "splits": experiment.split_names, "folds": experiment.fold_count}
        settings |= {"seeds": list(options.all_seeds), "shots": sorted(set(options.shots))}
        if options.genes is not None:
            settings["genes"] = experiment.objective.names  # type: ignore[union-attr]
        if options.covariate:
            settings["covariate"] = as_list(options.covariate)
        if status := training.status:
            settings["censored" if status.censored else "event"] = status.column
        record = records.heading(experiment.snapshot, cls.kind, folder) | records.describe(experiment, settings, method)
        record |= {"samples": len(samples.table), "patients": samples.ids.filter(~samples.anonymous).n_unique(PATIENT)}
        record["metric"] = options.metric or (CLASS_METRICS[0] if experiment.classes else experiment.objective.headline)
        if experiment.classes:
            counts = np.bincount(experiment.targets, minlength=len(experiment.classes)).tolist()
            record["classes"] = dict(zip(experiment.classes, counts, strict=True))
        if options.where and record["settings"]["where"] != options.where:  # they may differ only in a folder
            record["where_hash"] = folders.content_hash(options.where.encode())
        return cls(folder, record | {"files": {}})

    @property
    def metric(self) -> str:
        return self.record["metric"]

    @property
    def method(self) -> str:
        return self.settings["protocol"]

    @property
    def compared(self) -> dict[str, str]:
        summary = self.table("summary.csv").with_columns(pl.col("tokens").cast(pl.String))
        tokens = dict(summary.filter(pl.col("tokens") != "better")["model", "tokens"].rows())
        return {model: tokens.get(model, "") for model in self.settings["models"]}

    @property
    def scored_cohorts(self) -> list[str]:
        return ["+".join(self.settings["test"]) or self.settings["cohort"]]

    def scored(self, model: str, cohort: str) -> tuple[pl.DataFrame, Objective] | None:
        if self.method == "ridge":  # it keeps no predictions
            return None
        rows = self.table("predictions.csv").filter(pl.col("shots").is_null(), model=model)
        if "patch" in rows:
            rows = self._with_lone_patches(rows)
        return rows, self._as_classes() if self.classes else Survival()

    @property
    def cohorts(self) -> dict[str, dict[str, Any]]:
        """The counts of each cohort. A folder of tilebank 0.2.0 has them only for all its cohorts together."""
        if "cohorts" in self.record:
            return self.record["cohorts"]
        name = "+".join([self.settings["cohort"], *self.settings["test"]])
        counts = {"patients": self.record["patients"], "slides": self.record["samples"]}
        return {name: counts | {"role": "train and test", "classes": self.record.get("classes")}}

    @property
    def left_out(self) -> pl.DataFrame:
        if "left_out.csv" in self.hashes:
            return super().left_out
        return pl.DataFrame(schema=dict.fromkeys([*IDS, "reason"], pl.String))

    def _with_lone_patches(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows, with those marked whose patient is unknown. `folds.csv` lists just these by name."""
        if "patch" not in (sides := self.table("folds.csv")):
            return rows
        alone = sides.select(*PATIENT, "patch").drop_nulls().unique().with_columns(pl.lit(True).alias(ALONE))
        rows = rows.join(alone, on=[*PATIENT, "patch"], how="left", maintain_order="left")
        return rows.with_columns(pl.col(ALONE).fill_null(False))

    def ridge_estimate(self, model: str, mean: float) -> Estimate:
        """A ridge probe's figure, from the patients' influences that it keeps. One of tilebank 0.2.0 has none."""
        if "influence.csv" not in self.hashes:
            return Estimate.without_interval(mean)
        rows = self.table("influence.csv").filter(model=model)
        rows = rows.with_columns(person=people_of(self._with_lone_patches(rows) if "patch" in rows else rows))
        people, influence = (column.to_numpy() for column in rows.sort("person")["person", "influence"])
        is_shared = self.table("folds.csv").filter(pl.col("part").n_unique().over(PATIENT) > 1).height > 0
        return Estimate(mean, people, influence, 0, METRICS[self.metric].limits, is_shared, len(people))

    def save(self, folds: Sequence[FoldRows], classifiers: Mapping[str, Sequence[Rows | None]]) -> None:
        """Write each model's classifier for each seed and fold, if the protocol has any. Few-shot fits are left out."""
        from safetensors.numpy import save

        whole = [number for number, fold in enumerate(folds) if not fold.shots]
        tensors = {"seed": np.array([folds[n].seed for n in whole]), "fold": np.array([folds[n].number for n in whole])}
        for model, layers in classifiers.items():
            if layers[0] is None:
                return
            stacked = np.array([layers[number] for number in whole])
            tensors |= {f"{model}.weight": stacked[:, :, :-1].copy(), f"{model}.bias": stacked[:, :, -1].copy()}
        self.write({CLASSIFIERS: save(tensors)})

    def require_same_as(self, earlier: "ProbeRun") -> None:
        """Refuse a folder that holds a probe of other settings, recipes or tiles. Newer data may replace it."""
        changes = records.differences(earlier._terms, self._terms)
        if not changes and earlier.hashes and earlier.record.get("where_hash") != self.record.get("where_hash"):
            changes = ["its --where names another path"]
        if changes:
            raise OccupiedError(f"{self.path} holds another probe ({listing(changes, 3)}). Give another --out.")

    @property
    def _terms(self) -> dict[str, Any]:
        # The strengths are no option, and release 0.2.0 computed them, so their last digit differs by processor.
        training = {name: value for name, value in self.training.items() if name != "strengths"}
        recipes = {name: model | {"origin": None} for name, model in self.models.items()}
        settings = local_paths.shortened(self.settings)
        if self.tile_condition and settings["per"] != "tile":  # a Cohort's is not among the settings
            settings["tile condition"] = self.tile_condition.key
        return {"settings": settings, "training": training, "models": recipes, "tiling": self.tiling}
