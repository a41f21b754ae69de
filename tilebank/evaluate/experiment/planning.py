"""The steps by which `train` and `probe` both get from their options to an experiment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from tilebank.errors import InputError, count, listing
from tilebank.evaluate.experiment import events, given_splits, targets
from tilebank.evaluate.experiment.experiment import Experiment
from tilebank.evaluate.experiment.folds import FoldRows
from tilebank.evaluate.experiment.participants import Participants, name_of
from tilebank.evaluate.experiment.samples import patient_groups
from tilebank.evaluate.objectives import Classes, Objective, SeveralNumbers
from tilebank.evaluate.options import ExperimentOptions
from tilebank.names import identifier, split_names
from tilebank.output.progress import log
from tilebank.query import grouping, people, splits
from tilebank.query.cohort import Cohort, Cohorts, select
from tilebank.query.labels.catalog import PATIENT, SLIDE
from tilebank.store.snapshot import Snapshot


def external_cohorts(snapshot: Snapshot, options: ExperimentOptions) -> list[Cohorts]:
    """The selections of `test`, one by one. None may be of a cohort that is trained on or named already."""
    given: Any = options.test
    is_one = isinstance(given, str | Cohort) or hasattr(given, "columns")
    tests = [given] if is_one else list(given)
    for test in tests:
        is_newer = isinstance(test, Cohort) and test.snapshot.version > snapshot.version
        if is_newer and len(select(snapshot, test).ids) < len(test.ids):
            raise InputError(
                f"The run reads version {snapshot.version} of the store, which lacks slides of the test Cohort. "
                "Select the training cohort again."
            )
    members = split_names(name_of(snapshot, each) for each in (options.cohort, *tests))
    if twice := sorted({member for member in members if members.count(member) > 1}):
        raise InputError(
            f"The cohort {twice[0]} is named twice. A cohort is either trained on or tested, and once. "
            "To test on a part of it, give --splits."
        )
    return tests


def selected(
    snapshot: Snapshot,
    cohort: Cohorts,
    where: str | None,
    labels: Mapping[str, str],
    *,
    status: events.EventColumn | None = None,
    without_normal: bool | None = None,
    of_tiles: bool = False,
    among: Cohort | None = None,
    like: Participants | None = None,
) -> Participants:
    """The labelled slides of a selection. A test cohort chooses its tiles `like` the training cohort.

    A condition that several cohorts share is read `among` them all, so it may name a label that only one of them has.
    """
    participants = Participants.of(snapshot, cohort, where, labels, status, without_normal, among).labelled()
    # A sample that is a tile does not change with the others that are chosen, so its test may choose otherwise.
    if like and not (of_tiles and participants.tile_filter):
        participants = participants.pinned_to(like.tile_condition)
    return participants.with_tiles()


@dataclass(frozen=True)
class GivenSplit:
    """A user's split of some slides."""

    slides: pl.DataFrame
    columns: pl.DataFrame  # with a row for each of `slides`

    @classmethod
    def read(cls, source: Any, participants: Participants) -> "GivenSplit":
        return cls(participants.cohort.ids, given_splits.of_slides(source, participants.cohort))

    def narrow(self, participants: Participants) -> Participants:
        """Leave out the slides that it gives no part."""
        listed = self.columns.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        return participants.keep(self.slides.filter(listed), "not in the split")

    def columns_for(self, participants: Participants) -> pl.DataFrame:
        """Its columns, with a row for each of the participants' slides."""
        places = participants.slides.select(SLIDE).join(self.slides.with_row_index(), on=SLIDE, maintain_order="left")
        return self.columns[places["index"]]

    def folds(self, participants: Participants, order: given_splits.FoldOrder, drop_leaks: bool) -> list[FoldRows]:
        """Its folds, over the participants' slides."""
        groups = patient_groups(participants.cohort, participants.slides)
        return given_splits.given_folds(self.columns_for(participants), groups, participants.slides, order, drop_leaks)


def with_known_group(participants: Participants, group: str | None) -> Participants:
    """Those whom folds by `group` can place: a patient of unknown site could be of any, so they are left out."""
    if not group:
        return participants
    catalog = participants.everyone.catalog
    label = catalog.label(group)
    if participants.everyone.level(label) == "tile":
        raise InputError(f"{label} is a label of tiles, and --group takes one of patients or slides.")
    unknown = grouping.without_site(catalog, participants.cohort.ids, label)
    participants = participants.keep(participants.slides.join(unknown, on=PATIENT, how="anti"), f"no {label}")
    grouping.describe(catalog, participants.cohort.ids, label)
    return participants


def tell_of_leaks(experiment: Experiment) -> None:
    """Say how many slides `drop_leaks` took out of each part."""
    for (part,), rows in experiment.leaks.sort("part", "fold").partition_by("part", as_dict=True).items():
        over = f", summed over {experiment.fold_count} folds" if experiment.fold_count > 1 else ""
        log.warning(
            f"Left out {count(len(rows), f'leaking {part} slide')} of {count(rows.n_unique(PATIENT), 'patient')}"
            f"{over}. Training is as the split gives it."
        )


def warn_of_overlaps(cohorts: Sequence[Participants], group: str | None) -> None:
    """Name the ids that cohorts have in common, and count the test patients with a training value of `group`."""
    training, *tests = cohorts
    people.warn_of_namesakes(training.everyone.snapshot, pl.concat(each.cohort.patient_ids for each in cohorts))
    if not (group and tests):
        return
    catalog = pooled(training.everyone.snapshot, (each.name for each in cohorts)).catalog
    if (label := identifier(group)) not in (*catalog.names("patient"), *catalog.names("slide")):
        return
    trained, *tested = (catalog.of_slides(each.cohort.ids, [label], text=True) for each in cohorts)
    if number := pl.concat(tested).join(trained, on=label, how="semi").n_unique(PATIENT):
        log.warning(
            f"--group keeps folds apart, not test cohorts: training shares its {label} with "
            f"{count(number, 'test patient')}. If {label} names people, derive the label {people.PERSON_LABEL} from it."
        )


def split_source(options: ExperimentOptions) -> Any:
    """The label or table of `splits`, or None where folds are to be drawn."""
    return None if isinstance(options.splits, str) and options.splits == given_splits.NONE else options.splits


def of_known_classes(test: Participants, objective: Objective | SeveralNumbers) -> Participants:
    """A test cohort with its labels spelled as the training classes, and without those that are none of them."""
    if not isinstance(objective, Classes):
        return test
    test = targets.respelled(test, objective)
    return test.keep(pl.col("label").is_in(objective.names), f"label is none of {listing(objective.names)}")


def without_training_people(test: Participants, training: Participants) -> Participants:
    """A test cohort without those who are also patients of the training cohort."""
    snapshot = training.everyone.snapshot
    seen = people.person_key(test.slides, snapshot).is_in(set(people.person_key(training.slides, snapshot)))
    if seen.all():
        raise InputError(
            f"Every patient of {test.name} is also in {training.name} ({listing(test.patients['patient_id'], 3)}), so "
            f"it is no external cohort. Pool the two, which keeps each person in one fold: "
            f"--cohort {training.name}+{test.name}."
        )
    return test.keep(test.slides.filter(~seen), f"also a patient of {training.name}")


def without_copies(test: Participants, training: Participants) -> Participants:
    """A test cohort without the patients who have a copy of a training patient's slide."""
    copies = splits.copies(training.everyone.snapshot, pl.concat([training.everyone.ids, test.everyone.ids]))
    seen = copies.join(copies.join(training.slides, on=PATIENT, how="semi"), on="link", how="semi")
    return test.keep(test.slides.join(seen, on=PATIENT, how="anti"), "has a copy of a training slide")


def pooled(snapshot: Snapshot, cohorts: Iterable[Cohorts]) -> Cohort:
    """The whole of the cohorts that these selections draw on."""
    return select(snapshot, [name_of(snapshot, each) for each in cohorts])
