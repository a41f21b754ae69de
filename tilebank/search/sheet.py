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

EDGE, GAP, CAPTION, COLUMNS = 224, 8, 64, 6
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
                for number, tile in own if reader else ():
                    pictures[number] = Image.fromarray(reader.tile(tile["x"], tile["y"], tile["tile_um"], EDGE))
    if lost := {tile["slide_id"] for tile, picture in zip(tiles, pictures, strict=True) if picture is None}:
        log.warning(
            f"No picture for {count(len(lost), 'slide')} whose file cannot be reached: {listing(sorted(lost))}."
        )
    return pictures


def draw_sheet(pictures: Sequence[Image.Image | None], captions: Sequence[tuple[str, str]], path: Path) -> None:
    """A caption is a short first line and a name, which may wrap."""
    columns, rows = min(COLUMNS, len(pictures)), -(-len(pictures) // COLUMNS)
    sheet = Image.new("RGB", (GAP + columns * (EDGE + GAP), GAP + rows * (EDGE + CAPTION)), "white")
    pen, font = ImageDraw.Draw(sheet), _font()
    for number, (picture, (title, name)) in enumerate(zip(pictures, captions, strict=True)):
        left, top = GAP + number % COLUMNS * (EDGE + GAP), GAP + number // COLUMNS * (EDGE + CAPTION)
        pen.rectangle((left - 1, top - 1, left + EDGE, top + EDGE), "#eeeeee", "#bbbbbb")
        if picture:
            sheet.paste(picture.resize((EDGE, EDGE)), (left, top))
        else:
            pen.text((left + EDGE / 2, top + EDGE / 2), "no picture", "#666666", font, "mm")
        pen.text((left, top + EDGE + 4), title, "black", font)
        pen.text(
            (left, top + EDGE + 21), "\n".join(textwrap.wrap(name, 29, max_lines=2, placeholder="…")), "#555555", font
        )
    sheet.save(content := io.BytesIO(), "png" if path.suffix.lower() == ".png" else "jpeg")
    write_file(path, content.getvalue())


def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own font lacks µ and accents."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)
