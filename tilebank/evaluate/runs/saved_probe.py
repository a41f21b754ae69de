"""A probe's folder as a model to apply: one model's classifiers, and whom each of them learned from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from safetensors.numpy import load

from tilebank.errors import InputError, UsageError, listing
from tilebank.evaluate.experiment.samples import Rows
from tilebank.evaluate.objectives import Classes
from tilebank.evaluate.runs.folders import RunRecord
from tilebank.evaluate.runs.probe_run import CLASSIFIERS, ProbeRun
from tilebank.names import Names, model_name, split_names
from tilebank.query.labels.catalog import PATIENT

LINEAR = ("logistic", "sgd")


@dataclass(frozen=True, repr=False)
class SavedProbe(ProbeRun):
    """Its `folds` number the classifiers of all seeds. `model` is one of those that the probe compared."""

    model: str
    status = None  # it predicts no survival

    @classmethod
    def open(cls, path: Path, record: RunRecord, model: Names | None) -> Self:
        """Where several were compared, `model` chooses one."""
        run = ProbeRun(path, record)
        if not run.is_complete:
            raise InputError(f"The probe in {path} is unfinished. Repeat its `probe` command.")
        if run.method not in LINEAR:
            raise InputError(
                f"The protocol {run.method} keeps no model to predict with. Use `train`, or `probe` with --protocol "
                f"{' or '.join(LINEAR)}."
            )
        if CLASSIFIERS not in run.hashes:
            raise InputError(
                f"{path} was written before probes kept their classifiers. Repeat its `probe` command, which adds them."
            )
        compared = run.settings["models"]
        chosen = compared[0] if len(compared) == 1 else "+".join(map(model_name, split_names(model or ())))
        if chosen not in compared:
            raise UsageError(f"The probe in {path} compared {listing(compared, 20)}. Choose one with --model.")
        return cls(path, record, chosen)

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        return {name: self.record["models"][name] for name in split_names(self.model)}

    @property
    def per(self) -> str:
        """Whether it scores a tile, a slide or a patient."""
        return self.settings["per"]

    @property
    def objective(self) -> Classes:
        return self._as_classes()

    @cached_property
    def _tensors(self) -> dict[str, Rows]:
        return load(self.read(CLASSIFIERS))

    @cached_property
    def layers(self) -> Rows:
        """The classifiers, as (folds, classes, width + 1) with the bias last."""
        return np.dstack([self._tensors[f"{self.model}.{part}"] for part in ("weight", "bias")])

    @property
    def folds(self) -> range:
        return range(len(self.layers))

    @cached_property
    def splits(self) -> pl.DataFrame:
        """Each patient's part in each of the `folds`."""
        fits = pl.DataFrame({name: self._tensors[name] for name in ("seed", "fold")})
        fits = fits.with_columns(number=pl.int_range(pl.len()))
        sides = self.table("folds.csv").filter(pl.col("shots").is_null()).join(fits, on=["seed", "fold"])
        if self.training.get("adamw"):  # eva's preset chooses the epoch on the test side, unless another validates
            validated = (pl.col("part") == "validation").any().over("number")
            sides = sides.with_columns(part=pl.when(validated).then("part").otherwise(pl.lit("train")))
        # Patches without a patient are split one by one and not all listed, so every fold saw their stand-in.
        named = sides.filter(pl.col("patch").is_null()) if "patch" in sides else sides
        splits = named.select(*PATIENT, "part", fold="number")
        if "patch" not in sides:
            return splits
        used = self.table("slides.csv").filter(pl.col("cohort").is_in(split_names(self.settings["cohort"])))
        stand_ins = used.select(PATIENT).unique().join(named, on=PATIENT, how="anti").with_columns(part=pl.lit("train"))
        return pl.concat([splits, stand_ins.join(fits.select(fold="number"), how="cross")])
