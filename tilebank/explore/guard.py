"""What every request passes first: the token, the Host and the Origin. It also sets each response's headers.

The token is the first part of every path. A cookie would not do, since browsers send it to each port of a host, and
on a cluster's login node those belong to other people.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, since ssh may forward ours to another.
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
# Vue compiles its templates in the browser, and NiceGUI starts from an inline script.
POLICY = (
    "default-src 'none'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; font-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
NO_PAGE = "The explorer has no such page."
PATH_OF_FILE = re.compile(
    r"\.\.|//|\x00|[^/]{200}"
)  # NiceGUI would take these to the file system, to refuse them there
FRAMEWORK_FILES = "/_nicegui/"  # these hold nothing of the store, so a browser may keep them


class Guard:
    """Serves `app` under `/TOKEN/`, and refuses everything else."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.token = app, secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        root = f"/{self.token}"
        refusal = self._refusal(scope)
        is_static = not refusal and scope["path"].startswith(root + FRAMEWORK_FILES)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS | ({} if is_static else {"Cache-Control": "no-store"}))
            await send(message)

        if not refusal:
            headers = [(name, value) for name, value in scope["headers"] if not name.startswith(b"x-forwarded-")]
            await self.app({**scope, "root_path": root, "headers": headers}, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse(refusal, 403)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = ",".join(headers.getlist("host")).lower()
        if not LOOPBACK.fullmatch(host):
            return "The explorer answers only at 127.0.0.1 or localhost. From another machine, forward its port by ssh."
        if any(origin.lower() != f"http://{host}" for origin in headers.getlist("origin")):
            return "The explorer answers only its own pages."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            return "This address lacks the token. Open the one that `tilebank explore` printed; each start has its own."
        return NO_PAGE if PATH_OF_FILE.search(scope["path"]) else None
