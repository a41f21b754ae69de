"""The first page: the cohorts, and a table of slides that is sorted, narrowed and paged on the server."""

import math
from dataclasses import dataclass
from typing import Any

import polars as pl
from nicegui import events, ui

from tilebank.errors import count
from tilebank.explore.frame import View, address, page
from tilebank.explore.store.equivalents import as_python, as_sql
from tilebank.explore.store.table import Choice, SlideTable
from tilebank.explore.store.thumbnails import drawable
from tilebank.query.labels.catalog import SLIDE

PAGE_ROWS = 25
LONGEST_CELL = 200
TITLES = {"slide_id": "Slide", "cohort": "Cohort", "patient_id": "Patient"}
PAGE_LABEL = "(first, last) => `${first.toLocaleString('en')} to ${last.toLocaleString('en')}`"
SEND_TEXT = "(key) => { if (!key.shiftKey) { key.preventDefault(); emit(key.target.value); } }"
# Vue sets what stands in braces as text.
SLIDE_CELL = """
<q-td :props="props">
  <a class="slide-link" :href="props.row.link" :title="props.value">
    <span class="thumbnail">
      <img v-if="props.row.thumbnail" :src="props.row.thumbnail" loading="lazy" alt="">
      <q-icon v-else name="hide_image" title="Its vectors have no places on the slide" />
    </span>
    <span class="ellipsis">{{ props.value }}</span>
  </a>
</q-td>
"""


@dataclass(frozen=True)
class Shown:
    """One page of the table, ready for the browser."""

    columns: list[dict[str, Any]]
    rows: list[dict[str, Any]]
    page: int
    slides: int
    patients: int
    labels: list[str]
    python: str
    sql: str | None


@page("", "Store")
async def store_page(view: View) -> None:
    if "erased" in view.query:
        view.remember(erased=None)
        ui.notify("A patient was forgotten, so the explorer has started afresh.", timeout=8000)
    table = await view.work("Reading the store", view.explorer.of_version, SlideTable)
    await view.work("Reading the store", lambda: (table.cohorts, table.not_stored))
    await StorePage(view, table).show()


class StorePage:
    """The address holds all its state: each control changes the address, and the table is drawn from that."""

    def __init__(self, view: View, table: SlideTable) -> None:
        self.view, self.table = view, table
        self._asked = 0
        with ui.element("div").classes("side"):
            self._draw_cohorts()
            self._draw_filters()
        with ui.element("div").classes("stage"):
            with ui.element("div").classes("tally"):
                self._tally = ui.label().classes("text-subtitle1")
                self._map = ui.link("See them on the map", address("map"))
            self._table = ui.table(rows=[], columns=[], row_key="link", pagination=PAGE_ROWS).classes("slides")
            self._table.props('flat dense binary-state-sort no-data-label="No slides." :rows-per-page-options="[]"')
            self._table.props[":pagination-label"] = PAGE_LABEL
            self._table.add_slot("body-cell-slide_id", SLIDE_CELL)
            self._table.on("request", self._turn, ["pagination"])
            self._table.set_visibility(False)

    @property
    def choice(self) -> Choice:
        query = self.view.query
        labels = tuple(query["labels"].split(",")) if "labels" in query else None
        find, sql = query.get("find", "").strip(), query.get("where", "").strip()
        return Choice(query.get("cohort"), find, sql, labels, query.get("sort"), query.get("order") == "down")

    async def show(self, **changes: object) -> None:
        """Change the address, and draw what it says."""
        view = self.view
        if changes:
            view.remember(**{"page": None} | changes)
        choice, number = self.choice, int(view.number("page") or 1)
        self._asked = asked = self._asked + 1
        for name, button in self._cohorts.items():
            button.props["active"] = name == choice.cohort
        try:
            shown = await view.work("Listing the slides", _shown, self.table, choice, number)
        except Exception:
            if asked != self._asked:
                return
            self._show_nothing()
            raise
        if asked == self._asked:
            view.clear_problem()
            self._draw(choice, shown)

    def _draw_cohorts(self) -> None:
        ui.label("Cohorts").classes("heading")
        self._cohorts: dict[str | None, ui.item] = {}
        with ui.list().props("dense").classes("cohorts"):
            for name, slides in [(None, sum(self.table.cohorts.values())), *self.table.cohorts.items()]:
                with ui.item(on_click=lambda _, name=name: self.show(cohort=name)) as self._cohorts[name]:
                    ui.label(name or "All").classes("ellipsis")
                    ui.label(f"{slides:,}").classes("soft")

    def _draw_filters(self) -> None:
        query = self.view.query
        ui.label("Narrow").classes("heading")
        find = ui.input("Find in ids and labels", value=query.get("find", ""))
        find.props("outlined dense clearable debounce=250").on_value_change(lambda e: self.show(find=e.value))
        where = ui.textarea("SQL", value=query.get("where", ""), placeholder="age > 60").classes("sql")
        where.props('outlined dense autogrow clearable spellcheck=false hint="A condition, or a SELECT"')
        where.on("keydown.enter", lambda e: self.show(where=e.args), js_handler=SEND_TEXT)
        where.on("clear", lambda: self.show(where=None))
        ui.label("Columns").classes("heading")
        self._labels = ui.select([], multiple=True, with_input=True, label="Labels")
        self._labels.props("outlined dense options-dense")
        self._labels.on_value_change(self._choose_labels)
        self._drawn_labels: list[str] = []
        if failed := len(self.table.not_stored):
            ui.label(f"{count(failed, 'slide')} could not be stored. The command status says why.").classes("note")
        ui.label(f"Version {self.table.snapshot.version} of {self.view.explorer.bank.location}").classes("soft origin")

    async def _choose_labels(self) -> None:
        if self._labels.value != self._drawn_labels:
            await self.show(labels=",".join(self._labels.value) or ",")

    async def _turn(self, event: events.GenericEventArguments) -> None:
        wanted = event.args["pagination"]
        order = "down" if wanted["descending"] else None
        await self.show(sort=wanted["sortBy"], order=order, page=wanted["page"] if wanted["page"] > 1 else None)

    def _show_nothing(self) -> None:
        """After an error, so that no earlier result passes for this one."""
        self._tally.text = ""
        self._map.set_visibility(False)
        self._table.set_visibility(False)
        self.view.same_as()
        if not self._labels.options:  # a label that cannot be derived may be the cause, and can then be left out
            self._labels.set_options(self.table.labels(None))

    def _draw(self, choice: Choice, shown: Shown) -> None:
        self._tally.text = f"{count(shown.slides, 'slide')} of {count(shown.patients, 'patient')}"
        self._map.props["href"] = address("map", cohort=choice.cohort, where=choice.sql)
        self._map.set_visibility(bool(shown.slides) and not choice.find and not choice.is_query)
        names = [column["name"] for column in shown.columns]
        self._drawn_labels = [name for name in shown.labels if name in names]
        self._labels.set_options(shown.labels, value=self._drawn_labels)
        self._labels.props["display-value"] = f"{len(self._drawn_labels):,} of {len(shown.labels):,}"
        self._table.columns, self._table.rows = shown.columns, shown.rows
        order = {"sortBy": choice.sort if choice.sort in names else None, "descending": choice.descending}
        self._table.pagination = {"page": shown.page, "rowsPerPage": PAGE_ROWS, "rowsNumber": shown.slides, **order}
        self._table.set_visibility(True)
        ui.run_javascript("document.querySelector('.slides .q-table__middle')?.scrollTo({top: 0})")
        self.view.same_as(["sql", self.view.explorer.bank.location, shown.sql] if shown.sql else None, shown.python)


def _shown(table: SlideTable, choice: Choice, number: int) -> Shown:
    rows = table.rows(choice)
    number = max(1, min(number, math.ceil(len(rows) / PAGE_ROWS)))
    part = table.with_quality(rows.slice((number - 1) * PAGE_ROWS, PAGE_ROWS))
    names = ["slide_id", *table.columns(choice)]
    columns = [
        {"name": name, "label": TITLES.get(name, name), "field": f"cell{at}", "sortable": True}
        | {"align": "right" if part.schema[name].is_numeric() else "left"}
        for at, name in enumerate(names)
    ]
    pictured = set(part.join(drawable(table.snapshot), on=SLIDE, how="semi").select(SLIDE).rows())
    cells = []
    for row in part.iter_rows(named=True):
        ids = {"cohort": row["cohort"], "slide": row["slide_id"]}
        thumbnail = address("thumbnail", **ids) if tuple(ids.values()) in pictured else None
        texts = {f"cell{at}": _cell(row[name]) for at, name in enumerate(names)}
        cells.append({"link": address("slide", **ids), "thumbnail": thumbnail, **texts})
    patients = rows.select(pl.struct("cohort", "patient_id").n_unique()).item()
    code = as_python(table, choice), as_sql(table, choice)
    return Shown(columns, cells, number, len(rows), patients, table.labels(choice.cohort), *code)


def _cell(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
    return text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}…"
