"""The web application: the registered pages and pictures behind the guard, on a loopback socket."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import app, ui
from nicegui.logging import log as framework_log
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tilebank.errors import InputError, TilebankError
from tilebank.explore import frame
from tilebank.explore.guard import NO_PAGE, Guard
from tilebank.explore.state import Explorer

HERE = Path(__file__).parent
HOST = "127.0.0.1"
WATCH_SECONDS = 1.0
ICON = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9"><path fill="#005a8f" d="{}"/></svg>'.format(
    "M0 0h4v4H0zM5 0h4v4H5zM0 5h4v4H0z"
)

_one_at_a_time = threading.Lock()  # NiceGUI's state is global
_views: set[frame.View] = set()


def serve(explorer: Explorer, port: int, announce: Callable[[str], object]) -> None:
    """Serve until Ctrl-C. `announce` gets the address once it answers."""
    if not _one_at_a_time.acquire(blocking=False):
        raise InputError("This process already runs an explorer. Stop it, or run `tilebank explore` beside it.")
    try:
        with _listening(port) as listener, suppress(KeyboardInterrupt):
            _serve(explorer, listener, announce)
    finally:
        explorer.close()
        _one_at_a_time.release()


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {cause}. Give another --port, or leave it out.") from None


def _serve(explorer: Explorer, listener: socket.socket, announce: Callable[[str], object]) -> None:
    guard = Guard(_application())
    app.state.explorer = explorer
    # The access log would hold the token and slide ids.
    config = uvicorn.Config(
        guard, log_config=None, access_log=False, proxy_headers=False, server_header=False, timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    # In a thread of its own it leaves the signals to us, and runs beside a notebook's event loop.
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        if server.started:
            announce(f"http://{HOST}:{listener.getsockname()[1]}/{guard.token}/")
        while thread.is_alive():
            time.sleep(0.2)
        raise RuntimeError("the explorer's server has ended")
    finally:
        server.should_exit = True
        thread.join(2)
        app.state.explorer = None


@cache
def _application() -> FastAPI:
    """Each folder's `page.py` registers its pages and pictures, and every style sheet is on every page."""
    for path in sorted(HERE.glob("*/page.py")):
        import_module(f"{__package__}.{path.parent.name}.page")
    # A program that collects traces must not get the token and slide ids with them.
    outer = FastAPI(openapi_url=None, telemetry={"auto_configure": False, "exclude": lambda _: True})
    for route, serve_picture in frame.PICTURES.items():  # outside NiceGUI, whose middleware takes longer than a picture
        outer.add_route(f"/{route}", partial(_picture, serve_picture))
    for page in frame.PAGES.values():
        _add_page(page)
    for sheet in [HERE / "theme.css", *sorted(HERE.glob("*/*.css"))]:
        ui.add_head_html(f"<style>{sheet.read_text()}</style>", shared=True)
    app.colors(primary="#005a8f", negative="#a3251b")
    app.add_exception_handler(404, lambda *_: PlainTextResponse(NO_PAGE, 404))
    app.on_startup(_watch)
    framework_log.addFilter(_is_bug)
    ui.run_with(
        outer,
        title="tilebank",
        favicon=ICON,
        language="en-US",
        tailwind=False,
        gzip_middleware_factory=None,
        reconnect_timeout=20,
        show_welcome_message=False,
    )
    return outer


def _is_bug(record: logging.LogRecord) -> bool:
    """What the user can act on is shown on the page, and needs no traceback."""
    return not isinstance(record.msg, TilebankError)


def _picture(serve_picture: frame.Serve, request: Request) -> Response:
    explorer: Explorer = app.state.explorer
    try:
        if not explorer.snapshot.folder.remote:  # on S3 the watch alone looks
            explorer.heed_erasures()
        return serve_picture(explorer, request)
    except (TilebankError, OSError) as error:
        return PlainTextResponse(frame.sentence(error), 404)


def _add_page(page: frame.Page) -> None:
    @ui.page(f"/{page.name}", title=f"{page.title} · tilebank")
    async def show(request: Request) -> None:
        explorer: Explorer = app.state.explorer
        view = frame.View(explorer, page, request.query_params)
        ui.on_exception(view.show_problem)
        await view.client.connected()
        if view.client.is_deleted:
            return
        try:
            await frame.in_thread(explorer.refresh)
            view.erasures = explorer.erasures
            _views.add(view)
            view.client.on_delete(lambda: _views.discard(view))
            with view.body:
                await page.build(view)
        except Exception as error:
            app.handle_exception(error)


async def _watch() -> None:
    """Empty and leave every page that was built before someone was forgotten. Even its address may name them."""
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        explorer: Explorer = app.state.explorer
        try:
            await frame.in_thread(explorer.heed_erasures)
        except Exception as error:  # the watch must go on
            if not isinstance(error, TilebankError | OSError):
                framework_log.exception(error)
            for view in _views:
                view.show_problem(error)
        for view in [view for view in _views if view.erasures != explorer.erasures]:
            _views.discard(view)
            view.body.clear()
            view.client.run_javascript(f"location.replace('{frame.address('', erased=1)}')")
