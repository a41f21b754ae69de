"""Corrections. Each is an ordinary version that rewrites no vectors."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from tilebank.errors import InputError, UsageError, listing
from tilebank.names import Selected, as_list, cohort_name, identifier
from tilebank.options import takes
from tilebank.store.bank import Bank
from tilebank.store.io import files
from tilebank.store.options import RemoveOptions
from tilebank.store.published.table import republish
from tilebank.store.records import (
    EVERY_TILING,
    Attachment,
    Column,
    Computation,
    Deleted,
    Event,
    Outcome,
    PatientLabels,
    Slide,
    SlideLabels,
    TileColumns,
    Vectors,
)
from tilebank.store.snapshot import Snapshot
from tilebank.store.write.draft import Draft, other_patient
from tilebank.store.write.inheritance import hand_down_columns


def reassignment(snapshot: Snapshot, cohort: str, patients: Mapping[str, str], overrule: bool = True) -> list[Event]:
    """The events that give slides these patients. Slides that the store lacks are passed over.

    Without `overrule`, only a patient that was guessed from the slide's name may change.
    """
    draft = Draft(snapshot, patients.keys())
    for slide_id, patient in patients.items():
        if not isinstance(patient, str) or not patient.strip():
            raise InputError(f"The patient of slide {slide_id} must be text that is not empty. Got {patient!r}.")
        if slide := draft.get(Slide, cohort, slide_id):
            if not (overrule or slide.patient_guessed or slide.patient_id == patient):
                raise other_patient(slide, patient)
            draft.put(replace(slide, patient_id=patient, patient_guessed=False))
        for outcome in draft.of((cohort, slide_id), Outcome):
            draft.put(replace(outcome, patient_id=patient))
    return draft.events()


def reassign(bank: Bank, *, cohort: str | Selected, patients: Mapping[str, str]) -> int:
    """Give slides other patients: `patients` maps slide ids to patient ids. Returns the new version."""
    name = cohort_name(cohort)

    def change(snapshot: Snapshot) -> list[Event]:
        _require_slides(snapshot, name, patients.keys())
        return reassignment(snapshot, name, patients)

    bank.commit(change, "reassign")
    republish(bank)
    return bank.snapshot.version


@takes(RemoveOptions)
def remove(bank: Bank, options: RemoveOptions) -> int:
    """Take out slides, a model (everywhere, in a cohort or from some slides) or a label. Older versions keep them."""
    cohort = None if options.cohort is None else cohort_name(options.cohort)
    slides = as_list(options.slides)
    model = options.model
    label = options.label
    if not (slides or model or label) or (label and (slides or model)) or (slides and cohort is None):
        raise UsageError("Name what to remove: slides and their cohort, a model, or a label.")

    def change(snapshot: Snapshot) -> list[Event]:
        where: dict[str, str | Collection[str]] = {}
        if cohort is not None:
            _require_slides(snapshot, cohort, slides)
            where = {"cohort": cohort, "slide_id": slides} if slides else {"cohort": cohort}
        if label:
            return list(_without_label(snapshot, identifier(label), where))
        doomed = snapshot.find(Vectors, **where, **({"model": snapshot.model(model).model} if model else {}))
        if model and not doomed:
            raise InputError(f"None of these slides has {model} vectors, so nothing was removed.")
        draft = Draft(snapshot, {vectors.slide_id for vectors in doomed})
        draft.delete(*doomed)
        hand_down_columns(draft, {vectors.key[:2] for vectors in doomed})
        failed = [] if model else [Deleted(outcome) for outcome in snapshot.find(Outcome, **where)]
        return [*draft.events(), *failed, *_unused_models(snapshot, doomed)]

    bank.commit(change, "remove")
    republish(bank)
    return bank.snapshot.version


def _require_slides(snapshot: Snapshot, cohort: str, slide_ids: Collection[str]) -> None:
    snapshot.require_cohorts(cohort)
    known = {r.key[1] for kind in (Slide, Outcome) for r in snapshot.find(kind, cohort=cohort, slide_id=slide_ids)}
    if unknown := sorted(set(slide_ids) - known):
        raise InputError(f"Cohort {cohort} has no slide {listing(unknown)}. Look ids up in the SQL table `slides`.")


def _unused_models(snapshot: Snapshot, doomed: Iterable[Vectors]) -> Iterator[Event]:
    """Delete the models that lose their last vectors, which frees their names for other recipes."""
    left = dict(snapshot.table(Vectors)["model"].value_counts().rows())
    for vectors in doomed:
        left[vectors.model] -= 1
        if not left[vectors.model]:
            yield Deleted(snapshot.models[vectors.model])


def _without_label(snapshot: Snapshot, name: str, where: Mapping[str, str | Collection[str]]) -> Iterator[Event]:
    """The events that take a label and its values out."""
    columns = snapshot.find(Column, name=name, **where)
    if not columns:
        known = sorted({column.name for column in snapshot.find(Column, **where)})
        raise InputError(f"There is no label {name!r}. The labels are: {listing(known, 30)}.")
    if columns[0].level == "tile":
        yield from _without_tile_column(snapshot, name, where)
        return
    yield from map(Deleted, columns)
    labelled: list[PatientLabels | SlideLabels] = [
        *snapshot.find(PatientLabels, **where),
        *snapshot.find(SlideLabels, **where),
    ]
    for labels in labelled:
        if name not in labels.values:
            continue
        values = {column: value for column, value in labels.values.items() if column != name}
        yield replace(labels, values=values) if values else Deleted(labels)


def _without_tile_column(snapshot: Snapshot, name: str, where: Mapping[str, str | Collection[str]]) -> Iterator[Event]:
    """The events that take a tile column out, with its companions, its outlines and the record of its making."""
    doomed = {(column.cohort, name) for column in snapshot.find(Column, name=name, **where)}
    for made in snapshot.find(Computation, **where):
        if made.name == name or made.columns == [name]:
            doomed |= {(made.cohort, column) for column in made.columns}
            yield Deleted(made)
        elif name in made.columns:
            yield replace(made, columns=[column for column in made.columns if column != name])
    yield from (Deleted(column) for column in snapshot.find(Column, **where) if column.key in doomed)
    yield from map(Deleted, snapshot.find(Attachment, tiling=EVERY_TILING, name=name, **where))
    for group in snapshot.find(TileColumns, **where):
        rest = [column for column in group.columns if (group.cohort, column) not in doomed]
        if not rest:
            yield Deleted(group)
        elif rest != group.columns:
            written = files.write_table(snapshot.folder, snapshot.read_side(group).select(rest))
            snapshot.scratch.append(written["file"])
            yield replace(group, columns=rest, **written)
