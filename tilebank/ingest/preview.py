"""One HTML page of a cohort's previews, with the slides that deserve a look first."""

import base64
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilebank.errors import InputError, MissingDataError, UsageError, count, listing
from tilebank.ingest.options import PreviewOptions
from tilebank.ingest.tiles.previews import DROP_REASONS, KEPT, TINTS
from tilebank.options import takes
from tilebank.output.pages import data_url, write_page
from tilebank.output.pictures import scale_bar
from tilebank.query.cohort import Cohorts, select
from tilebank.store.bank import Bank
from tilebank.store.records import Attachment, Grid, Outcome, Slide, TileColumns, TilingRule
from tilebank.store.snapshot import Snapshot
from tilebank.store.tilings import first_twins

UNUSUAL = 3.5  # robust standard deviations from the cohort's median
# For each measure: the least spread that counts, so that a uniform cohort has no outliers, and what low and high mean.
MEASURES = {
    "tiles": (0.25, "few tiles", "many tiles"),
    "sharpness": (0.15, "blurred", ""),
    "ink": (0.01, "", "pen ink"),
    "mpp": (0.1, "finer scale", "coarser scale"),
}
TISSUE, TILES, SHARPNESS, INK, MPP = COLUMNS = "mm² of tissue", "tiles", "sharpness", "% pen ink", "µm per pixel"


@dataclass(frozen=True)
class _SlideCard:
    """One slide's entry on the page. A higher `rank` comes first. Each of `measures` is a number and its words."""

    slide_id: str
    patient_id: str
    rank: float
    flags: str
    measures: dict[str, tuple[float, str]]
    notes: tuple[str, ...]
    picture: Attachment | bytes | None
    width_um: float | None


@dataclass(frozen=True)
class _Picture:
    source: str
    width: float  # in per cent of the square that holds it
    bar: tuple[float, str] | None


@takes(PreviewOptions)
def preview(bank: Bank, options: PreviewOptions) -> Path:
    """Write one self-contained page: slides that were not stored, then outliers, then the rest.

    The first `pictures` slides show their preview, and the others their numbers alone.
    """
    snapshot = bank.snapshot
    out = Path(options.out)
    cohort, keys = _selected(snapshot, options.cohort)
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{out} is no name for a web page. End it in .html.")
    previews = snapshot.find(Attachment, **keys, name="preview")
    outcomes = snapshot.find(Outcome, **keys)
    tilings = sorted({record.key[2] for record in (*previews, *outcomes)})
    if not tilings:
        raise InputError(
            f"Cohort {cohort} has no previews. They are made when slides are ingested, and are not shared."
        )
    first = first_twins(snapshot)
    distinct = [name for name in tilings if first.get(name, name) == name or first[name] not in tilings]
    tiling = options.tiling or (distinct[0] if len(distinct) == 1 else "")
    if tiling not in tilings:
        raise InputError(f"Cohort {cohort} has previews under {listing(tilings, 20)}. Choose one with --tiling.")
    problems = {outcome.slide_id: _problem_card(outcome) for outcome in outcomes if outcome.tiling == tiling}
    stored = _stored_cards(snapshot, keys, tiling, {p.slide_id: p for p in previews if p.tiling == tiling})
    for place, card in enumerate(stored):
        if problem := problems.pop(card.slide_id, None):  # of one model, or of a file that has changed since
            stored[place] = replace(card, rank=np.inf, flags=problem.flags, notes=(*card.notes, *problem.notes))
    cards = sorted([*problems.values(), *stored], key=lambda card: (-card.rank, card.slide_id))
    unusual = sum(bool(card.flags) for card in stored)
    tally = f"{count(len(stored), 'slide')} stored, of which {unusual:,} unusual; {len(problems):,} not stored."
    if len(cards) > options.pictures:
        tally += f" Pictures: the first {options.pictures:,} (--pictures)."
    write_page(
        out.resolve(),
        "ingest/preview.html",
        title=f"Slides of {cohort}",
        tiling=tiling,
        version=snapshot.version,
        tally=tally,
        kept=KEPT,
        key={
            f"dropped tiles {DROP_REASONS[reason]}": tint
            for reason, tint in TINTS.items()
            if reason != "over_cap" or _rule(snapshot, tiling).get("max_tiles")
        },
        measures=COLUMNS,
        cards=[
            _with_picture(snapshot, card) if at < options.pictures else (card, None) for at, card in enumerate(cards)
        ],
    )
    return out


def _selected(snapshot: Snapshot, cohort: Cohorts) -> tuple[str, dict[str, Any]]:
    """The cohort's name, and the keys of its records. Where it is named, slides that were not stored are among them."""
    selected = select(snapshot, cohort)
    names = selected.catalog.cohorts
    if len(names) != 1:
        raise UsageError(f"A preview is of one cohort. Choose one of {listing(names)}.")
    if isinstance(cohort, str):
        return names[0], {"cohort": names[0]}
    return names[0], {"cohort": names[0], "slide_id": selected.ids["slide_id"].to_list()}


def _problem_card(outcome: Outcome) -> _SlideCard:
    picture = base64.b64decode(outcome.details.get("preview", ""))
    width_um = outcome.details.get("width_um")
    return _SlideCard(
        outcome.slide_id, outcome.patient_id, np.inf, outcome.state, {}, (outcome.cause,), picture, width_um
    )


def _rule(snapshot: Snapshot, tiling: str) -> dict[str, Any]:
    return found.rule if (found := snapshot.get(TilingRule, tiling)) else {}


def measures_of(snapshot: Snapshot, cohort: str, tiling: str, slide_ids: list[str]) -> dict[str, dict[str, float]]:
    """Those of `COLUMNS` that are known of each slide."""
    cards = _stored_cards(snapshot, {"cohort": cohort, "slide_id": slide_ids}, tiling, {})
    return {card.slide_id: {name: number for name, (number, _) in card.measures.items()} for card in cards}


def _stored_cards(
    snapshot: Snapshot, keys: dict[str, Any], tiling: str, previews: dict[str, Attachment]
) -> list[_SlideCard]:
    """A card for each stored slide, ranked by how far it lies from the cohort's medians."""
    grids = {grid.slide_id: grid for grid in snapshot.find(Grid, **keys, tiling=tiling) if grid.layout == "tiles"}
    qualities = {
        quality.slide_id: quality for quality in snapshot.find(TileColumns, **keys, tiling=tiling, name="quality")
    }
    slides = snapshot.find(Slide, cohort=keys["cohort"], slide_id=grids)
    rows = []
    plain = []
    overlap = _rule(snapshot, tiling).get("overlap") or 0
    for slide in slides:
        grid = grids[slide.slide_id]
        counts = slide.details.get(f"tiles {tiling}", {})
        tissue, sharpness, ink = _quality(snapshot, qualities.get(slide.slide_id))
        ink = (ink * grid.rows + counts.get("ink", 0)) / (grid.rows + counts.get("ink", 0))
        rows.append((np.log(grid.rows), np.log(sharpness + 1e-6), ink, np.log(slide.mpp or np.nan)))
        # Where tiles overlap, each adds only the square of one step.
        area = tissue * grid.rows * ((grid.tile_um or np.nan) * (1 - overlap)) ** 2 / 1e6
        sampled = " in the sample" if counts.get("over_cap") else ""
        measures = {
            TISSUE: (round(area, 3), f"{area:,.{1 if area >= 1 else 2}f} {TISSUE}{sampled}"),
            TILES: (grid.rows, count(grid.rows, "tile")),
            SHARPNESS: (round(sharpness, 1), f"{SHARPNESS} {sharpness:,.0f}"),
            INK: (round(100 * ink, 2), f"{100 * ink:.0f}{INK}"),
            MPP: (slide.mpp or np.nan, f"{slide.mpp or np.nan:.3g} {MPP}"),
        }
        measures = {name: measure for name, measure in measures.items() if not np.isnan(measure[0])}
        dropped = ", ".join(f"{counts[reason]:,} {name}" for reason, name in DROP_REASONS.items() if counts.get(reason))
        notes = (f"Tiles dropped: {dropped}.",) if dropped else ()
        width_um = slide.width * slide.mpp if slide.width and slide.mpp else None
        plain.append(
            _SlideCard(slide.slide_id, slide.patient_id, 0, "", measures, notes, previews.get(slide.slide_id), width_um)
        )
    if not slides:
        return []
    values = np.ma.masked_invalid(rows)
    offsets = values - np.ma.median(values, axis=0)
    spread = np.ma.maximum(1.48 * np.ma.median(abs(offsets), axis=0), [least for least, _, _ in MEASURES.values()])
    cards = []
    for card, scores in zip(plain, (offsets / spread).filled(0).tolist(), strict=True):
        oddness = {}
        for (_, if_low, if_high), score in zip(MEASURES.values(), scores, strict=True):
            word = if_high if score > 0 else if_low
            if word:
                oddness[word] = abs(score)
        flags = ", ".join(word for word, score in oddness.items() if score > UNUSUAL)
        cards.append(replace(card, rank=max(oddness.values()), flags=flags))
    return cards


def _quality(snapshot: Snapshot, quality: TileColumns | None) -> tuple[float, float, float]:
    """The mean share of tissue in a slide's tiles, their median sharpness, and their mean share of ink."""
    if quality is None or not {"tissue_share", "sharpness", "ink_share"} <= set(quality.columns):
        return np.nan, np.nan, np.nan
    table = snapshot.read_side(quality)
    tissue, ink = (float(np.mean(table[name].to_numpy())) for name in ("tissue_share", "ink_share"))
    return tissue, float(np.median(table["sharpness"])), ink


def _with_picture(snapshot: Snapshot, card: _SlideCard) -> tuple[_SlideCard, _Picture | None]:
    """The card and its picture. One that cannot be read is named on the card."""
    try:
        content = snapshot.read_attachment(card.picture) if isinstance(card.picture, Attachment) else card.picture
    except MissingDataError as error:
        return replace(card, notes=(*card.notes, str(error))), None
    if not content:
        return card, None
    width, height = Image.open(io.BytesIO(content)).size
    bar = scale_bar(card.width_um) if card.width_um else None
    return card, _Picture(data_url(content, "image/jpeg"), round(100 * width / max(width, height), 2), bar)
