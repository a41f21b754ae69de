"""The section of heatmaps."""

from dataclasses import replace
from typing import Any

from tilebank.errors import TilebankError, count
from tilebank.evaluate.report.findings import Findings
from tilebank.evaluate.report.overview import Overview
from tilebank.evaluate.runs import local_paths
from tilebank.evaluate.runs.folders import DamagedRunError
from tilebank.evaluate.runs.training_run import Run
from tilebank.names import identifier
from tilebank.query.labels.catalog import PATIENT
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

MAX_MAPS = 3


def heatmaps(overview: Overview, findings: Findings, snapshot: Snapshot | None) -> None:
    """Add the heatmaps of the tasks that ask for them, or else of the one that went best."""
    page, results, main = overview.page, overview.results, overview.main
    best_first = main.sort("score", descending=True, nulls_last=True, maintain_order=True)["task"]
    trained = [task for task in dict.fromkeys(best_first) if results.tasks[task]["method"][0] == "train"]
    possible = [task for task in trained if len(findings.table("cases", task))]
    if not possible:
        return
    page.heading("Heatmaps")
    if not snapshot:
        page.text("These need the store, which was not at hand. Make the report again with --store.")
        return
    page.text(
        "Red tiles speak for the class, and blue against it. No map comes from a network that learned from that "
        "patient. Look for ink, folded tissue and blur."
    )
    for task in [task for task in possible if results.tasks[task]["heatmaps"]] or possible[:1]:
        opened = {
            model: results.run(cell)
            for model, cell in main.filter(task=task)
            .sort("score", descending=True, nulls_last=True, maintain_order=True)["model", "cell"]
            .rows()
        }
        runs = {model: run for model, run in opened.items() if isinstance(run, Run)}
        cases = findings.table("cases", task).unique(PATIENT, keep="first", maintain_order=True)
        for case in cases.to_dicts():
            title = f"{task}, {case['case']}: patient {case['patient_id']} is {case['label']}."
            try:
                figure = _heatmap(snapshot, runs, case)
            except DamagedRunError:
                raise
            except TilebankError as error:
                cause = str(error)
                for run in runs.values():  # its path may be a relative one that passes through a home directory
                    cause = cause.replace(f"of {run.path} ", "of the run ")
                page.text(f"{title} There is no map: {local_paths.shortened(cause)}")
                continue
            title += f" {case['models wrong']} of {count(len(runs), 'model')} called it wrong."
            page.figure(figure, title, f"heatmap-{overview.slug(task)}-{identifier(case['case'])}", "jpeg")


def _heatmap(snapshot: Snapshot, runs: dict[str, Run], case: dict[str, Any]) -> Any:
    """Draw one slide of a case, as the best models see it."""
    from tilebank.evaluate.heatmaps import drawing, heatmap

    unused = set(next(iter(runs.values())).left_out.filter(cohort=case["cohort"])["slide_id"])
    own = snapshot.table(Slide).filter(cohort=case["cohort"], patient_id=case["patient_id"])["slide_id"].sort()
    name = case.get("slide_id") or next((slide for slide in own if slide not in unused), "")
    slide = heatmap.find_slide(snapshot, name, case["cohort"])
    maps: list[heatmap.SlideMap] = []
    causes = []
    for model, run in runs.items():
        if len(maps) == MAX_MAPS:
            break
        try:
            maps.append(heatmap.map_slide(snapshot, run, model, slide, None))
        except DamagedRunError:
            raise
        except TilebankError as error:  # PRISM's latents, for one, have no positions
            causes.append(error)
    if not maps:
        raise causes[0]
    with heatmap.reopened(snapshot, slide) as reader:
        sheet = heatmap.sheet(slide, maps, reader, top=0)
        strips = list(maps[0].strips(reader, 6))[:1] if reader else []
    # Side by side, the models' evidence is enough.
    panels = [panel for panel in sheet.panels if len(maps) == 1 or panel.scale is not drawing.ATTENTION]
    return drawing.draw(replace(sheet, panels=panels, strips=strips))
