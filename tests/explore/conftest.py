import shutil
from contextlib import ExitStack

import pytest

from tests.explore.serving import LAPTOP, Served, chromium


@pytest.fixture(scope="module")
def serve():
    """Start `tilebank explore` with these arguments. It runs until the module's last test, and must print no bug."""
    with ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(Served(*arguments, **settings))


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with chromium() as context:
        yield context


@pytest.fixture
def visit(browser):
    """Open an explorer's page in a tab. It may ask no other host, and must raise no error."""
    tabs, faults = [], []

    def visit(served, page="", size=LAPTOP, **state):
        tabs.append(tab := browser.new_page())
        tab.set_viewport_size(size)
        own = (served.address, "data:", "blob:")
        tab.on("pageerror", faults.append)
        tab.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        tab.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        tab.goto(served.url(page, **state))
        return tab

    yield visit
    for tab in tabs:
        tab.close()
    assert not faults
