"""Tiles read from their slides again, side by side in one picture."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from tilebank.errors import SlideError, count, listing
from tilebank.ingest.originals import reopened
from tilebank.output.files import write_file
from tilebank.output.progress import log
from tilebank.store.records import Slide
from tilebank.store.snapshot import Snapshot

EDGE_PX = 224
GAP_PX = 8
CAPTION_PX = 64
COLUMNS = 6
MAX_TILES = 120


def read_tiles(snapshot: Snapshot, tiles: Sequence[Mapping[str, Any]]) -> list[Image.Image | None]:
    """The picture at each `cohort`, `slide_id`, `x`, `y` and `tile_um`, or None where its slide cannot be reached."""
    pictures: list[Image.Image | None] = [None] * len(tiles)
    placed = defaultdict(list)
    for number, tile in enumerate(tiles):
        if tile["tile_um"] and tile["x"] is not None:
            placed[tile["cohort"], tile["slide_id"]].append((number, tile))
    for key, own in placed.items():
        if slide := snapshot.get(Slide, *key):
            with suppress(SlideError), reopened(snapshot, slide) as reader:
                if not reader:
                    continue
                for number, tile in own:
                    pictures[number] = Image.fromarray(reader.tile(tile["x"], tile["y"], tile["tile_um"], EDGE_PX))
    if lost := {tile["slide_id"] for tile, picture in zip(tiles, pictures, strict=True) if picture is None}:
        log.warning(
            f"No picture for {count(len(lost), 'slide')} whose file cannot be reached: {listing(sorted(lost))}."
        )
    return pictures


def draw_sheet(pictures: Sequence[Image.Image | None], captions: Sequence[tuple[str, str]], path: Path) -> None:
    """Draw pictures in a contact sheet. A caption is a short first line and a name, which may wrap."""
    columns, rows = min(COLUMNS, len(pictures)), -(-len(pictures) // COLUMNS)
    sheet = Image.new("RGB", (GAP_PX + columns * (EDGE_PX + GAP_PX), GAP_PX + rows * (EDGE_PX + CAPTION_PX)), "white")
    pen = ImageDraw.Draw(sheet)
    font = _font()
    for number, (picture, (title, name)) in enumerate(zip(pictures, captions, strict=True)):
        left, top = GAP_PX + number % COLUMNS * (EDGE_PX + GAP_PX), GAP_PX + number // COLUMNS * (EDGE_PX + CAPTION_PX)
        pen.rectangle((left - 1, top - 1, left + EDGE_PX, top + EDGE_PX), "#eeeeee", "#bbbbbb")
        if picture:
            sheet.paste(picture.resize((EDGE_PX, EDGE_PX)), (left, top))
        else:
            pen.text((left + EDGE_PX / 2, top + EDGE_PX / 2), "no picture", "#666666", font, "mm")
        pen.text((left, top + EDGE_PX + 4), title, "black", font)
        pen.text(
            (left, top + EDGE_PX + 21),
            "\n".join(textwrap.wrap(name, 29, max_lines=2, placeholder="…")),
            "#555555",
            font,
        )
    content = io.BytesIO()
    sheet.save(content, "png" if path.suffix.lower() == ".png" else "jpeg")
    write_file(path, content.getvalue())


def _font() -> ImageFont.FreeTypeFont:
    """The captions' font, which is matplotlib's. Pillow's own font lacks µ and accents."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)
