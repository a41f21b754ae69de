"""The site check of a run: the rows of its `sites.csv`, and what they mean in words."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray

from tilebank.errors import count
from tilebank.evaluate.estimates import Estimate, People, figure_text, people_of_samples
from tilebank.evaluate.experiment import targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.metrics import METRICS
from tilebank.evaluate.objectives import Classes, Scored, Survival
from tilebank.evaluate.sites import confounding, labels
from tilebank.evaluate.sites.confounding import SiteFold
from tilebank.evaluate.sites.robustness import NEIGHBOURS, Robustness, robustness
from tilebank.output.progress import log
from tilebank.query.labels.catalog import PATIENT

MOST_COMPARED = 2000  # samples, for the robustness index
TELLING = 0.05  # a site whose score is surely over chance, and by this much, gives the label away
NOT_CHECKED = "No site is known, so it was not checked whether the result rests on one. Load a label `site` for that."
FIGURES = ("score", "site_alone", "within_sites", "new_sites")
SCHEMA: dict[str, Any] = dict.fromkeys(("cohort", "model", "by", "metric"), pl.String)
SCHEMA |= dict.fromkeys(("sites", "sites_trained_on", "patients", "neighbours"), pl.Int64)
SCHEMA |= dict.fromkeys(("chance", *(name + end for name in FIGURES for end in ("", "_low", "_high"))), pl.Float64)
SCHEMA |= dict.fromkeys(Robustness._fields, pl.Float64)
Row = dict[str, Any]


class HeldOut(NamedTuple):
    """A fold's training rows, the rows that it scored, and their scores. A ridge probe scores some `columns`."""

    learned: NDArray
    rows: NDArray
    scores: NDArray
    columns: NDArray | None = None

    def of(self, truth: NDArray, rows: NDArray) -> NDArray:
        return truth[rows] if self.columns is None else truth[np.ix_(rows, self.columns)]


class Side(NamedTuple):
    """The truth and the site, or null, of the samples that were learned from or scored."""

    truth: NDArray
    sites: pl.Series


def sites_of(experiment: Experiment, samples: Samples) -> pl.DataFrame:
    """A column for each label of sites, and a row for each sample."""
    options = experiment.options
    return labels.of_samples(labels.of_slides(samples.cohort, options.label, options.group), samples.table)


def sites_hash(experiment: Experiment) -> str:
    """A hash of the sites, by which a study notices that a finished run's check is out of date."""
    tables = (sites_of(experiment, samples).write_csv() for samples in (experiment.samples, *experiment.external))
    return xxhash.xxh3_64_hexdigest("".join(tables).encode())


def check(experiment: Experiment, samples: Samples, cohort: str, models: dict[str, list[HeldOut]]) -> pl.DataFrame:
    """Check each model's scores of some samples by each label of sites, and say what was found."""
    objective, is_own = experiment.objective, samples is experiment.samples
    scored = sites_of(experiment, samples)
    learned = scored if is_own else sites_of(experiment, experiment.samples)
    truth = experiment.targets if is_own else targets.encode(samples.table, objective)
    people, rows = people_of_samples(samples), []
    for model, folds in models.items() if scored.width else ():
        compared = _some(samples, np.unique(np.concatenate([fold.rows for fold in folds])))
        vectors = samples.vectors_of(model, compared)
        for sites in scored:
            unknown = pl.Series(dtype=pl.String).extend_constant(None, len(experiment.targets))
            training = Side(experiment.targets, learned.get_column(sites.name, default=unknown))
            if row := figures(objective, training, Side(truth, sites), people, folds):
                known = sites[compared].is_not_null().to_numpy()
                at = compared[known]
                if len(at) and row["sites"] > 1:
                    groups = _biology(objective, truth[at]), sites[at].rank("dense").to_numpy(), people[at]
                    row |= robustness(vectors[known], *groups)._asdict() | {"neighbours": NEIGHBOURS}
                rows.append({"cohort": cohort, "model": model} | row)
    found = table(rows)
    if found.is_empty():
        log.info(f"{cohort}: {NOT_CHECKED}")
    for row in found.to_dicts():
        log.info(f"{cohort}, {row['model']}: {' '.join(sentences(row))}")
    for warning in dict.fromkeys(filter(None, map(warning_of, found.to_dicts()))):
        log.warning(f"{cohort}: {warning}")
    return found


def table(rows: Sequence[Row]) -> pl.DataFrame:
    return pl.DataFrame([[row.get(name) for name in SCHEMA] for row in rows], SCHEMA, orient="row").fill_nan(None)


def figures(objective: Scored, learned: Side, scored: Side, people: People, folds: Sequence[HeldOut]) -> Row | None:
    """One model's row for one label of sites, or None if no scored sample has a site."""
    numbers = pl.concat([learned.sites, scored.sites]).rank("dense").cast(pl.Int64).fill_null(0).to_numpy()
    before, after = np.split(numbers, [len(learned.sites)])  # 0 is for no site
    known = []
    for fold in folds:
        if (kept := after[fold.rows] > 0).any():
            rows = fold.rows[kept]
            taught, truth = fold.of(learned.truth, fold.learned), fold.of(scored.truth, rows)
            known.append(SiteFold(taught, before[fold.learned], truth, after[rows], people[rows], fold.scores[kept]))
    if not known:
        return None
    seen = set().union(*(np.intersect1d(fold.sites, fold.learned_sites) for fold in known))
    score = confounding.overall(objective, known)
    row = {"by": scored.sites.name, "metric": objective.headline, "chance": score.chance, "sites_trained_on": len(seen)}
    row |= {"sites": len(set().union(*(fold.sites for fold in known)))}
    row |= {"patients": len(np.unique(np.concatenate([fold.people for fold in known])))}
    row |= _columns("score", score) | _columns("within_sites", confounding.within_sites(objective, known))
    if not len(known[0].learned_sites):  # an older run folder does not say whom it learned from
        return row | {"sites_trained_on": None}
    if not seen or row["sites"] == 1:  # it has nothing to go by
        row |= {"site_alone": score.chance} | _columns("new_sites", over := confounding.at_new_sites(objective, known))
        # A few sites may agree by luck, and other sites are no surer than other patients.
        return row | {"new_sites_low": np.min([over.low, score.low]), "new_sites_high": np.max([over.high, score.high])}
    return row | _columns("site_alone", confounding.site_alone(objective, known))


def _columns(name: str, figure: Estimate) -> Row:
    return {name: figure.mean, f"{name}_low": figure.low, f"{name}_high": figure.high}


def _some(samples: Samples, rows: NDArray) -> NDArray:
    """At most `MOST_COMPARED` of the rows, the same for every model."""
    if len(rows) <= MOST_COMPARED:
        return rows
    return np.sort(np.random.default_rng(samples.table.n_unique(PATIENT)).choice(rows, MOST_COMPARED, replace=False))


def _biology(objective: Scored, truth: NDArray) -> NDArray:
    """The classes of the robustness index: the label's, the event, or a number's halves. Many genes have none."""
    if isinstance(objective, Classes):
        return truth
    if isinstance(objective, Survival):
        return truth[:, 1]
    values = truth.reshape(len(truth), -1)
    return values[:, 0] > np.median(values) if values.shape[1] == 1 else np.zeros(len(truth))


def shown(row: Row, name: str) -> str:
    """One of a row's `FIGURES`, with its interval."""
    return figure_text(row[name], row[f"{name}_low"], row[f"{name}_high"])


def sentences(row: Row) -> Iterator[str]:
    """A row in words."""
    by, metric = row["by"], METRICS[row["metric"]].label
    if row["sites"] == 1:
        yield f"Everyone scored has the same {by}, so it explains nothing of the score."
        return
    among = f"{count(row['patients'], 'patient')} with {row['sites']:,} values of {by}"
    if row["sites_trained_on"]:
        yield f"On {among}, the {by} alone scores {metric} {shown(row, 'site_alone')}."
    elif row["sites_trained_on"] == 0:
        yield f"On {among}, none of them trained on, the {by} alone scores {metric} {shown(row, 'site_alone')}."
    if row["new_sites_low"] is not None:
        yield f"For other values of {by}, the model scores {shown(row, 'new_sites')}, with a 95% interval over these."
    if row["within_sites"] is None:
        yield f"The model has no score within one {by}, as no {by} has patients of a fold who differ in the label."
    else:
        scores = f"{shown(row, 'within_sites')}, against {row['score']:.3f} for these patients together"
        yield f"Within one {by} the model scores {metric} {scores}."
    if row["same_site"] is not None:
        near = f"{row['same_site']:.0%} of nearest neighbours share the {by} ({row['same_site_chance']:.0%} by chance)"
        index = "undefined"
        if row["robustness"] is not None:
            index = f"{row['robustness']:.2f} ({row['robustness_chance']:.2f} by chance)"
        yield f"In its vectors {near}, and the robustness index is {index}."


def warning_of(row: Row) -> str | None:
    """What to say if the site gives the label away, or else if the model does surely worse within one."""
    by, low, high = row["by"], row["site_alone_low"], row["within_sites_high"]
    if row["score"] is None:
        return None
    if low is None or low <= row["chance"] or row["site_alone"] < row["chance"] + TELLING:
        if high is None or high >= row["score"] or row["within_sites"] > row["score"] - TELLING:
            return None
        scores = f"{row['within_sites']:.3f} within one {by}, against {row['score']:.3f} over all"
        return f"{row['model']} scores {scores}, so a part of its score comes from telling those apart."
    label = "a label that holds it" if by == labels.SOURCE else by
    return (
        f"The {by} alone scores {METRICS[row['metric']].label} {row['site_alone']:.3f}, so a model may have learned "
        f"its stain or scanner. For the score at a new {by}, hold each out with --group {label}."
    )
