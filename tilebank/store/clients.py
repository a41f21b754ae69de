"""The Arrow and Lance clients that reach a store. One for S3 costs more to make than ten requests, so each is kept.

They take credentials from the environment by themselves, and are never pickled.
"""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from tilebank.errors import UnreachableError
from tilebank.store.s3_settings import s3_settings

if TYPE_CHECKING:
    from lance import LanceDataset, Session
    from lance.file import LanceFileSession

T = TypeVar("T")
CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SETTINGS = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", *CREDENTIALS)


def is_remote(uri: str) -> bool:
    return uri.startswith("s3://")


def endpoint() -> str:
    """The address of the S3 server, or "" for AWS itself."""
    return s3_settings().endpoint


def lance_options() -> dict[str, str]:
    """Lance syncs nothing unless asked."""
    plain_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return {"local_fsync": "true"} | ({"allow_http": "true"} if plain_http else {})


def without_credentials(message: str) -> str:
    """A server's refusal may quote the request."""
    for name in CREDENTIALS:
        if len(secret := os.environ.get(name, "")) >= 8:
            message = message.replace(secret, f"<{name}>")
    return message


def cause(error: BaseException) -> str:
    """The system's own words, or else the error without the places in Lance's source."""
    if found := re.search(r"\(os error (\d+)\)|^\[Errno (\d+)\]", str(error)):
        return os.strerror(int(found[1] or found[2]))
    return without_credentials(str(error).split(", /")[0].split(", location:")[0])


def require_reachable(root: str, error: BaseException) -> None:
    """Raise if a client's error means that the server is down. The client has retried, so its caller must not."""
    if is_remote(root) and re.search("NETWORK_CONNECTION|error sending request", str(error)):
        raise UnreachableError(f"The server of {root} does not answer ({cause(error)}). Try again later.") from None


def _kept(make: Callable[..., T]) -> Callable[..., T]:
    """Until the settings change. A forked child must not share its parent's connections."""
    cached = lru_cache(32)(lambda _, *arguments: make(*arguments))
    return lambda *arguments: cached((os.getpid(), *map(os.environ.get, SETTINGS)), *arguments)


def filesystem(uri: str) -> tuple[Any, str]:
    """The Arrow file system of a URI, and the path within it."""
    from pyarrow.fs import LocalFileSystem

    return (_s3(), uri.removeprefix("s3://")) if is_remote(uri) else (LocalFileSystem(), uri)


@_kept
def _s3() -> Any:
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    return S3FileSystem(
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
        region=os.environ.get("AWS_REGION", os.environ.get("AWS_DEFAULT_REGION", "us-east-1")),
        retry_strategy=AwsStandardS3RetryStrategy(8),
        allow_delayed_open=True,  # a small file takes one request, not three
    )


@_kept
def lance_files(root: str) -> "LanceFileSession":
    """Reads and writes single Lance files, by their paths below `root`."""
    from lance.file import LanceFileSession

    return LanceFileSession(root, lance_options())


def open_uncached(uri: str) -> "LanceDataset":
    """A table that may be deleted and written anew under the same names."""
    import lance

    return lance.dataset(uri, storage_options=lance_options(), session=_session())


@_kept
def _session() -> "Session":
    import lance

    return lance.Session(0, 0)
