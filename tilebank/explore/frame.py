"""What surrounds every page: the menu, progress, errors, its address, and the command that gives the same."""

import asyncio
import math
import shlex
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

from nicegui import ui
from starlette.requests import Request
from starlette.responses import Response

from tilebank.errors import InputError, TilebankError
from tilebank.explore.state import Explorer

Result = TypeVar("Result")
Build = Callable[["View"], Awaitable[None]]
Serve = Callable[[Explorer, Request], Response]

BUG = "Something went wrong in tilebank itself. The terminal that runs the explorer has the details."


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    build: Build
    in_menu: bool


PAGES: dict[str, Page] = {}
PICTURES: dict[str, Serve] = {}


def page(name: str, title: str, in_menu: bool = True) -> Callable[[Build], Build]:
    """Register a page. It is built once the browser has connected, so it can show progress."""

    def register(build: Build) -> Build:
        PAGES[name] = Page(name, title, build, in_menu)
        return build

    return register


def picture(path: str) -> Callable[[Serve], Serve]:
    """Register a route, such as `pictures/{z:int}`. It runs in a thread, and a TilebankError is its 404."""

    def register(serve: Serve) -> Serve:
        PICTURES[path] = serve
        return serve

    return register


def address(name: str, /, **state: object) -> str:
    """The address of a page or a picture, relative to any page. None and empty text are left out."""
    query = urlencode({key: value for key, value in state.items() if value is not None and value != ""})
    return f"./{name}?{query}" if query else f"./{name}"


def sentence(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"A file could not be read or written ({error}). Check its permissions and the free space."
    return str(error) if isinstance(error, TilebankError) else BUG


async def in_thread(work: Callable[[], Result]) -> Result:
    """Run `work` off the event loop, in a thread that cannot keep the process from ending."""
    done: Future[Result] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)
        except BaseException as panic:  # from Rust
            done.set_exception(RuntimeError(panic))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(done)


class View:
    """One page, open in one tab."""

    def __init__(self, explorer: Explorer, shown: Page, query: Mapping[str, str]) -> None:
        self.explorer, self.query, self._page = explorer, dict(query), shown
        self.client = ui.context.client
        self.erasures = explorer.erasures
        self._working: list[str] = []
        self._draw_header()
        with ui.element("div").classes("problem").props("role=alert") as self._problem:
            self._problem_text = ui.label()
            ui.button(icon="close", on_click=self.clear_problem).props('flat round dense aria-label="Dismiss"')
        self.clear_problem()
        self.body = ui.element("main")

    def number(self, name: str, default: float | None = None) -> float | None:
        """A finite number in the address."""
        if name not in self.query:
            return default
        try:
            if math.isfinite(value := float(self.query[name])):
                return value
        except ValueError:
            pass
        raise InputError(f"The address gives {name} as {self.query[name]!r}. It must be a number.")

    def remember(self, **state: object) -> None:
        """Put these into the address, beside what is there. None takes one out."""
        merged = {**self.query, **state}
        self.query = {name: str(value) for name, value in merged.items() if value is not None and value != ""}
        with self.client:
            ui.navigate.history.replace(address(self._page.name, **self.query))

    def same_as(self, command: Sequence[object] | None = None, python: str | None = None) -> None:
        """Say what gives the same result: the words after `tilebank`, and Python that has `store`."""
        opening = f"import tilebank\n\nstore = tilebank.open({self.explorer.bank.location!r})\n"
        self._command.text = shlex.join(["tilebank", *map(str, command)]) if command else ""
        self._python.text = opening + python if python else ""
        self._code_button.set_visibility(bool(command or python))

    async def work(self, doing: str, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
        """Call a function off the event loop, and show what it is `doing` if that takes a while."""
        self._working.append(doing)
        self._show_progress()
        try:
            result = await in_thread(lambda: function(*arguments, **keywords))
        finally:
            self._working.remove(doing)
            if not self.client.is_deleted:
                self._show_progress()
        if self.client.is_deleted or self.erasures != self.explorer.erasures:
            raise asyncio.CancelledError  # nobody is looking, or the result may hold a forgotten patient
        return result

    def show_problem(self, error: BaseException) -> None:
        self._problem_text.text = sentence(error)
        self._problem.set_visibility(True)

    def clear_problem(self) -> None:
        self._problem.set_visibility(False)

    def _show_progress(self) -> None:
        self._progress.set_visibility(bool(self._working))
        self._doing.text = f"{self._working[-1]}…" if self._working else ""

    def _draw_header(self) -> None:
        bank = self.explorer.bank
        with ui.element("header").classes("bar"):
            ui.link("tilebank", address("")).classes("brand")
            with ui.element("nav"):
                for each in sorted(PAGES.values(), key=lambda each: each.name):
                    if each.in_menu:
                        link = ui.link(each.title, address(each.name))
                        link.props("aria-current=page" if each is self._page else "")
            mode = "editing" if self.explorer.edit else "read-only"
            ui.label(f"{bank.location.rpartition('/')[2]} · {mode}").classes("where soft")
            with ui.element("div").classes("progress").props("role=status") as self._progress:
                ui.spinner(size="1.1em")
                self._doing = ui.label()
            self._show_progress()
            with (
                ui.button("Code", icon="code").props("flat no-caps") as self._code_button,
                ui.menu().classes("same"),
            ):
                self._command = _copyable("The same on the command line")
                self._python = _copyable("The same in Python")
            self._code_button.set_visibility(False)
            _copies(ui.button("Copy link", icon="link").props("flat no-caps"), "location.href")


def _copyable(title: str) -> ui.label:
    """A piece of code under a title. It is hidden while it is empty."""
    with ui.element("section"):
        ui.label(title).classes("soft")
        button = ui.button(icon="content_copy").props('flat round dense size=sm aria-label="Copy"')
        code = ui.label().classes("code")
    _copies(button, f"document.getElementById('{code.html_id}').textContent")
    return code


def _copies(button: ui.button, text: str) -> None:
    """Make a button copy the value of a JavaScript expression. Safari allows that only within the click itself."""
    copy = f"() => navigator.clipboard.writeText({text}).then(() => emit())"
    button.on("click", lambda: ui.notify("Copied.", timeout=1200), js_handler=copy)
