"""A store beside a model of it that is too simple to be wrong, and the events that a lab brings upon both.

Each event takes a random generator. The stateful test mixes them freely; `play` is one seeded round of the benchmark.
"""

import random
import shutil
import tempfile
from collections import Counter
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import tilebank
from tests.store import rough
from tests.store.makers import add, contents, rows_of, traces, vectors
from tilebank.errors import ConflictError, LedgerError, StoreError, TilebankError
from tilebank.store.bank import named_files
from tilebank.store.records import PatientLabels

SLIDES, PATIENTS = [f"slide-{name}" for name in "abcdef"], [f"patient-{number}" for number in range(4)]


@dataclass
class State:
    owners: dict = field(default_factory=dict)
    vectors: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)

    def drop(self, gone):
        """Take out the vectors whose (slide, model) meets a condition, and slides that are left without any."""
        self.vectors = {key: values for key, values in self.vectors.items() if not gone(*key)}
        self.owners = {slide: self.owners[slide] for slide, _ in self.vectors}
        return self


@dataclass
class Model:
    now: State = field(default_factory=State)
    past: dict = field(default_factory=dict)  # by version
    tags: dict = field(default_factory=dict)
    forgotten: set = field(default_factory=set)
    hurt: bool = False  # a tag or a past version may lack files


def read(store):
    """A store's state, through bags as a user reads it."""
    labels = {record.patient_id: record.values["msi"] for record in store.bank.snapshot.find(PatientLabels)}
    state = State(labels=labels)
    for model in {row["model"] for row in store.status().features}:
        for bag in store.cohort().having(model).bags(model, per="slide"):
            state.owners[bag.slide_ids[0]] = bag.patient_id
            state.vectors[bag.slide_ids[0], model] = bag.vectors.tolist()
    return state


def require_same(store, state):
    """The same through plain Lance."""
    assert contents(store) == {("c", state.owners[s], s, m): v for (s, m), v in state.vectors.items()}
    assert {r.patient_id: r.values["msi"] for r in store.bank.snapshot.find(PatientLabels)} == state.labels


class Lab:
    def __init__(self):
        self.folder, self.places = Path(tempfile.mkdtemp()), 0
        self.store, self.model = tilebank.open(self.place(), create=True), Model()
        self.backup, self.outcomes = self.place(), Counter()

    def close(self):
        shutil.rmtree(self.folder)

    def place(self):
        self.places += 1
        return self.folder / str(self.places)

    @property
    def path(self):
        return Path(self.store.bank.location)

    def check(self):
        require_same(self.store, self.model.now)
        self.model.past[self.store.version] = deepcopy(self.model.now)

    def check_tags(self, path):
        for name, state in self.model.tags.items():
            with suppress(*([StoreError] if self.model.hurt else [])):
                assert read(tilebank.open(f"{path}@{name}")) == state


def store_slide(lab, rng):
    now, slide, model, replace = lab.model.now, rng.choice(SLIDES), rng.choice("mn"), rng.random() < 0.5
    patient, values = now.owners.get(slide, rng.choice(PATIENTS)), vectors(slide + rng.choice("xy"))
    clash = not replace and now.vectors.get((slide, model), values.tolist()) != values.tolist()
    if clash or {slide, patient} & lab.model.forgotten:
        with pytest.raises(ConflictError):
            add(lab.store, slide, patient, model, vectors=values, replace=replace)
    else:
        add(lab.store, slide, patient, model, vectors=values, replace=replace)
        now.owners[slide], now.vectors[slide, model] = patient, values.tolist()


def label(lab, rng):
    if owners := sorted(lab.model.now.owners.values()):
        patient, value = rng.choice(owners), rng.choice(["high", "low"])
        lab.store.bank.commit(lambda _: [PatientLabels("c", patient, {"msi": value})], "labels")
        lab.model.now.labels[patient] = value


def remove(lab, rng):
    if slides := sorted(lab.model.now.owners):
        chosen = rng.choice(slides)
        lab.store.remove(cohort="c", slides=[chosen])
        lab.model.now.drop(lambda slide, _: slide == chosen)


def tag(lab, rng):
    name = f"t{lab.store.version}-{lab.places}"
    lab.store.tag(name)
    lab.model.tags[name] = deepcopy(lab.model.now)


def restore(lab, rng):
    if lab.model.tags and not lab.model.hurt:
        name = rng.choice(sorted(lab.model.tags))
        lab.store.restore(name)
        lab.model.now = deepcopy(lab.model.tags[name])


def gc(lab, rng):
    lab.store.gc(keep_days=rng.choice([0, 14]), orphan_hours=0)
    result = lab.store.verify()
    assert result.ok and (lab.model.hurt or result.damage.is_empty())


def forget(lab, rng):
    if owners := sorted(lab.model.now.owners.values()):
        patient, model = rng.choice(owners), lab.model
        erased = set(lab.store.forget(cohort="c", patient=patient).slides)
        for state in (model.now, *model.tags.values()):
            assert {slide for slide, owner in state.owners.items() if owner == patient} <= erased
        for state in (model.now, *model.tags.values(), *model.past.values()):
            state.drop(lambda slide, _: slide in erased).labels.pop(patient, None)
        model.forgotten |= {patient, *erased}


def move_and_reopen(lab, rng):
    lab.store = tilebank.open(shutil.move(lab.path, lab.place()))
    assert rows_of(lab.store.publish()) == contents(lab.store)
    lab.check_tags(lab.path)


def back_up(lab, rng):
    """Then go on, now and then, from a store that was restored from it."""
    lab.store.backup(lab.backup)
    copy = tilebank.open(lab.backup)
    assert copy.verify().ok and read(copy) == lab.model.now and not traces(lab.backup, *lab.model.forgotten)
    lab.check_tags(lab.backup)
    if rng.random() < 0.3:
        lab.store = tilebank.open(copy.backup(lab.place()).destination)
        lab.backup = lab.place()


def work(lab, rng, steps):
    for _ in range(steps):
        rng.choice(ORDINARY)(lab, rng)
        lab.check()


def restore_under_an_open_handle(lab, rng):
    copy, then = shutil.copytree(lab.path, lab.place()), deepcopy(lab.model)
    version, path = lab.store.version, lab.path
    for _ in range(rng.randint(0, 3)):
        rng.choice([store_slide, label, gc, forget])(lab, rng)
    old, changed = lab.store, lab.store.version != version
    rough.put_back(copy, path)
    lab.store, lab.model = tilebank.open(path), then
    for _ in range(rng.randint(0, 4)):
        rng.choice([store_slide, label, gc])(lab, rng)
        lab.check()
    if not changed:
        lab.store = old.refresh()
        return
    acts = [
        lambda: add(old, "late"),
        lambda: old.gc(keep_days=0, orphan_hours=0),
        lambda: old.backup(lab.place()),
        lambda: old.sql("select * from patients"),
    ]
    for act in acts:
        with pytest.raises(LedgerError, match="Open the store again"):
            act()
    lab.outcomes["named errors"] += len(acts)
    assert lab.store.verify().ok
    lab.store.refresh()


def skew_a_clock(lab, rng):
    """Default gc must keep everything, since nothing is older than minutes."""
    for _ in range(2):
        with rough.clock(rng.choice([-20000, -30, 30, 3000])):
            rng.choice([store_slide, label, remove])(lab, rng)
        lab.check()
    held = set(rough.files_in(lab.path / "files"))
    with rough.clock(rng.choice([-30, 0, 0, 30])):
        freed = lab.store.gc()
    assert held == set(rough.files_in(lab.path / "files")) and not freed.files


def damage(harm):
    """Harm a copy of the store, use it, repair it, and go on with it."""

    def event(lab, rng):
        home, path = lab.path, Path(shutil.copytree(lab.path, lab.place()))
        harm(path, rng)
        rough.age(path, 3)
        sound = [f for f in rough.files_in(path / "files") if f.read_bytes() == (home / "files" / f.name).read_bytes()]
        sound = [file for file in sound if file.name in named_files(lab.store.bank.latest)]

        def copied():
            assert read(tilebank.open(tilebank.open(path).backup(lab.place()).destination)) == lab.model.now

        def served():
            assert read(tilebank.open(path)) == lab.model.now

        for act in (served, copied, lambda: tilebank.open(path).gc()):
            try:
                act()
                lab.outcomes["right answers"] += 1
            except TilebankError:
                lab.outcomes["named errors"] += 1
        with_backup = rng.random() < 0.3 and (home / "files").exists() and rough.files_in(home / "files")
        try:
            repaired = tilebank.repair(path, backup=home if with_backup else None)
        except StoreError as error:
            assert harm is not rough.flip_anywhere and ("Too little" in str(error) or "no store" in str(error))
            lab.outcomes["beyond repair"] += 1
        else:
            adopt(lab, tilebank.open(path), repaired, bool(with_backup))
            lab.store.gc()
        assert all(file.exists() for file in sound)

    event.__name__ = harm.__name__
    return event


def adopt(lab, store, repaired, with_backup):
    """The store must be as it was at the last version that is not called lost, less the slides that are."""
    model, lost = lab.model, repaired.lost_versions
    assert store.verify().ok and not (with_backup and repaired.lost)
    cut = lost or repaired.open_ended
    then = max((version for version in model.past if version < lost.start), default=None)
    expected = deepcopy(model.past.get(then, State()) if cut else model.now)
    found = read(store)
    assert found == expected.drop(lambda slide, name: f"c/{slide} ({name})" in repaired.lost), repaired
    assert len(found.owners) == repaired.slides
    if cut:
        lab.backup = lab.place()
    tags = {tag["name"] for tag in store.status().tags}
    assert cut or tags == model.tags.keys()
    model.now, model.tags = found, {name: state for name, state in model.tags.items() if name in tags}
    model.hurt |= not store.verify().damage.is_empty()
    model.past = {version: state for version, state in model.past.items() if not cut or version < lost.start}
    lab.store = store
    lab.check_tags(lab.path)
    lab.outcomes["with a named loss" if lost or repaired.lost else "whole again"] += 1


ORDINARY = [*[store_slide] * 5, label, label, remove, tag, restore, gc, forget, move_and_reopen]
ROUGH = [
    restore_under_an_open_handle,
    skew_a_clock,
    back_up,
    *map(damage, [rough.flip_anywhere, rough.flip_anywhere, rough.cut_copy, rough.lose_files]),
]


def play(seed):
    """Ordinary work, a rough event, and more of both. Returns a count of what came of them; a fault raises."""
    rng = random.Random(seed)
    with closing(Lab()) as lab:
        lab.check()
        for event, steps in (ROUGH[seed % len(ROUGH)], rng.randint(2, 8)), (rng.choice(ROUGH), 2):
            work(lab, rng, steps)
            event(lab, rng)
            lab.check()
            lab.outcomes[event.__name__] += 1
        return lab.outcomes
