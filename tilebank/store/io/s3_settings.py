"""The S3 server, region and keys, looked up in the AWS clients' own order: the environment, then the profile.

Left alone, Lance and Arrow each read another part of these, and could take one store for two.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from tilebank.errors import InputError

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
VARIABLES = ("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", *ENDPOINTS, *KEYS)
FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
Sections = dict[str, dict[str, str]]


@dataclass(frozen=True)
class S3Settings:
    endpoint: str  # empty for AWS itself
    region: str
    # In the order of KEYS. Without them, the clients look for a role, a sign-in or a credential process.
    keys: tuple[str, ...] = field(repr=False)


def s3_settings() -> S3Settings:
    """What the environment and the AWS files say now. Every request asks, so the answer is kept until they change."""
    files = [os.environ.get(name) or os.path.expanduser(usual) for name, usual in FILES.items()]  # noqa: PTH111
    return _resolve(tuple(map(os.environ.get, VARIABLES)), tuple(map(_stamp, files)))


@lru_cache(1)
def _resolve(values: tuple[str | None, ...], files: tuple[tuple[str, int, int], ...]) -> S3Settings:
    variable = {name: value for name, value in zip(VARIABLES, values, strict=True) if value}.get
    config, credentials = (_sections(path) for path, _, _ in files)
    name = variable("AWS_PROFILE") or "default"
    config = {"profile default": config.get("default", {})} | config
    profile = config.get(f"profile {name}", {}) | credentials.get(name, {})
    if not profile and name != "default":
        raise InputError(f"The AWS files have no settings for the profile {name}. Correct AWS_PROFILE, or unset it.")
    endpoint = (
        variable("AWS_ENDPOINT_URL_S3")
        or variable("AWS_ENDPOINT_URL")
        or _nested(config.get(f"services {profile.get('services')}", {}).get("s3", "")).get("endpoint_url")
        or profile.get("endpoint_url")
        or variable("AWS_ENDPOINT", "")
    )
    if endpoint and "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    region = variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    keys = tuple(variable(key, "") for key in KEYS)
    if not all(keys[:2]) and "role_arn" not in profile:  # keys beside a role only serve to assume it
        keys = tuple(profile.get(key.lower(), "") for key in KEYS)
    return S3Settings(endpoint, region, keys if all(keys[:2]) else ())


def _nested(value: str) -> dict[str, str]:
    """The indented lines below a setting."""
    pairs = (line.partition("=") for line in value.splitlines())
    return {name.strip(): setting.strip() for name, _, setting in pairs}


def _stamp(path: str) -> tuple[str, int, int]:
    """A file's path, time and size, which change when it does."""
    with suppress(OSError):
        held = os.stat(path)  # noqa: PTH116
        return path, held.st_mtime_ns, held.st_size
    return path, 0, 0


def _sections(path: str) -> Sections:
    """The settings of an AWS file, by section. A file that cannot be read has none."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return {}
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(content.decode("utf-8-sig", "replace"))
    except configparser.Error:  # its message quotes the line, which may hold a key
        raise InputError(f"{path} is not a list of [sections] with `name = value` lines. Correct it.") from None
    return {" ".join(name.replace('"', "").split()): dict(parser[name]) for name in parser.sections()}
