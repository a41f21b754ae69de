"""The section of heatmaps: every slide of the patients whom the models got most right and most wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from tilebank.errors import InputError, TilebankError, count, listing
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import Overview
from tilebank.evaluate.report.page import Page
from tilebank.evaluate.runs import local_paths
from tilebank.evaluate.runs.folders import DamagedRunError
from tilebank.evaluate.runs.run_folder import LEAKS
from tilebank.evaluate.runs.training_run import Run
from tilebank.names import identifier
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.records import Grid, Slide
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.evaluate.heatmaps.heatmap import SlideMap

MAX_MODELS = 3
TOP_TILES = 6
HOW_TO_READ = (
    "Red tiles speak for the class that was called, or for a higher number or risk, and blue tiles against it. "
    "Colours compare the tiles of one slide, and are not probabilities. No map comes from a network that learned from "
    "that patient. Attention shows where a model looked, not what it found. Look for ink, folded tissue and blur."
)


def heatmaps(
    overview: Overview, findings: Findings, snapshot: Snapshot | None, aggregators: Sequence[str | type]
) -> None:
    """Add the heatmaps of the tasks that ask for them, or else of the best. `aggregators` are the user's own."""
    page, results = overview.page, overview.results
    best_first = overview.main.sort("score", descending=True, nulls_last=True, maintain_order=True)
    trained = [task for task in dict.fromkeys(best_first["task"]) if results.tasks[task]["method"][0] == "train"]
    possible = [task for task in trained if len(findings.table("cases", task))]
    if not possible:
        return
    page.heading("Heatmaps")
    if not snapshot:
        return page.text("These need the store, which was not at hand. Make the report again with --store.")
    if not snapshot.table(Grid)["layout"].eq("tiles").any():
        return page.text("There are none, since the store's vectors have no positions on their slides.")
    page.text(HOW_TO_READ)
    for task in [task for task in possible if results.tasks[task]["heatmaps"]] or possible[:1]:
        opened = {model: results.run(cell) for model, cell in best_first.filter(task=task)["model", "cell"].rows()}
        runs = {model: run.given(*aggregators) for model, run in opened.items() if isinstance(run, Run)}
        cases = findings.table("cases", task)
        for case in cases.unique(
            [*PATIENT, *{"slide_id"} & {*cases.columns}], keep="first", maintain_order=True
        ).to_dicts():
            name = f"heatmap-{overview.slug(task)}-{identifier(case['case'])}"
            _Case(page, snapshot, runs, case, name).add()


def _outcome(case: dict[str, Any]) -> str:
    if "called" in case:
        return case["label"]
    if "event" not in case:
        return f"labelled {float(case['label']):.4g}"
    return f"{'known to have had the event' if case['event'] else 'censored'} at {float(case['label']):.4g}"


@dataclass(frozen=True)
class _Case:
    """One row of the table of cases. `runs` has the best model first, and `name` starts the names of its files."""

    page: Page
    snapshot: Snapshot
    runs: dict[str, Run]
    row: dict[str, Any]
    name: str

    def add(self) -> None:
        """Add the case's score and its slides. The slide that speaks most for the call comes first."""
        page, row = self.page, self.row
        # `forget --runs` finds a patient by these words.
        page.subheading(f"{row['task']}, {row['case']}: patient {row['patient_id']} is {_outcome(row)}.")
        mapped, unmapped = [], []
        for slide in self._slides():
            try:
                mapped.append((slide, self._maps(slide)))
            except DamagedRunError:
                raise
            except TilebankError as error:
                unmapped.append(f"Slide {slide.slide_id} has no map. {self._without_paths(str(error))}")
        mapped.sort(key=lambda each: -each[1][0].saliency.bag[self._column(each[1][0])])
        verdict = self._verdict([each.name for _, maps in mapped for each in maps] or list(self.runs)[:1])
        page.text(verdict, "verdict")
        for number, (slide, maps) in enumerate(mapped, 1):
            place = f" ({number} of {len(mapped)})" if len(mapped) > 1 else ""
            page.subheading(f"Slide {slide.slide_id}{place}", 4)
            self._draw(slide, maps, verdict, self.name if number == 1 else f"{self.name}-{number}")
        for text in unmapped if mapped or unmapped else ["The store no longer holds their slides."]:
            page.text(text, "note")

    def _column(self, mapped: "SlideMap") -> int:
        """Which of a map's subjects is shown: the class that was called, or the only one."""
        return mapped.subjects.index(self.row["called"]) if "called" in self.row else 0

    def _own(self, table: pl.DataFrame) -> pl.DataFrame:
        """A table's rows of this patient, or of this slide where each slide has its own label."""
        return table.filter(**{key: self.row[key] for key in (*PATIENT, "slide_id") if key in self.row})

    def _slides(self) -> list[Slide]:
        ids = self._own(self.snapshot.table(Slide))["slide_id"].to_list()
        return sorted(self.snapshot.find(Slide, cohort=self.row["cohort"], slide_id=ids), key=lambda s: s.slide_id)

    def _verdict(self, models: list[str]) -> str:
        """What was called, and with which probability by each of these models."""
        row, called = self.row, self.row.get("called")
        column, digits = (f"p_{called}", ".2f") if called else ("risk" if "event" in row else "prediction", ".4g")
        scores = [
            f"{self._own(self.runs[model].predictions())[column].mean():{digits}} by {model}"  # type: ignore[str-bytes-safe]
            for model in dict.fromkeys(models)
        ]
        whose = "slide's" if "slide_id" in row else "patient's"
        if not called:
            return f"The {whose} {column} is {listing(scores)}."
        text = f"Called {called}, {'rightly' if called == row['label'] else 'wrongly'}. "
        text += f"The {whose} probability of {called} is {listing(scores)}."
        if len(self.runs) > 1 and row["models wrong"]:
            text += f" {row['models wrong']} of {count(len(self.runs), 'model')} called it wrong."
        return text

    def _maps(self, slide: Slide) -> list["SlideMap"]:
        """A slide as the best models see it. It is an error if none does."""
        from tilebank.evaluate.heatmaps.heatmap import map_slide

        maps: list[SlideMap] = []
        causes = []
        for model, run in self.runs.items():
            if len(maps) == MAX_MODELS:
                break
            try:
                _require_used(run, slide)
                maps.append(map_slide(self.snapshot, run, model, slide, None))
            except DamagedRunError:
                raise
            except TilebankError as error:  # PRISM's latents, for one, have no positions
                causes.append(error)
        if not maps:
            raise causes[0]
        return maps

    def _without_paths(self, cause: str) -> str:
        for run in self.runs.values():  # its path may be a relative one that passes through a home directory
            cause = cause.replace(f"of {run.path} ", "of the run ")
        return local_paths.shortened(cause)

    def _draw(self, slide: Slide, maps: list["SlideMap"], verdict: str, name: str) -> None:
        """Add a slide's pictures, and keep them as one file, laid out as `heatmap` does."""
        from tilebank.evaluate.heatmaps import drawing, heatmap

        page, (best, *others) = self.page, maps
        with heatmap.reopened(self.snapshot, slide) as reader:
            ground = heatmap.ground_of(self.snapshot, slide, maps, reader)
            first, strips = best.with_top_tiles(self._column(best), reader, TOP_TILES)
        # Side by side, the models' evidence is enough.
        panels = [
            first,
            *([each.evidence(self._column(each)) for each in others] or best.attention()),
        ]
        pictures = [drawing.draw_map(panel, ground) for panel in panels]
        sheet = drawing.Sheet(f"{heatmap.sheet_title(slide)}\n{verdict}", ground, panels, strips)
        page.keep_picture(name, drawing.draw(sheet, pictures))
        about = f"Slide {slide.slide_id}"
        if not ground.shows_tissue:
            page.text(ground.title, "note")
        with page.box("maps"):
            if ground.shows_tissue:
                page.picture(drawing.draw_slide(ground), ground.title, about)
            for panel, picture in zip(panels, pictures, strict=True):
                page.picture(picture, panel.title, about)
        for strip in strips:
            page.text(strip.title, "note")
            with page.box("tiles"):
                for tile, caption in strip.tiles:
                    page.picture(tile, caption, f"{about}, tile")


def _require_used(run: Run, slide: Slide) -> None:
    """Refuse a slide that took no part in the score, such as one of normal tissue."""
    left_out = run.left_out.filter(
        ~pl.col("reason").cast(pl.String).str.starts_with(LEAKS)
    )  # those are out of only some folds
    if len(reasons := left_out.filter(cohort=slide.cohort, slide_id=slide.slide_id)["reason"]):
        raise InputError(f"It took no part in the score: {reasons[0]}.")
