"""Finding, fetching, reading and hashing weights. torch loads only to read them."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import urllib.request
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xxhash

from tilebank.errors import EncoderError
from tilebank.models.encoder import EncoderRecord
from tilebank.models.failures import Failure, diagnose, with_reason, with_retries, without_hub_retries
from tilebank.output.files import replacing
from tilebank.output.progress import log

TIMEOUT_S = 10
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".torch")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilebank"


def folder(record: EncoderRecord) -> Path:
    """Where a user puts this encoder's file, and where downloads from outside the hub go."""
    root = Path(os.environ.get("TILEBANK_WEIGHTS") or cache_folder() / "weights").expanduser()
    return root / re.sub(r"\W", "_", record.origin)


def is_remote(source: str) -> bool:
    return source.startswith(("hf:", "gdrive:", "https://", "http://"))


def locate(record: EncoderRecord) -> Path | None:
    """The weights file if it is on this machine. Makes no network call."""
    source = record.weights
    if not is_remote(source):
        candidates = [Path(source), *(Path(source) / file for file in record.files)]
    else:
        candidates = [*(folder(record) / file for file in record.files), _download_path(record)]
    if found := next((path for path in candidates if path.is_file()), None):
        return found
    if source.startswith("hf:"):
        with _explained(record):
            return next((path for path in _cached(record) if all(part.is_file() for part in parts(path))), None)
    return None


def _cached(record: EncoderRecord) -> Iterator[Path]:
    """The record's files in the hub's cache. The hub ignores the letter case of a name, but its cache does not."""
    from huggingface_hub import constants, try_to_load_from_cache

    repository = record.weights[3:]
    name = f"models--{repository.replace('/', '--')}"
    folders = sorted(path for path in Path(constants.HF_HUB_CACHE).glob("*") if path.name.lower() == name.lower())
    for spelling in dict.fromkeys([repository, *("/".join(path.name.split("--")[1:]) for path in folders)]):
        for file in record.files:
            if isinstance(cached := try_to_load_from_cache(spelling, file, revision=record.revision), str):
                yield Path(cached)
    # STAMP asks for a commit, which leaves no `main` in the cache. Only the catalogue's models are taken so.
    if record.checked and not record.revision and not any((path / "refs").is_dir() for path in folders):
        snapshots = [snapshot for path in folders for snapshot in path.glob("snapshots/*")]
        for snapshot in sorted(snapshots, key=lambda path: path.stat().st_mtime, reverse=True):
            yield from (snapshot / file for file in record.files if (snapshot / file).is_file())


def check(records: Iterable[EncoderRecord]) -> None:
    """Stop, downloading nothing, if any of these weights cannot be had."""
    for record in records:
        _require_consent(record)
        if record.weights and not locate(record):
            _remote_file(record)


def _require_consent(record: EncoderRecord) -> None:
    """Refuse a model that runs its own code, unless TILEBANK_TRUST_CODE names it."""
    if not record.remote_code:
        return
    code = record.weights
    if is_remote(code):
        if not re.fullmatch("[0-9a-f]{40}", record.revision or ""):
            raise EncoderError(f"{code} runs its own code. Read it, and pin the commit that you read: {code}@COMMIT.")
        code = f"{code.removeprefix('hf:')}@{record.revision}"
    if code not in os.environ.get("TILEBANK_TRUST_CODE", "").split(","):
        raise EncoderError(f"{record.origin} runs its own code. If you trust it, set TILEBANK_TRUST_CODE={code}.")


def config(record: EncoderRecord) -> dict[str, Any]:
    """The network's settings, from beside its weights."""
    if not record.config:
        return {}
    path = fetch(record).with_name(record.config)
    if not path.is_file() and record.weights.startswith("hf:"):
        path = fetch(dataclasses.replace(record, files=[record.config], config=""))
    elif not path.is_file() and is_remote(record.weights):
        path = folder(record) / record.config
    return read_json(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EncoderError(f"Cannot read {path} ({error}). Put the model's {path.name} beside its weights.") from error


def fetch(record: EncoderRecord) -> Path:
    """The weights file, downloaded if it is not here."""
    _require_consent(record)
    if found := locate(record):
        return found
    file = _remote_file(record)
    log.info(f"Fetching {file} for {record.origin}")
    download = _download_from_hub if record.weights.startswith("hf:") else _download_from_url
    with _explained(record):
        return with_retries(lambda: download(record, file))


def _download_from_url(record: EncoderRecord, file: str) -> Path:
    with urllib.request.urlopen(_url(record), timeout=60) as response, replacing(_download_path(record)) as part:
        with part.open("wb") as target:
            shutil.copyfileobj(response, target)
        if response.length:
            raise ConnectionResetError(f"{file} was cut short")
        _verify(record, part)
    return _download_path(record)


def _download_path(record: EncoderRecord) -> Path:
    """Where a download from a URL is kept.

    Without a checksum, only the address tells a download from an earlier one under the same encoder name.
    """
    name = Path(urlsplit(record.weights).path).name
    if record.files != EncoderRecord.files or not name.endswith(WEIGHT_SUFFIXES):
        name = record.files[0]
    if record.sha256:
        return folder(record) / name
    return folder(record) / xxhash.xxh3_64_hexdigest(record.weights.encode()) / name


def _download_from_hub(record: EncoderRecord, file: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    repository = record.weights[3:]
    with without_hub_retries():
        if record.remote_code or file.endswith(".index.json"):
            patterns = ["*.json", "*.py", "model-*.safetensors", file]
            return Path(snapshot_download(repository, revision=record.revision, allow_patterns=patterns)) / file
        if record.config:
            hf_hub_download(repository, record.config, revision=record.revision)
        return Path(hf_hub_download(repository, file, revision=record.revision))


def _url(record: EncoderRecord) -> str:
    kind, _, identifier = record.weights.partition(":")
    if kind == "gdrive":
        return f"https://drive.usercontent.google.com/download?id={identifier}&export=download&confirm=t"
    if record.weights.endswith("/"):
        return record.weights + record.files[0]
    return record.weights


def _remote_file(record: EncoderRecord) -> str:
    """Which of the record's files its source will hand over."""
    if not is_remote(record.weights):
        raise EncoderError(
            f"The weights of {record.name} are not at {record.weights}. Name the file, or a folder that holds"
            f" {record.files[0]}."
        )
    ask = _ask_hub if record.weights.startswith("hf:") else _ask_url
    with _explained(record):
        return with_retries(lambda: ask(record))


def _ask_url(record: EncoderRecord) -> str:
    with urllib.request.urlopen(_url(record), timeout=TIMEOUT_S) as response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page")
    return record.files[0]


def _ask_hub(record: EncoderRecord) -> str:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    for file in record.files:
        try:
            url = hf_hub_url(record.weights[3:], file, revision=record.revision)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return file
        except errors.EntryNotFoundError as error:
            missing = error
        except errors.HfHubHTTPError as error:
            raise with_reason(error, TIMEOUT_S) from None
    raise _refusal(record, diagnose(missing), f"it has no {' or '.join(record.files)}, so ")


@contextmanager
def _explained(record: EncoderRecord) -> Iterator[None]:
    """Turn the many errors of HTTP clients into what to do next."""
    try:
        yield
    except EncoderError:
        raise
    except Exception as error:
        raise _refusal(record, diagnose(error)) from None


def _refusal(record: EncoderRecord, failure: Failure, finding: str = "") -> EncoderError:
    return EncoderError(
        f"Cannot get the weights of {record.origin} from {_address(record)} ({failure.cause}):"
        f" {finding}{_advice(record, failure)}. Or put {record.files[0]} in {folder(record)}."
    )


def _address(record: EncoderRecord) -> str:
    """Where the weights were asked for, without a password or a signed query."""
    from huggingface_hub import constants

    if record.weights.startswith("gdrive:"):
        return _url(record)
    url = f"{constants.ENDPOINT}/{record.weights[3:]}" if record.weights.startswith("hf:") else _url(record)
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def _advice(record: EncoderRecord, failure: Failure) -> str:
    on_hub = record.weights.startswith("hf:")
    if failure.is_transient:
        when = f"in {failure.wait_s:.0f} s, as it asks" if failure.wait_s >= 1 else "later"
        return f"the server cannot hand them over now, so try again {when}"
    if failure.gated:
        return "they are gated, so request access on that page and log in with `hf auth login`"
    if on_hub and failure.status in (401, 403):
        if failure.has_reason:
            return "check the name, and what your token may read; `hf auth login` sets another"
        return "check the name, and if they are gated, request access there and log in with `hf auth login`"
    if failure.status:
        return "check the name and its revision" if on_hub else "check the address"
    return f"run `tilebank encoders --fetch {record.origin}` where there is a network"


def _verify(record: EncoderRecord, path: Path) -> None:
    """Refuse a file whose SHA-256 is not the record's."""
    if record.sha256:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != record.sha256:
                raise EncoderError(
                    f"{path} is not the published file of {record.origin}: its SHA-256 differs. Fetch it again."
                )


def parts(path: Path) -> list[Path]:
    """The files that hold the tensors: the shards of an index, or the file itself."""
    if not path.name.endswith(".index.json"):
        return [path]
    return [path.with_name(name) for name in sorted(set(read_json(path)["weight_map"].values()))]


def read(record: EncoderRecord) -> dict[str, Any]:
    """The checkpoint's tensors, under the names that the network uses. Nothing in the file is executed."""
    import torch
    from safetensors.torch import load_file

    path = fetch(record)
    state = {}
    _verify(record, path)
    try:
        for part in parts(path):
            if part.suffix == ".safetensors":
                state.update(load_file(part))
            else:
                loaded = torch.load(part, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(part))
                state.update(loaded.get(record.entry, loaded))
    except Exception as error:
        raise EncoderError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Delete it and fetch it again,"
            " or save the state dict alone."
        ) from error
    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise EncoderError(
            f"{path} is not a plain state dict. Set `entry` to the one of {others[:8]} with the tensors."
        )
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in record.rename:
            key = re.sub(pattern, replacement, key)
        if key:
            renamed[key] = tensor
    return renamed


def digest(state: Mapping[str, Any]) -> str:
    """A hash of the tensors' names, shapes and values, whatever file format held them."""
    import torch

    hasher = xxhash.xxh3_128()
    for key in sorted(state):
        tensor = state[key].detach().cpu().contiguous()
        hasher.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hasher.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return f"xxh128:{hasher.hexdigest()}"
