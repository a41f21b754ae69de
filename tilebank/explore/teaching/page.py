"""The section of a slide's page in which tiles are marked. It is there only with --edit."""

from functools import partial
from importlib import import_module

import polars as pl
from nicegui import ui

from tilebank.errors import TilebankError, count
from tilebank.evaluate.heatmaps.drawing import Panel
from tilebank.evaluate.heatmaps.scales import DISTINCT, Categories
from tilebank.evaluate.probes.teaching import Lesson, SlideKey, lessons, require_teachable, teach
from tilebank.explore.slide.look_alikes import ModelTiles, Tile
from tilebank.explore.slide.page import SECTIONS, SlidePage
from tilebank.explore.slide.viewer import Mark
from tilebank.explore.state import Explorer
from tilebank.explore.teaching.drafts import Draft, Drafts, SavedLessons, Spot
from tilebank.names import identifier
from tilebank.query.labels.catalog import SLIDE

FIRST_COLUMN = "taught"
LONGEST_NAME = 60


class TeachingPanel:
    """Clicks mark tiles while a kind is chosen, and find look-alikes otherwise."""

    def __init__(self, page: SlidePage) -> None:
        self._page, self._view, self._explorer = page, page.view, page.view.explorer
        self._slide: SlideKey = page.slide.cohort, page.slide.slide_id
        self._lesson: Lesson | None = None  # as it is saved
        self._draft, self._kind, self._turn = Draft(), "", 0
        self._is_saving = False
        unsaved = [column for (column, _), draft in self._explorer.kept(Drafts).items() if draft.changes]
        known = list(dict.fromkeys([*unsaved, *self._taught_here()]))
        first = self._view.query.get("teach") or next(iter(known), "")
        folder = ui.expansion("Teach", value=bool(first), on_value_change=lambda: self._choose(""))
        with folder.props("dense header-class=heading").classes("labels"), ui.element("div").classes("teaching"):
            first = first or FIRST_COLUMN
            self._column = ui.select(
                list(dict.fromkeys([first, *known])), label="Column", value=first, new_value_mode="add-unique"
            )
            self._column.props("outlined dense options-dense").on_value_change(self._change_column)
            self._kinds = ui.element("div")
            self._new = ui.input("Add a kind", placeholder="tumor").props(f"outlined dense maxlength={LONGEST_NAME}")
            self._new.on("keydown.enter", self._add_kind, args=[])
            with self._new.add_slot("append"):
                ui.button(icon="add", on_click=self._add_kind).props('flat round dense size=sm aria-label="Add"')
            self._hint = ui.label().classes("soft caption").props("role=status")
            with ui.element("div").classes("teaching-actions"):
                self._save = ui.button("Save", on_click=self._store).props("unelevated no-caps")
                self._discard = ui.button("Discard", on_click=self._ask_to_discard).props("flat no-caps")
        with ui.dialog() as self._question, ui.card():
            ui.label("Discard the marks that are not saved, on every slide?")
            with ui.element("div").classes("teaching-actions"):
                ui.button("Discard them", on_click=lambda: self._question.submit(True)).props("unelevated no-caps")
                ui.button("Keep them", on_click=self._question.close).props("flat no-caps")
        page.on_model = self.open

    def _taught_here(self) -> list[str]:
        """The columns that were taught on this tiling."""
        taught = lessons(self._explorer.snapshot)
        return [name for name, made_by in taught.items() if made_by["tiling"] == self._page.tiles.tiling]

    async def open(self) -> None:
        """Read the chosen column's saved marks, and take up its draft."""
        self._turn = turn = self._turn + 1
        self._lesson, self._draft, tiles, refusal = None, Draft(), self._page.tiles, ""
        try:
            lesson = await self._view.work("Reading the marks", _saved, self._explorer, self._column.value or "", tiles)
        except TilebankError as error:
            lesson, refusal = None, str(error)
        if turn != self._turn:
            return
        if lesson:
            self._lesson = lesson
            self._draft = self._explorer.kept(Drafts).setdefault((lesson.column, tiles.tiling), Draft())
        await self._choose(self._kind if lesson else "")
        self._hint.text = refusal or self._hint.text

    async def _change_column(self) -> None:
        self._view.remember(teach=self._column.value)
        self._kind = ""
        await self.open()

    async def _add_kind(self) -> None:
        if self._lesson and (kind := " ".join(self._new.value.split())[:LONGEST_NAME]):
            kinds = list(dict.fromkeys([*self._draft.kinds, kind]))
            require_teachable(self._lesson.snapshot, self._lesson.column, kinds)
            self._view.clear_problem()
            self._draft.kinds, self._new.value = kinds, ""
            await self._choose(kind)

    async def _choose(self, kind: str) -> None:
        self._kind = kind
        self._page.on_tile = self._mark if kind else None
        await self._show()

    async def _mark(self, tile: Tile) -> None:
        """Give a tile the chosen kind, or take it back if it has it."""
        self._explorer.require_edit()
        if self._lesson:
            spot, saved = Spot(*self._slide, tile.x, tile.y), self._lesson.marks.get(self._slide, {}).get(tile.row)
            kind = None if self._draft.changes.pop(spot, saved) == self._kind else self._kind
            if kind != saved or self._is_saving:
                self._draft.changes[spot] = kind
            await self._show()

    async def _show(self) -> None:
        """Show the marks at once, and then their guess."""
        if self._lesson and self._lesson.snapshot is not self._explorer.snapshot:  # another tab may have saved
            return await self.open()
        kinds = [*(self._lesson.kinds if self._lesson else ()), *self._draft.kinds, self._kind]
        self._draft.kinds = list(dict.fromkeys(filter(None, kinds)))
        self._turn = turn = self._turn + 1
        saved, tiles, marks = self._lesson, self._page.tiles, self._draft.frame()
        self._new.set_enabled(bool(saved))
        self._discard.set_enabled(bool(len(marks)))
        self._show_frames()
        lesson, guess = saved, None
        try:
            if saved and (len(marks) or self._kind):
                lesson, guess = await self._view.work("Guessing", _guessed, saved, marks, self._slide)
        finally:
            if turn == self._turn:
                self._describe(lesson, len(marks))
        if turn == self._turn:
            if guess is None:
                self._page.show_guess(None)
            elif lesson:
                numbers = guess.replace_strict(
                    self._draft.kinds, range(len(self._draft.kinds)), default=None
                ).to_numpy()
                scale = Categories(list(self._draft.kinds), "")
                self._page.show_guess(Panel("Guess", tiles.xy, tiles.tile_um, numbers.astype(float), scale))
                self._view.same_as(python=_python(lesson, marks, self._slide))

    def _show_frames(self) -> None:
        tiles, saved = self._page.tiles, self._lesson.marks.get(self._slide, {}) if self._lesson else {}
        here: dict[tuple, str | None] = {tuple(tiles.xy[row].tolist()): kind for row, kind in saved.items()}
        here |= {spot[2:]: kind for spot, kind in self._draft.changes.items() if spot[:2] == self._slide}
        self._page.show_marks(Mark(x, y, tiles.tile_um, self._colour(kind)) for (x, y), kind in here.items() if kind)

    def _colour(self, kind: str) -> str:
        return DISTINCT[self._draft.kinds.index(kind) % len(DISTINCT)]

    def _describe(self, lesson: Lesson | None, unsaved: int) -> None:
        marks = [kind for own in lesson.marks.values() for kind in own.values()] if lesson else []
        with self._kinds.clear():
            for kind in self._draft.kinds:
                with ui.element("button").classes("map-entry") as entry:
                    ui.element("i").style(f"background: {self._colour(kind)}")
                    ui.label(kind).props["title"] = kind
                    ui.label(count(marks.count(kind), "mark")).classes("soft")
                entry.props(f"aria-pressed={str(kind == self._kind).lower()}")
                entry.on("click", partial(self._choose, "" if kind == self._kind else kind), args=[])
        can_guess = len(set(marks)) > 1
        is_new = bool(self._lesson and self._kind and self._slide not in self._lesson.marks)
        self._save.set_enabled(can_guess and (bool(unsaved) or is_new))
        if not self._draft.kinds:
            hint = "Add two kinds or more, and click a few tiles of each. The rest of the slide is then guessed."
        elif not self._kind:
            hint = "Choose a kind to mark tiles."
        elif not can_guess:
            hint = f"Click tiles of {self._kind}. A guess needs marks of two kinds."
        else:
            hint = f"Click tiles of {self._kind} where the guess is wrong. A second click takes a mark back."
        slides = sum(map(bool, lesson.marks.values())) if lesson else 0
        hint += f" The marks are on {slides} slides." if slides > 1 else ""
        self._hint.text = hint + (f"\nNot saved: {count(unsaved, 'change')}." if unsaved else "")

    async def _store(self) -> None:
        if not (lesson := self._lesson) or self._is_saving:
            return
        draft, sent, self._is_saving = self._draft, dict(self._draft.changes), True
        try:
            version = await self._view.work("Saving", save, self._explorer, lesson, draft.frame(), self._slide)
        finally:
            self._is_saving = False
        draft.changes = {spot: kind for spot, kind in draft.changes.items() if sent.get(spot, "") != kind}
        draft.kinds = [kind for kind in draft.kinds if kind in draft.changes.values()]  # colours follow the saved ones
        self._kind = ""
        self._view.clear_problem()
        await self.open()
        await self._page.show_column(lesson.column)
        self._hint.text = f"Saved as {lesson.column}, in version {version}."

    async def _ask_to_discard(self) -> None:
        if await self._question:
            self._draft.changes.clear()
            self._draft.kinds, self._kind = [], ""
            await self.open()


def save(explorer: Explorer, lesson: Lesson, marks: pl.DataFrame, slide: SlideKey) -> int:
    explorer.require_edit()
    shown = pl.DataFrame([slide], SLIDE, orient="row")
    version = teach(explorer.bank, marks, model=lesson.model, column=lesson.column, cohort=shown, tiling=lesson.tiling)
    explorer.refresh()
    return version


def _saved(explorer: Explorer, column: str, tiles: ModelTiles) -> Lesson:
    return explorer.of_version(SavedLessons).get(identifier(column), tiles.model, tiles.tiling)


def _guessed(saved: Lesson, marks: pl.DataFrame, slide: SlideKey) -> tuple[Lesson, pl.Series | None]:
    """The lesson with the unsaved marks, and the kind of each of the slide's tiles if it can be guessed."""
    import_module("tilebank.evaluate.probes.logistic")  # which takes a second: before the first guess, not during it
    lesson = saved.with_marks(marks, [slide])
    return lesson, pl.Series(lesson.guess(slide)[0]) if len(lesson.kinds) > 1 else None


def _python(lesson: Lesson, marks: pl.DataFrame, slide: SlideKey) -> str:
    rows = "".join(f"    {row!r},\n" for row in marks.rows())
    return (
        f"\nimport polars as pl\n\nmarks = pl.DataFrame([\n{rows}], {marks.columns!r}, orient='row')\n"
        f"slide = pl.DataFrame([{slide!r}], {SLIDE!r}, orient='row')\n"
        f"store.teach(marks, model={lesson.model!r}, column={lesson.column!r}, cohort=slide, tiling={lesson.tiling!r})"
    )


async def _section(page: SlidePage) -> None:
    if page.view.explorer.edit:
        ui.timer(0, TeachingPanel(page).open, once=True)  # after the page has chosen its overlay, which ends a guess


SECTIONS.append(_section)
