"""`heatmap`: where in a slide a run's prediction comes from, or a tile column, as a picture, a table and GeoJSON."""

import io
import os
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tilebank.errors import InputError, QueryError, UsageError, count, listing
from tilebank.evaluate.experiment.participants import Participants
from tilebank.evaluate.experiment.samples import Samples
from tilebank.evaluate.heatmaps.columns import ColumnMap, column_maps, edge_of
from tilebank.evaluate.heatmaps.drawing import Panel, Sheet, Strip, draw
from tilebank.evaluate.heatmaps.geojson import tiles_as_geojson
from tilebank.evaluate.heatmaps.ground import Ground
from tilebank.evaluate.heatmaps.scales import ATTENTION, EVIDENCE, evidence_scale
from tilebank.evaluate.heatmaps.top_tiles import top_tiles
from tilebank.evaluate.options import AnyRun, HeatmapOptions
from tilebank.evaluate.predict import score_of_patient, trained_on, with_features
from tilebank.evaluate.runs.tables import write_csv
from tilebank.evaluate.runs.training_run import Run
from tilebank.ingest.originals import reopened
from tilebank.ingest.readers.qupath import QuPathFrame, may_be_cropped
from tilebank.names import as_list, file_name, identifier
from tilebank.options import takes
from tilebank.output.files import write_file
from tilebank.output.progress import log, progress
from tilebank.query.cohort import Cohort, Cohorts, select, version_to_read
from tilebank.store import tilings
from tilebank.store.bank import Bank
from tilebank.store.records import Grid, Outcome, Slide
from tilebank.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tilebank.evaluate.heatmaps.saliency import Saliency


@dataclass(frozen=True)
class SlideMap:
    """One run's view of one slide, averaged over `folds`."""

    name: str
    run: Run
    folds: list[int]
    xy: NDArray
    tile_um: float
    saliency: "Saliency"
    patient: dict[str, Any] | None = None  # the patient's scores, where they come from more `slides` than this

    @property
    def subjects(self) -> list[str]:
        """What each column of the saliency is about."""
        return list(self.run.classes) or self.run.objective.columns

    @property
    def shown(self) -> list[int]:
        """The columns worth a map: of two classes, one is the mirror image of the other."""
        return [n for n, name in enumerate(self.subjects) if self.run.positive in (None, name)]

    def table(self) -> pl.DataFrame:
        """A row for each tile: its position, evidence, own prediction and attention."""
        columns = {"x": self.xy[:, 0], "y": self.xy[:, 1]}
        columns |= zip((f"evidence_{name}" for name in self.subjects), self.saliency.evidence.T, strict=True)
        columns |= zip(self.run.objective.columns, self.saliency.alone.T, strict=True)
        if self.saliency.attention is not None:
            columns["attention"] = self.saliency.attention[:, 0]
        return pl.DataFrame(columns)

    @property
    def source(self) -> str:
        """The run, its model and the folds, in words."""
        names = ": ".join(dict.fromkeys([self.name, "+".join(self.run.models)]))
        text = f"{names}, fold {self.folds[0]}" if len(self.folds) == 1 else f"{names}, mean of {len(self.folds)} folds"
        tiles = self.run.tile_condition
        return f"{text}, on the tiles where {textwrap.shorten(tiles.text, 60, placeholder='…')}" if tiles else text

    def evidence(self, column: int) -> Panel:
        """The map of the evidence for one of the `subjects`."""
        names, label = self.subjects, self.run.label
        name, value = names[column], self.saliency.bag[column]
        if len(names) > 1:
            against = names[1 - column] if len(names) == 2 else "another class"
            scale = evidence_scale(against, name, f"Evidence that {label} is {name}; not a probability")
            result, digits = f"Probability of {name}", ".2f"
        else:
            subject = label if name == "prediction" else name
            scale = evidence_scale("lower", "higher", f"Evidence for a higher {subject}")
            result, digits = f"Predicted {subject}", ".4g"
        result += f" from this slide alone: {value:{digits}}"
        if self.patient:
            whole = self.patient[self.run.objective.columns[column]]
            result += f"\nFrom the patient's {count(self.patient['slides'], 'slide')}: {whole:{digits}}"
        return Panel(f"{self.source}\n{result}", self.xy, self.tile_um, self.saliency.evidence[:, column], scale)

    def attention(self) -> list[Panel]:
        """The map of attention, if the network has any."""
        if self.saliency.attention is None:
            return []
        return [Panel(f"{self.source}\nAttention", self.xy, self.tile_um, self.saliency.attention[:, 0], ATTENTION)]

    def with_top_tiles(self, column: int, reader: Any, top: int) -> tuple[Panel, list[Strip]]:
        """The map of `evidence` with its `top` reddest tiles numbered, and their images if there is a reader."""
        panel = self.evidence(column)
        if not (reader and top):
            return panel, []
        found = top_tiles(reader, self.xy, self.tile_um, panel.values, top)
        subject = self.subjects[column]
        if len(self.subjects) == 1:
            subject = f"a higher {self.run.label if subject == 'prediction' else subject}"
        title = f"{self.name}: no tile of tissue speaks for {subject}."
        if found.rows:
            title = f"{self.name}: the tiles with the most evidence for {subject}, each {self.tile_um:g} µm wide."
        if found.glass:
            title += f" Passed over: {count(found.glass, 'tile')} with little but glass."
        captions = [f"{number}: {panel.values[row]:+.2f}" for number, row in enumerate(found.rows, 1)]
        return replace(panel, marked=found.rows), [Strip(title, list(zip(found.images, captions, strict=True)))]

    def geojson(self, frame: QuPathFrame) -> bytes:
        """Tiles as QuPath reads them, with every value as a measurement."""
        evidence = self.saliency.evidence[:, self.shown].max(1)
        colours = EVIDENCE((evidence + 1) / 2, bytes=True)[:, :3].tolist()
        rows = zip(colours, self.table().drop("x", "y").iter_rows(named=True), strict=True)
        properties = ({"color": colour, "measurements": values} for colour, values in rows)
        return tiles_as_geojson(frame, self.xy, self.tile_um, properties)


def find_slide(snapshot: Snapshot, slide_id: str, cohort: "Cohorts | None") -> Slide:
    """The one selected slide of this id."""
    selected = select(snapshot, cohort)
    cohorts = selected.ids.filter(slide_id=slide_id)["cohort"].to_list()
    if len(cohorts) > 1:
        raise QueryError(f"The cohorts {listing(cohorts)} all have a slide {slide_id}. Give --cohort.")
    if not cohorts:
        outcomes = snapshot.find(Outcome, cohort=selected.catalog.cohorts, slide_id=slide_id)
        why = f" ({listing(outcome.state for outcome in outcomes)})" if outcomes else ""
        raise QueryError(f"The store has no tiles of slide {slide_id!r}{why}. The `slides` table lists those it has.")
    return snapshot.find(Slide, cohort=cohorts, slide_id=slide_id)[0]


def map_slide(snapshot: Snapshot, run: Run, name: str, slide: Slide, device: str | None, **features: Any) -> SlideMap:
    """Explain a run's prediction for a slide, averaged over the folds that never trained on its patient."""
    from tilebank.evaluate.feed import pick_device  # a tile column is drawn without torch
    from tilebank.evaluate.heatmaps.saliency import average, explain

    everyone = Participants.of(snapshot, slide.cohort)
    own = everyone.slides.filter(patient_id=slide.patient_id)
    folds = sorted(set(run.folds) - set(trained_on(run, snapshot, own)["fold"]))
    if not folds:
        raise InputError(f"Every fold of {run.path} trained on patient {slide.patient_id}. Choose a test slide.")
    alone = replace(everyone, slides=own.filter(slide_id=slide.slide_id), dropped=everyone.dropped.clear())
    bags = Samples.of_bags(with_features(run, alone, **features)).bags()
    keys = {"cohort": slide.cohort, "slide_id": slide.slide_id, "grid": bags.pieces[0][0].grid}
    bag = bags[0]
    grid = next(iter(snapshot.find(Grid, **keys, tiling=tilings.names_in(bags.tiling))), None)
    if grid is None or grid.layout != "tiles":
        raise QueryError(f"The vectors of {slide.slide_id} have no positions to map. Use a model of placed tiles.")
    maps = [
        explain(run.network(fold), bag.vectors, pick_device(device), bag.xy) for fold in progress(folds, unit="fold")
    ]
    return SlideMap(name, run, folds, bag.xy, edge_of(grid, bag.xy), average(maps))


def named_runs(runs: Iterable[Run]) -> list[tuple[str, Run]]:
    """Each run, or each of its labels, named by as much of its path as tells the runs apart."""
    unique = {part.path.resolve(): part for each in runs for part in each.labels.values() or [each]}
    root = os.path.commonpath([path.parent for path in unique]) if unique else ""
    return [("-".join(path.relative_to(root).parts), run) for path, run in unique.items()]


def slide_maps(
    snapshot: Snapshot,
    run: AnyRun | Iterable[AnyRun],
    slide: Slide,
    device: str | None = None,
    aggregator: str | type | None = None,
    **features: Any,
) -> list[SlideMap]:
    """A map for each run, or each of its labels."""
    runs = run if isinstance(run, Iterable) and not isinstance(run, str) else [run]
    named = named_runs(Run.open(each).given(aggregator) for each in runs)
    maps = [map_slide(snapshot, each, name, slide, device, **features) for name, each in named]
    if len(snapshot.table(Slide).filter(cohort=slide.cohort, patient_id=slide.patient_id)) == 1:
        return maps
    for number, each in enumerate(maps):
        with suppress(InputError, QueryError):  # they may have only normal tissue, which is mapped but not scored
            maps[number] = replace(each, patient=score_of_patient(each.run, snapshot, slide, device, **features))
    return maps


def sheet_title(slide: Slide) -> str:
    """What stands above a slide's maps."""
    title = f"Slide {slide.slide_id}, patient {slide.patient_id} ({slide.cohort})\n"
    return title + "Drawn by folds that never trained on this patient. For research only."


def sheet(
    snapshot: Snapshot,
    slide: Slide,
    maps: list[SlideMap],
    reader: Any = None,
    top: int = 8,
    columns: Sequence[ColumnMap] = (),
) -> Sheet:
    """Put a slide's maps together for `drawing.draw`. `reader` comes from `reopened`."""
    panels, strips = [], []
    for each in maps:
        for column in sorted(range(len(each.subjects)), key=lambda column: column not in each.shown):
            panel, tiles = each.with_top_tiles(column, reader, top)
            panels += [panel] * (column in each.shown)
            strips += tiles
        panels += each.attention()
    for panel, tiles in (each.with_top_tiles(reader, top) for each in columns):
        panels.append(panel)
        strips += tiles
    title = sheet_title(slide) if maps else sheet_title(slide).partition("\n")[0]
    return Sheet(title, ground_of(snapshot, slide, [*maps, *columns], reader), panels, strips)


def ground_of(snapshot: Snapshot, slide: Slide, maps: Sequence[SlideMap | ColumnMap], reader: Any) -> Ground:
    """The part of the slide that holds the tiles of all these maps."""
    xy = np.concatenate([each.xy for each in maps])
    return Ground.of(snapshot, slide, reader, xy, max(each.tile_um for each in maps))


def frame_without_file(slide: Slide) -> QuPathFrame:
    """QuPath's coordinates as far as the store knows them, with a warning where that may not be enough."""
    if not slide.mpp:
        log.warning("The slide's resolution is unknown, so the GeoJSON is in µm. For QuPath, give --slide-file.")
        return QuPathFrame((1, 1))
    left, top = slide.details.get("bounds_origin", (0, 0))
    if "bounds_origin" not in slide.details and may_be_cropped(slide.path):
        log.warning(
            "The GeoJSON counts from the slide's corner. QuPath crops formats such as MRXS and SCN to the scanned "
            "area, and would show it shifted. For such a slide, give --slide-file."
        )
    return QuPathFrame((slide.mpp, slide.mpp), (left, top))


@takes(HeatmapOptions)
def heatmap(bank: Bank, options: HeatmapOptions) -> pl.DataFrame:
    """Map one slide with one run or several, each by the folds that never trained on its patient.

    A tile `column`, or several, needs no run. Writes one picture, and for each run and column a table of tiles and
    GeoJSON for QuPath. Returns a row per file.
    """
    snapshot = version_to_read(bank, options.cohort)
    folder = Path(options.out).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder as --out.")
    record = find_slide(snapshot, options.slide, options.cohort)
    stem = options.slide
    if len(snapshot.find(Slide, slide_id=options.slide)) > 1:
        stem = f"{record.cohort}-{stem}"
    names = dict.fromkeys(map(identifier, as_list(options.column)))
    columns = [each for name in names for each in column_maps(snapshot, record, name)]
    with reopened(snapshot, record, options.slide_file) as reader:
        if reader is None:
            log.info("Without the slide there is no thumbnail and there are no tile images. --slide-file gives it.")
        maps = slide_maps(
            snapshot,
            options.run,
            record,
            options.device,
            options.aggregator,
            model=options.model,
            trust_model=options.trust_model,
        )
        if isinstance(options.cohort, Cohort):  # it may choose other tiles than a run's
            for mapped in maps:
                Participants.of(snapshot, options.cohort).pinned_to(mapped.run.tile_condition)
        if not maps and not columns:
            raise UsageError("Name at least one run, or a tile column with --column.")
        # A run is often named after the column that it learned.
        columns = [replace(c, name=f"{c.name}-column") if any(c.name == m.name for m in maps) else c for c in columns]
        figure = draw(sheet(snapshot, record, maps, reader, options.top, columns))
        frame = QuPathFrame.of(reader) if reader else frame_without_file(record)
    picture = io.BytesIO()
    figure.save(picture, "png", compress_level=2)
    path = folder / f"{file_name(stem, set())}.png"
    write_file(path, picture.getvalue())
    files: list[tuple[str | None, str | None, str]] = [(None, None, str(path))]
    drawn: list[SlideMap | ColumnMap] = [*maps, *columns]
    for each in drawn:
        table, shapes = (folder / f"{file_name(f'{stem}.{each.name}', set())}.{end}" for end in ("csv", "geojson"))
        write_csv(each.table(), table)
        write_file(shapes, each.geojson(frame))
        run, folds = (each.name, " ".join(map(str, each.folds))) if isinstance(each, SlideMap) else (None, None)
        files += [(run, folds, str(path)) for path in (table, shapes)]
    log.info(f"Mapped {count(max(len(each.xy) for each in drawn), 'tile')} of {options.slide}.")
    return pl.DataFrame(files, dict.fromkeys(["run", "folds", "file"], pl.String), orient="row")
