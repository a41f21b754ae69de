"""Telling what is wrong with an S3 server from what is wrong with a store. The clients say it only in words."""

import os
import re
import sys
import time
from contextlib import suppress

from tilebank.errors import InputError, UnreachableError
from tilebank.store.io.s3_settings import KEYS, s3_settings

# Arrow's words, then Lance's. 501 and 507 are no outage: the server lacks a feature, or space.
_STATUS = r"(?:HTTP status|status code:) "
OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    rf"|{_STATUS}(408|429|5(?!01|07)\d\d)|HTTP error: |error sending request|<Code>(InternalError|RequestTimeout)<"
)
NO_BUCKET = re.compile("AWS Error NO_SUCH_BUCKET|<Code>NoSuchBucket<")
WRONG_REGION = re.compile(rf"{_STATUS}301|Received redirect without|AuthorizationHeaderMalformed|configured region is")
WRONG_KEYS = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|REQUEST_TIME_TOO_SKEWED)"
    rf"|{_STATUS}40[13]|(<Code>|ExceptionName: )(Expired|Invalid)Token|Failed to get AWS credentials"
)
REMEMBERED_SECONDS = 10

_last_outage: dict[str, float] = {}  # by endpoint


def without_credentials(message: str) -> str:
    """A message with any S3 key replaced by its name, as a server's refusal may quote the request."""
    secrets = [(name, os.environ.get(name, "")) for name in KEYS]
    with suppress(InputError):
        secrets += zip(KEYS, s3_settings().keys, strict=False)
    for name, secret in secrets:
        if len(secret) >= 8:
            message = message.replace(secret, f"<{name}>")
    return message


def cause(error: BaseException) -> str:
    """An error's cause: the system's own words, or else its text without the places in Lance's source."""
    if found := re.search(r"\(os error (\d+)\)|^\[Errno (\d+)\]", str(error)):
        return os.strerror(int(found[1] or found[2]))
    return without_credentials(str(error).split(", /")[0].split(", location:")[0])


def is_outage(error: BaseException) -> bool:
    return bool(OUTAGE.search(str(error)))


def was_just_down() -> bool:
    """Whether an outage was seen a moment ago, or the caller is cleaning up after one that Lance has just raised."""
    if isinstance(error := sys.exc_info()[1], OSError | ValueError | RuntimeError) and is_outage(error):
        return True
    recent = [
        endpoint for endpoint, when in _last_outage.copy().items() if time.monotonic() - when < REMEMBERED_SECONDS
    ]
    return bool(recent) and s3_settings().endpoint in recent


def server_fault(uri: str, error: BaseException) -> UnreachableError | None:
    """What to raise for an outage, a missing bucket, a wrong region or wrong keys."""
    text = str(error)
    if is_outage(error):
        _last_outage[s3_settings().endpoint] = time.monotonic()
        return UnreachableError(
            f"{_server(uri)} does not answer, or is overloaded ({_reason(error)}). This is an outage of the "
            "server or the network, and says nothing about the store. Try again later, or check the address."
        )
    if NO_BUCKET.search(text):
        return no_bucket(uri)
    if WRONG_REGION.search(text):
        return UnreachableError(
            f"{_server(uri)} does not keep that bucket in the region {s3_settings().region} ({_reason(error)}). "
            "Set AWS_REGION to the bucket's."
        )
    if WRONG_KEYS.search(text):
        return UnreachableError(
            f"{_server(uri)} refuses the credentials ({_reason(error)}). Check AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and their permissions."
        )
    return None


def no_bucket(uri: str) -> UnreachableError:
    return UnreachableError(
        f"{_server(uri)} has no such bucket. Check its name and AWS_ENDPOINT_URL, or create the bucket."
    )


def refusal(uri: str, error: BaseException) -> UnreachableError:
    """The error for a request that the server refuses, for a reason that tilebank does not know."""
    return UnreachableError(f"{_server(uri)} refuses a request ({_reason(error)}). Check the bucket's settings.")


def bucket_of(uri: str) -> str:
    return uri.removeprefix("s3://").partition("/")[0]


def _server(uri: str) -> str:
    address = re.sub("//[^/]*@", "//", s3_settings().endpoint)  # without a password
    return "The S3 server" + (f" of s3://{bucket_of(uri)}" if uri else "") + (f" at {address}" if address else "")


def _reason(error: BaseException) -> str:
    """The server's or the network's own words for an error, without the request that led to them."""
    words = re.split(r" operation: |status code: |HTTP error: |S3 error: ", cause(error))[-1]
    words = " ".join(re.sub(r"<\?xml.*?>|</?[A-Z][a-z]\w*>", " ", words).split())[:300]
    kind = re.search(r"AWS Error (.*?) during", str(error))
    return (f"{kind[1]}: {words}" if kind else words).rstrip(".: ")
