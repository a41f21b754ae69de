"""The loop of an ingest: plan, encode, correct and publish, once or for ever."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from tilebank.errors import InputError
from tilebank.ingest.encoding.repeating import require_repeatable
from tilebank.ingest.readers import SlideFile
from tilebank.ingest.service.dispatch import WorkerSetup, dispatch
from tilebank.ingest.service.focusing import Focus
from tilebank.ingest.service.inbox import Inbox
from tilebank.ingest.service.jobs import IngestPlan
from tilebank.ingest.service.meter import ProgressMeter
from tilebank.ingest.service.planning import IngestPlanner
from tilebank.ingest.service.results import (
    DONE,
    FAILED,
    NO_TISSUE,
    NONE_CHOSEN,
    STORED,
    SlideResult,
    by_file,
    record,
    tally,
)
from tilebank.ingest.service.slide_encoders import encode_slides, stored_inputs
from tilebank.ingest.writer import Stored
from tilebank.models.encoder import SlideEncoder
from tilebank.models.slide.runner import SlideRunner
from tilebank.models.tile.runner import Runner
from tilebank.output.progress import log
from tilebank.parallel.cluster import Cluster
from tilebank.parallel.options import MAX_WORKERS
from tilebank.store.bank import Bank
from tilebank.store.published.table import publish
from tilebank.store.records import Commit, Outcome, Slide, Vectors

PUBLISH_EVERY_S = 60


@dataclass
class IngestLoop:
    """One call of `ingest`, which may process files once or `watch` for them."""

    bank: Bank
    planner: IngestPlanner
    runner: Runner
    setup: WorkerSetup
    slide_encoders: Sequence[SlideEncoder]
    slide_tilings: Mapping[str, str | None]  # by slide encoder; with None it takes any tiling that has its inputs
    focuses: Sequence[Focus]
    stack: ExitStack  # holds the cluster, which starts when the first slide needs it
    cluster: Cluster | None = None
    watching: bool = False
    publish_at: float = 0  # when a watcher next publishes
    repeated: set[str] = field(default_factory=set)  # the models whose encoders have been checked

    def process(self, files: Sequence[SlideFile]) -> list[SlideResult]:
        """Plan, encode and store these files. Returns a result for each."""
        if self.planner.targets:
            results = self._carry_out(self.planner, files)
        else:  # every model is for chosen tiles
            names = [file.slide_id for file in files]
            results = [SlideResult(Slide(self.planner.cohort, n, self.planner.table.patient(n)), DONE) for n in names]
        for focus in self.focuses:
            results = _updated(results, self._encode_chosen(focus, files, _stored_ids(results)))
        return _updated(results, self.encode_stored(_stored_ids(results))) if self.slide_encoders else results

    def _encode_chosen(self, focus: Focus, files: Sequence[SlideFile], slide_ids: list[str]) -> list[SlideResult]:
        if not slide_ids or not self.bank.started:
            return []
        snapshot = self.bank.refresh()
        planned = {name: (output.dim, output.recipe) for name, output in self.runner.outputs.items()}
        runner = SlideRunner(focus.reader, stored_inputs(snapshot) | planned)
        planner = focus.planner(snapshot, self.planner, runner, slide_ids)
        wanted = set(planner.slide_ids)
        return self._carry_out(planner, [f for f in planner.as_first_named(snapshot, files) if f.slide_id in wanted])

    def _carry_out(self, planner: IngestPlanner, files: Sequence[SlideFile]) -> list[SlideResult]:
        plan = planner.plan(self.bank.refresh(), files)
        models = {model for job in plan.jobs for model in job.target.models} - self.repeated
        require_repeatable(self.bank.snapshot, self.runner, models, files)
        self.repeated |= models
        for result in by_file(plan.results):
            if result.cause and result.state not in (NO_TISSUE, NONE_CHOSEN):
                log.warning(str(result))
        self.bank.commit(lambda snapshot: planner.corrections(snapshot, plan), "ingest")
        record(self.bank, plan.results)
        results = by_file([*plan.results, *self._extract(plan)] if plan.jobs else plan.results)
        planner.finish(_stored_ids(results))
        return results

    def encode_stored(self, slide_ids: Sequence[str]) -> list[SlideResult]:
        """Run the slide encoders, which open no slide."""
        cohort = self.planner.cohort
        device = self.setup.options.get("device")
        if not slide_ids and cohort not in self.bank.snapshot.origins and not self.setup.encoders:
            raise InputError(f"The store has no cohort {cohort!r}. Ingest its slides with a tile encoder first.")
        before = self.bank.refresh()
        causes: dict[str, str] = {}
        for tiling in dict.fromkeys(self.slide_tilings.values()):
            encoders = [encoder for encoder in self.slide_encoders if self.slide_tilings[encoder.name] == tiling]
            causes |= encode_slides(
                self.bank, encoders, cohort=cohort, tiling=tiling, slide_ids=slide_ids, device=device
            )
        keys: dict[str, Any] = {"cohort": cohort, "slide_id": slide_ids}
        slides = {slide.slide_id: slide for slide in before.find(Slide, **keys)}
        keys["model"] = [encoder.name for encoder in self.slide_encoders]
        old = {vectors.file for vectors in before.find(Vectors, **keys)}
        new = {vectors.slide_id for vectors in self.bank.snapshot.find(Vectors, **keys) if vectors.file not in old}
        causes |= dict.fromkeys(set(slide_ids) - slides.keys(), "It is not stored. Name a tile encoder as well.")
        results = []
        for name in slide_ids:
            slide = slides.get(name) or Slide(cohort, name, self.planner.table.patient(name))
            if name in causes:
                results.append(SlideResult(slide, FAILED, cause=causes[name]))
            else:
                results.append(SlideResult(slide, STORED if name in new else DONE))
        return results

    def watch(self, inbox: Inbox) -> list[SlideResult]:
        """Process the slides that arrive, until interrupted. Returns the latest state of each slide that it saw."""
        seen: dict[str | None, SlideResult] = {}
        self.watching = True
        published = -1
        try:
            for files in inbox:
                # An edit that is made while it watches is meant as a correction.
                overrule = self.planner.replace or inbox.table_changed
                self.planner = replace(self.planner, table=inbox.table, overrule=overrule)
                if files:
                    results = self.process(files)
                    seen |= {result.slide.path: replace(result, details={}) for result in results}
                    log.info(tally(results))
                if self.bank.snapshot.version not in (0, published) and self._publish_if_due():
                    published = self.bank.snapshot.version
        except KeyboardInterrupt:
            publish(self.bank)
        return list(seen.values())

    def has_committed(self) -> bool:
        """Whether this run has written anything to the store."""
        return self.setup.run[1] in self.bank.snapshot.table(Commit)["run"]

    def all_settled(self, slide_ids: Sequence[str]) -> bool:
        """Whether every shard has been through its slides."""
        snapshot = self.bank.refresh()
        cohort = self.planner.cohort
        wanted: list[tuple[str, str | None]] = [
            (m, target.name) for target in self.planner.targets for m in target.models
        ]
        done = set(slide_ids)
        for model, tiling in [*wanted, *self.slide_tilings.items()]:
            here = {"cohort": cohort} | ({"tiling": tiling} if tiling else {})
            stored = snapshot.table(Vectors).filter(model=model, **here)
            left_out = snapshot.table(Outcome).filter(**here)
            done &= {*stored["slide_id"], *left_out["slide_id"]}
        return all(
            Stored(snapshot, cohort).is_forgotten(slide_id=name, patient_id=self.planner.table.patient(name))
            for name in set(slide_ids) - done
        )

    def _extract(self, plan: IngestPlan) -> list[SlideResult]:
        passes = plan.passes
        most = MAX_WORKERS if self.watching else len(passes)  # a watcher gets more to do later
        self.cluster = self.cluster or self.stack.enter_context(self.setup.start_cluster(most))
        results = []
        with closing(ProgressMeter(len(passes), sum(job.positions for job in plan.jobs))) as meter:
            for result in dispatch(self.setup, self.cluster, passes, self.runner, self.planner.readers, meter):
                results.append(result)
                self._publish_if_due()
        if meter.tiles:
            log.info(meter.summary())
        # The store may know a slide's patient from a clinical table.
        stored = _stored_ids(results)
        held = {s.key: s for s in self.bank.refresh().find(Slide, cohort=self.planner.cohort, slide_id=stored)}
        return [replace(result, slide=held.get(result.slide.key, result.slide)) for result in results]

    def _publish_if_due(self) -> bool:
        due = self.watching and time.monotonic() >= self.publish_at
        if due:
            publish(self.bank)
            self.publish_at = time.monotonic() + PUBLISH_EVERY_S
        return due


def _stored_ids(results: Sequence[SlideResult]) -> list[str]:
    return [result.slide.slide_id for result in results if result.state in (STORED, DONE)]


def _updated(results: Sequence[SlideResult], later: Sequence[SlideResult]) -> list[SlideResult]:
    """The results after a later step, which may have stored a slide or failed on it."""
    news = {result.slide.slide_id: result for result in later if result.state != DONE}
    return [
        replace(news[r.slide.slide_id], tiles=r.tiles) if r.slide.slide_id in news and not r.cause else r
        for r in results
    ]
