"""An explorer in a process of its own, for tests and benchmarks."""

import http.client
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

LAPTOP, TABLET = {"width": 1366, "height": 768}, {"width": 820, "height": 1100}
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """A headless browser's context, whose tabs share the framework's compiled scripts."""
    from playwright.sync_api import sync_playwright

    settings = {"executable_path": shutil.which("chromium"), "args": LOOPBACK_ONLY}
    with sync_playwright() as driver, driver.chromium.launch(**settings) as browser:
        yield browser.new_context(viewport=LAPTOP)


class Served:
    """`tilebank explore`, from its printed address until Ctrl-C."""

    def __init__(self, *arguments, **settings):
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [sys.executable, "-m", "tilebank", "explore", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._stderr, text=True, **settings)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.said
        self.port, self.root = urlsplit(self.address).port, urlsplit(self.address).path

    @property
    def said(self):
        self._stderr.seek(0)
        return self._stderr.read()

    def url(self, page="", /, **state):
        return self.address + page + (f"?{urlencode(state)}" if state else "")

    def get(self, path="", headers=None, method="GET"):
        """The response, with its `body`. A path that starts with a slash is sent as it is, without the token."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        target = path if path.startswith("/") else self.root + path.removeprefix("./")
        connection.request(method, target, headers=headers or {})
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=30)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.stop()
        with self._stderr:
            assert "Traceback" not in self.said, self.said
