"""The first page."""

from nicegui import ui

from tilebank.explore.frame import View, page
from tilebank.store.maintain.status import status


@page("", "Store")
async def store_page(view: View) -> None:
    ui.label((await view.work("Reading the store", status, view.explorer.bank)).headline).classes("q-pa-md")
    view.same_as(["status", view.explorer.bank.location], "store.status()")
