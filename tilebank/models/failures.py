"""Why a request for weights failed, and trying it again where that can help."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.error import HTTPError

from tilebank.output.progress import log

WAITS_S = (1, 2, 4, 8)  # between tries, unless the server asks for longer
MAX_WAITED_S = 330  # in all; the hub counts requests in windows of five minutes
# By name, since huggingface_hub's releases differ in their HTTP client. A connection that was never made is not
# among them, so that a node with no network fails at once.
DROPPED = {"ReadError", "WriteError", "ReadTimeout", "RemoteProtocolError", "IncompleteRead", "ConnectionResetError"}
Result = TypeVar("Result")


@dataclass(frozen=True)
class Failure:
    """Why a request failed, and whether to try it again."""

    cause: str  # in the server's own words, where it gave any
    status: int | None = None
    is_transient: bool = False  # a later try may succeed
    wait_s: float = 0  # that the server asks for
    has_reason: bool = False
    gated: bool = False  # the hub says so


class ServerBusy(Exception):
    """A server's answer that it cannot serve now."""

    def __init__(self, response: Any) -> None:
        self.response = response


def with_retries(request: Callable[[], Result]) -> Result:
    """Call `request`, and call it again after a 408, 429 or 5xx, or a dropped connection."""
    waited = 0.0
    for least in WAITS_S:
        try:
            return request()
        except Exception as error:
            failure = diagnose(error)
            wait = max(least, failure.wait_s)
            if not failure.is_transient or waited + wait > MAX_WAITED_S:
                raise
        log.info(f"A request for weights failed ({failure.cause}). Trying again in {wait:.0f} s.")
        time.sleep(wait)
        waited += wait
    return request()


@contextmanager
def without_hub_retries() -> Iterator[None]:
    """Raise `ServerBusy` ahead of huggingface_hub's own retries, which wait for as long as a server asks."""
    from huggingface_hub import get_session

    def stop_if_busy(response: Any) -> None:
        if _is_transient(response.status_code):
            raise ServerBusy(response)

    hooks = get_session().event_hooks["response"]
    hooks.append(stop_if_busy)
    try:
        yield
    finally:
        hooks.remove(stop_if_busy)


def with_reason(refusal: Any, timeout_s: float) -> Exception:
    """The hub's refusal of a HEAD, or of the same request as a GET: mirrors give their reason only in a body."""
    from huggingface_hub import errors, get_session
    from huggingface_hub.utils import hf_raise_for_status

    failure = diagnose(refusal)
    request = refusal.response.request
    if not (failure.has_reason or failure.is_transient or failure.gated):
        try:
            with get_session().stream("GET", request.url, headers=request.headers, timeout=timeout_s) as response:
                if response.status_code == failure.status:
                    hf_raise_for_status(response)
        except Exception as error:
            return error if isinstance(error, errors.HfHubHTTPError) else refusal
    return refusal


def diagnose(error: BaseException) -> Failure:
    """The failure behind an error. HTTP clients wrap a server's answer, or a socket's error, in their own."""
    chain = [error]
    while (inner := chain[-1].__cause__) and inner not in chain:
        chain.append(inner)
    for link in chain:
        if isinstance(link, HTTPError):
            return _answer(link.code, link.headers, "")
        if (response := getattr(link, "response", None)) is not None:
            return _answer(response.status_code, response.headers, getattr(link, "server_message", None) or "")
    for link in chain:
        inner = getattr(link, "reason", link)  # where urllib keeps a socket's error
        if DROPPED & {kind.__name__ for each in (link, inner) for kind in type(each).__mro__}:
            return Failure(f"the connection was dropped: {_printable(str(link))}".removesuffix(": "), is_transient=True)
    return Failure(_printable(str(error).partition("\n")[0]) or type(error).__name__)


def _is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _answer(status: int, headers: Any, message: str) -> Failure:
    reason = _printable(message or headers.get("X-Error-Message", ""))
    return Failure(
        f"HTTP {status}: {reason}" if reason else f"HTTP {status}",
        status,
        is_transient=_is_transient(status),
        wait_s=_asked_wait(headers),
        has_reason=bool(reason),
        gated=headers.get("X-Error-Code") == "GatedRepo",
    )


def _asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks to wait, from Retry-After or from the hub's RateLimit once none remain."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0


def _printable(text: str) -> str:
    """A text as one short line, without the user's token, which a server or a client may echo."""
    from huggingface_hub import get_token

    with suppress(Exception):  # getting a token may be what failed
        if token := get_token():
            text = text.replace(token, "***")
    text = re.sub(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{20,}", "***", text)
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()[:300].rstrip(".")
