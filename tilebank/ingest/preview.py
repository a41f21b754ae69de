"""One HTML page of a cohort's previews, with the slides that deserve a look first."""

import base64
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilebank.errors import InputError, MissingDataError, UsageError, count, listing
from tilebank.ingest.options import PreviewOptions
from tilebank.ingest.tiles.previews import KEPT, TINTS
from tilebank.options import takes
from tilebank.output.pages import data_url, write_page
from tilebank.query.cohort import Cohorts, select
from tilebank.store.bank import Bank
from tilebank.store.records import Attachment, Grid, Outcome, Slide, TileColumns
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
DROP_REASONS = {"few_edges": "too bare", "ink": "ink on glass", "over_cap": "over the cap", "glass": "glass"}


@dataclass(frozen=True)
class _SlideCard:
    """One slide's entry on the page. A higher `rank` comes first."""

    slide_id: str
    rank: float
    flags: str
    lines: tuple[str, ...]
    picture: Attachment | bytes | None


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
            stored[place] = replace(card, rank=np.inf, flags=problem.flags, lines=(*card.lines, problem.lines[-1]))
    cards = sorted([*problems.values(), *stored], key=lambda card: (-card.rank, card.slide_id))
    key = {"kept, within this outline": KEPT} | {
        f"dropped: {DROP_REASONS[reason]}": tint for reason, tint in TINTS.items()
    }
    unusual = sum(bool(card.flags) for card in stored)
    write_page(
        out.resolve(),
        "ingest/preview.html",
        title=f"Slides of {cohort}",
        tiling=tiling,
        version=snapshot.version,
        tally=f"{count(len(stored), 'slide')} stored, of which {unusual:,} unusual; {len(problems):,} not stored",
        key=key,
        cards=[_with_picture(snapshot, card) if at < options.pictures else (card, "") for at, card in enumerate(cards)],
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
    return _SlideCard(
        outcome.slide_id, np.inf, outcome.state, (f"patient {outcome.patient_id}", outcome.cause), picture
    )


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
    texts = []
    for slide in slides:
        grid = grids[slide.slide_id]
        counts = slide.details.get(f"tiles {tiling}", {})
        sharpness, ink = _quality(snapshot, qualities.get(slide.slide_id))
        ink = (ink * grid.rows + counts.get("ink", 0)) / (grid.rows + counts.get("ink", 0))
        rows.append((np.log(grid.rows), np.log(sharpness + 1e-6), ink, np.log(slide.mpp or np.nan)))
        dropped = ", ".join(f"{counts[reason]:,} {name}" for reason, name in DROP_REASONS.items() if counts.get(reason))
        scale = f"{slide.mpp:.3g} mpp" if slide.mpp else "mpp unknown"
        kept = f"{count(grid.rows, 'tile')}, {grid.rows * (grid.tile_um or 0) ** 2 / 1e6:,.1f} mm², {scale}"
        texts.append((f"patient {slide.patient_id}", kept, f"dropped: {dropped or 'none'}"))
    if not slides:
        return []
    values = np.ma.masked_invalid(rows)
    offsets = values - np.ma.median(values, axis=0)
    spread = np.ma.maximum(1.48 * np.ma.median(abs(offsets), axis=0), [least for least, _, _ in MEASURES.values()])
    cards = []
    for slide, lines, scores in zip(slides, texts, (offsets / spread).filled(0).tolist(), strict=True):
        oddness = {}
        for (_, if_low, if_high), score in zip(MEASURES.values(), scores, strict=True):
            word = if_high if score > 0 else if_low
            if word:
                oddness[word] = abs(score)
        flags = ", ".join(word for word, score in oddness.items() if score > UNUSUAL)
        cards.append(_SlideCard(slide.slide_id, max(oddness.values()), flags, lines, previews.get(slide.slide_id)))
    return cards


def _quality(snapshot: Snapshot, quality: TileColumns | None) -> tuple[float, float]:
    """A slide's median sharpness and mean share of ink."""
    if quality is None or not {"sharpness", "ink_share"} <= set(quality.columns):
        return np.nan, np.nan
    table = snapshot.read_side(quality)
    return float(np.median(table["sharpness"])), float(np.mean(table["ink_share"].to_numpy()))


def _with_picture(snapshot: Snapshot, card: _SlideCard) -> tuple[_SlideCard, str]:
    """The card and the source of its picture. One that cannot be read is named on the card."""
    try:
        picture = snapshot.read_attachment(card.picture) if isinstance(card.picture, Attachment) else card.picture
    except MissingDataError as error:
        return replace(card, lines=(*card.lines, str(error))), ""
    return card, data_url(picture, "image/jpeg") if picture else ""
