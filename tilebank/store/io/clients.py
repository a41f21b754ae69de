"""The Arrow and Lance clients that reach a store. One for S3 costs more to make than ten requests, so each is kept.

On S3 they ride out brief trouble, wait for a slow transfer, and raise UnreachableError within a minute of an outage.
"""

import errno
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import IO, TYPE_CHECKING, Any, Self, TypeVar, cast

from tilebank.errors import InputError
from tilebank.store.io import outages
from tilebank.store.io.outages import cause as cause
from tilebank.store.io.outages import without_credentials as without_credentials
from tilebank.store.io.s3_settings import KEYS, s3_settings

if TYPE_CHECKING:
    from lance import LanceDataset, Session
    from lance.file import LanceFileSession

T = TypeVar("T")
# In seconds. Lance makes a failed read four times over, so unless it is `watched`, four silences must fit in a minute.
SILENCE = 10  # a request that gets no byte for so long has failed
PATIENCE = 20  # failed requests are repeated for so long
GLANCE = 3  # the silence allowed to a server that was just down, and the time between looks at a busy one
UPLOAD = 600  # for a part of 5 MB, since Lance takes the time spent in sending for silence
LARGE_BYTES = 1 << 20
PART_BYTES = 10 << 20  # of an upload, as Arrow cuts them
HELD_BYTES = 64 << 20  # of an upload that comes in blocks; more go to a temporary file


def is_remote(uri: str) -> bool:
    return uri.startswith("s3://")


def endpoint() -> str:
    """The address of the S3 server, or "" for AWS itself."""
    return s3_settings().endpoint


def require_reachable(root: str, error: BaseException) -> None:
    """Raise if a client's error is the server's fault or the keys'. The client has retried, so its caller must not."""
    if is_remote(root) and (fault := outages.server_fault(root, error)):
        raise fault from None


def lance_options(root: str | None = None, *, uploads: bool = False) -> dict[str, str]:
    """Lance's settings for the store at `root`, or for any store. Calls that use `uploads` must be `watched`.

    They hold no keys, since a table pickles its options. Lance then finds the same ones by itself.
    """
    options = {"local_fsync": "true"}  # Lance syncs nothing unless asked
    if root and not is_remote(root):
        return options
    try:
        settings = s3_settings()
    except InputError:
        if root:
            raise
        return options  # the store is local: one on S3 would not have opened
    options.update(
        aws_region=settings.region,
        timeout="24h",
        connect_timeout=f"{SILENCE}s",
        read_timeout=f"{UPLOAD if uploads else SILENCE}s",
        client_retry_timeout=str(PATIENCE if uploads else SILENCE - 1),
        client_max_retries="100",
        lance_aimd_max_retries="0",
    )
    if settings.endpoint:
        options["aws_endpoint"] = options["aws_endpoint_url_s3"] = settings.endpoint
        options["allow_http"] = str(settings.endpoint.startswith("http://")).lower()
    return options


def _with_keys(root: str, uploads: bool = False) -> dict[str, str]:
    """`lance_options` with the keys, for clients that users never hold.

    That spares each a search, and a renewed key makes a new client.
    """
    keys = filter(None, s3_settings().keys if is_remote(root) else ())
    return lance_options(root, uploads=uploads) | dict(zip(map(str.lower, KEYS), keys, strict=False))


def filesystem(uri: str) -> tuple[Any, str]:
    """The Arrow file system of a URI, and the path within it. S3's is a stand-in, with the same methods."""
    from pyarrow.fs import LocalFileSystem

    if is_remote(uri):
        return _bucket(f"s3://{outages.bucket_of(uri)}"), uri.removeprefix("s3://")
    return LocalFileSystem(), uri


def lance_files(root: str) -> "LanceFileSession":
    """A session that reads and writes single Lance files, by their paths below `root`."""
    return cast("LanceFileSession", _LanceFiles(root)) if is_remote(root) else _local_files(root, os.getpid())


def open_uncached(uri: str) -> "LanceDataset":
    """Open a Lance table without caches, as it may be deleted and written anew under the same names."""
    import lance

    return watched(uri, partial(lance.dataset, uri, storage_options=_with_keys(uri), session=_session(os.getpid())))


def watched(uri: str, call: Callable[[], T]) -> T:
    """Make a call to Lance, and wait for it as long as the server answers other requests."""
    if not is_remote(uri):
        return call()
    from concurrent.futures import Future, wait

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    def result() -> T:
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:  # the interpreter is ending
            work()
        while not wait([future], GLANCE).done:
            _with_retries(uri, lambda: future.done() or _ping(uri, SILENCE))
        return future.result()

    future: Future[T] = Future()
    return _without_retries(uri, result)


def _without_retries(uri: str, call: Callable[[], T]) -> T:
    """Make a call that retries by itself. Clean-ups follow an outage, and must not each wait for it again."""
    try:
        if outages.was_just_down():
            _ping(uri, GLANCE)
        return call()
    except (OSError, ValueError, RuntimeError) as error:
        require_reachable(uri, error)
        if "AWS Error NO_SUCH_KEY" in str(error) or "AWS Error RESOURCE_NOT_FOUND" in str(error):  # deleted while open
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        if "AWS Error" in str(error) and not isinstance(error, FileNotFoundError):
            raise outages.refusal(uri, error) from None
        raise


def _with_retries(uri: str, call: Callable[[], T]) -> T:
    """Make a call to Arrow, and repeat it through an outage for `PATIENCE` seconds.

    Arrow's own retries go by number, so they last too long or too short.
    """

    def repeat() -> T:
        began = time.monotonic()
        deadline = None
        nap = 0.05
        while True:
            try:
                return call()
            except OSError as error:
                # The trouble began with the call, unless that was a long transfer.
                deadline = deadline or max(began, time.monotonic() - SILENCE) + PATIENCE
                if not outages.is_outage(error) or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(nap / 2, nap))
            nap = min(2 * nap, 2)

    return _without_retries(uri, repeat)


def _ping(uri: str, silence: float) -> Any:
    """Ask for the bucket. Returns None if the keys may not, since that is an answer too."""
    try:
        return _arrow(silence).get_file_info(outages.bucket_of(uri))
    except OSError as error:
        if outages.is_outage(error):
            raise
        return None


class _Guarded:
    """A client, stream, reader or writer on S3, whose every call goes through `guard`."""

    def __init__(self, inner: Any, guard: Callable[[Callable[[], Any]], Any]) -> None:
        self._inner = inner
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return partial(self._call, found) if callable(found) else found

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = self._guard(partial(method, *arguments, **options))
        makes_requests = type(result).__name__ in ("NativeFile", "LanceFileReader", "ReaderResults")
        return _Guarded(result, self._guard) if makes_requests else result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # a failed writer may still be busy, and has nothing worth finishing
            self.close()


class _LanceFiles(_Guarded):
    """Lance's file session on S3, with every call `watched`."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._guard = partial(watched, root)

    @property
    def _inner(self) -> Any:
        return _remote_files(self._root, False)

    def open_writer(self, *arguments: Any, **options: Any) -> Any:
        writer = _remote_files(self._root, True).open_writer(*arguments, **options)  # which makes no request yet
        return _Guarded(writer, self._guard)


class _Bucket(_Guarded):
    """Arrow's file system on S3. Arrow takes a missing bucket for an empty one, so that is asked apart."""

    def __init__(self, uri: str) -> None:
        super().__init__(_arrow(SILENCE), partial(_with_retries, uri))
        self._uri = uri
        self._exists = False

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            result = super()._call(method, *arguments, **options)
        except FileNotFoundError:
            self._require_bucket()
            raise
        if not self._exists and not (isinstance(result, list) and any(entry.type for entry in result)):
            self._require_bucket()
        self._exists = True
        return result

    def _require_bucket(self) -> None:
        from pyarrow.fs import FileType

        found = self._guard(partial(_ping, self._uri, SILENCE))
        if found is not None and found.type == FileType.NotFound:
            raise outages.no_bucket(self._uri)

    def open_output_stream(self, path: str, compression: None = None) -> "_Upload":
        return _Upload(f"s3://{path}")


class _Upload:
    """A file that is sent when it is whole, since Arrow would finish an upload that was abandoned.

    Lance sends it, and can repeat a part or wait for a slow one. A large file first gets one try by Arrow, which takes
    far less processor time.
    """

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._closed = False
        self._spool: IO[bytes] | None = None  # the start of a long file
        self._held: list[Any] = []  # and the rest

    def write(self, block: Any) -> None:
        """Add a block to the file. It must not change afterwards."""
        if sum(map(len, self._held)) >= HELD_BYTES:
            self._spill()
        self._held.append(block)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            watched(self._uri, self._send)  # in a thread, so that no interruption leaves half a file

    def _spill(self) -> IO[bytes]:
        """Move the blocks in memory to the temporary file, and return that."""
        import tempfile

        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
        self._spool.seek(0, os.SEEK_END)
        self._spool.writelines(self._held)
        self._spool.flush()
        self._held.clear()
        return self._spool

    def _parts(self) -> Iterator[Any]:
        if self._spool:
            self._spool.seek(0)
            yield from iter(partial(self._spool.read, PART_BYTES), b"")
        for block in self._held:
            yield from (memoryview(block)[start : start + PART_BYTES] for start in range(0, len(block), PART_BYTES))

    def _send(self) -> None:
        try:
            large = self._spool or sum(map(len, self._held)) >= LARGE_BYTES
            if not (large and self._sent_by_arrow()):
                folder, _, name = self._uri.rpartition("/")
                spool = self._spill()
                spool.seek(0)
                _remote_files(folder, True).upload_file(f"/dev/fd/{spool.fileno()}", name)
        finally:
            self._discard()  # by the thread that reads the spool, or its number could become another file's

    def _sent_by_arrow(self) -> bool:
        try:
            with _arrow(SILENCE).open_output_stream(self._uri.removeprefix("s3://"), compression=None) as stream:
                for part in self._parts():
                    stream.write(part)
                    stream.flush()  # or an outage would be waited for once for every part
        except OSError:
            return False
        return True

    def _discard(self) -> None:
        self._held.clear()
        if self._spool:
            self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._discard()
        else:
            self.close()


def _cached_client(make: Callable[..., T]) -> Callable[..., T]:
    """Cache a client for each process, until the S3 settings change.

    A forked child must not share its parent's connections.
    """
    cached = lru_cache(32)(lambda _, *arguments: make(*arguments))
    return lambda *arguments: cached((os.getpid(), s3_settings()), *arguments)


_bucket = _cached_client(_Bucket)


@_cached_client
def _arrow(silence: float) -> Any:
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    settings = s3_settings()
    return S3FileSystem(
        **dict(zip(("access_key", "secret_key", "session_token"), filter(None, settings.keys), strict=False)),
        endpoint_override=settings.endpoint or None,
        region=settings.region,
        connect_timeout=silence,
        request_timeout=silence,
        retry_strategy=AwsStandardS3RetryStrategy(1),
        allow_delayed_open=True,  # a file of one part takes one request, not three
    )


@_cached_client
def _remote_files(root: str, uploads: bool) -> "LanceFileSession":
    from lance.file import LanceFileSession

    return LanceFileSession(root, _with_keys(root, uploads))


@lru_cache(32)
def _local_files(root: str, process: int) -> "LanceFileSession":
    from lance.file import LanceFileSession

    return LanceFileSession(root, lance_options(root))


@lru_cache(1)
def _session(process: int) -> "Session":
    import lance

    return lance.Session(0, 0)
