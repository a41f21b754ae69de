"""The clinical columns of an experiment's samples, and their coding as numbers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, count, listing
from tilebank.evaluate.experiment import targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Rows, Samples
from tilebank.names import NUMBER, as_list, identifier
from tilebank.output.progress import log

MAX_CATEGORIES = 200


@dataclass(frozen=True)
class ClinicalColumns:
    """`text` has a row for each sample: first the experiment's own, and then those of its `external` cohorts."""

    text: pl.DataFrame
    numeric: list[str]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        """Read and check the labels that `covariate` names."""
        training, parts = experiment.participants[0], []
        if experiment.samples.per == "tile":
            raise InputError("--covariate compares patients or slides, not tiles. Use a label of those, or drop it.")
        names = list(dict.fromkeys(map(training.everyone.catalog.label, as_list(experiment.options.covariate))))
        if outcome := [name for name in names if name in map(identifier, training.labels.values())]:
            raise InputError(f"{outcome[0]} is what is predicted, so it cannot be a --covariate. Leave it out.")
        for samples in experiment.samples, *experiment.external:
            parts.append(_read(samples, names))
            for each in samples.participants:
                _require_usable(parts[-1][samples.rows_of(each)], each, parts[0][experiment.samples.rows_of(training)])
        text = pl.concat(parts)
        return cls(text, [column.name for column in text if _is_numeric(column)])

    def coded(self, learning: Rows) -> NDArray:
        """A row of numbers for each sample. Only the `learning` rows give the scales, categories and medians."""
        columns: list[NDArray] = []
        for column in self.text:
            if column.name in self.numeric:
                values = column.cast(pl.Float64)
                filled = values.fill_null(values[learning].median() or 0).to_numpy()
                columns.append(standardised(filled[:, None], learning)[:, 0])
            else:
                known = column[learning].drop_nulls().unique().sort()
                columns += [column.eq_missing(value).to_numpy() for value in known]
            columns.append(column.is_null().to_numpy())
        return np.column_stack(columns).astype(float)

    def __str__(self) -> str:
        def described(column: pl.Series) -> str:
            kind = "a number" if column.name in self.numeric else count(column.drop_nulls().n_unique(), "value")
            return f"{column.name} ({kind}" + (f", {column.null_count():,} missing)" if column.has_nulls() else ")")

        return listing(map(described, self.text), 20)


def standardised(values: NDArray, learning: Rows) -> NDArray:
    """Columns with mean 0 and deviation 1 in the `learning` rows. One that is constant there becomes 0."""
    own = values[learning]
    return (values - own.mean(0)) / np.where(np.ptp(own, axis=0) > 0, own.std(0), np.inf)


def _read(samples: Samples, names: list[str]) -> pl.DataFrame:
    """Each sample's values, as text in lower case."""
    if of_tiles := [name for name in names if samples.cohort.level(name) == "tile"]:
        raise InputError(f"{of_tiles[0]} is a label of tiles, and a --covariate is one of patients or slides.")
    keys, values = samples.ids.columns, [f"value of {name}" for name in names]
    slides = samples.cohort.labels(*names, text=True).select(*keys, **dict(zip(values, names, strict=True)))
    tidy = pl.col(values).cast(pl.String).str.strip_chars().str.to_lowercase()
    found = slides.with_columns(tidy).group_by(keys).agg(pl.col(values).drop_nulls().unique())
    for name, value in zip(names, values, strict=True):
        if len(mixed := found.filter(pl.col(value).list.len() > 1)["patient_id"].sort()):
            raise InputError(
                f"The covariate {name} differs between the slides of patient {listing(mixed)}. "
                "Give --per slide, or select slides that agree."
            )
    rows = samples.ids.join(found, on=keys, maintain_order="left")
    return rows.select(pl.col(value).list.first().alias(name) for name, value in zip(names, values, strict=True))


def _require_usable(own: pl.DataFrame, cohort: Participants, trained: pl.DataFrame) -> None:
    """Refuse a column that would tell nothing in this cohort, and so let the slides seem to add much."""
    for column in own:
        values, known = column.drop_nulls().unique(), trained[column.name].drop_nulls().unique()
        if values.is_empty():
            raise InputError(f"No patient of {cohort.name} has the covariate {column.name}. Load it, or leave it out.")
        if _is_numeric(known) and _is_numeric(values):
            continue
        if len(unknown := values.filter(~values.is_in(known.implode())).sort()) == len(values):
            raise InputError(
                f"The covariate {column.name} is {listing(unknown)} in {cohort.name}, but {listing(known.sort())} in "
                "training. Give both the same values with `tilebank derive`."
            )
        if len(unknown):
            log.warning(f"No training patient's {column.name} is {listing(unknown)}, so that tells nothing.")


def _is_numeric(column: pl.Series) -> bool:
    values = column.drop_nulls().unique().sort()
    words = values.filter(~values.str.contains(NUMBER) | ~values.cast(pl.Float64, strict=False).is_finite())
    if len(words) and len(values) - len(words) > max(targets.MAX_GRADES, len(words)):
        raise InputError(
            f"The covariate {column.name} is mostly numbers, but also {listing(map(repr, words))}. Make it a number "
            f'with `tilebank derive STORE NEW "try_cast({column.name} as double)" --cohort NAME`.'
        )
    if len(words) > MAX_CATEGORIES:
        raise InputError(
            f"The covariate {column.name} has {len(values):,} different texts, and the limit is {MAX_CATEGORIES}. "
            "Make a number or fewer categories of it with `tilebank derive`."
        )
    return words.is_empty()
