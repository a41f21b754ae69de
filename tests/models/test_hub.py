"""A model hub that is busy, drops connections or refuses, played by a loopback server."""

import dataclasses
import logging
import os
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from tilebank.errors import EncoderError
from tilebank.models import catalogue, weights
from tilebank.models.catalogue import resolve

TOKEN, COMMIT, BODY = "hf_dummy_secret", "c" * 40, b"the weights"
SOUND, DROP, CUT = (200, {}), "drop", "cut"
GATED = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access to model MahmoodLab/UNI is restricted."}


@pytest.fixture
def hub(tmp_path, monkeypatch, waits):
    """It gives the answers in `script[method]` in turn, and repeats the last."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            script = served.script.get(self.command, [SOUND])
            answer = script.pop(0) if len(script) > 1 else script[0]
            if answer == DROP:
                return
            status, headers, *reason = SOUND if answer == CUT else answer
            body = BODY if status == 200 else b"".join(reason)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "ETag": "e", "X-Repo-Commit": COMMIT, **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:4] if answer == CUT else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.script, served.requests, served.url = {}, 0, f"http://127.0.0.1:{served.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, served.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def refusal(record="uni"):
    with pytest.raises(EncoderError) as caught:
        weights.fetch(resolve(record))
    return str(caught.value)


@pytest.mark.parametrize("trouble", [(429, {}), (500, {}), (503, {}), (504, {}), DROP, CUT])
@pytest.mark.parametrize("stage", ["check", "lookup", "download", "plain address"])
def test_passing_trouble_is_outlasted(stage, trouble, hub):
    record, twice = resolve("uni"), [trouble, trouble, SOUND]
    hub.script = {
        "check": {"HEAD": twice},
        "lookup": {"HEAD": [SOUND, *twice]},
        "download": {"GET": twice},
        "plain address": {"GET": [trouble, SOUND, *twice]},
    }[stage]
    if stage == "plain address":
        record = dataclasses.replace(record, weights=f"{hub.url}/")
    assert weights.fetch(record).read_bytes() == BODY


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_the_wait_that_a_server_asks_for_is_kept(method, hub, waits):
    dated = {"Retry-After": formatdate(time.time() + 100, usegmt=True)}
    answers = [(429, {"Retry-After": 20}), (429, {"RateLimit": '"resolvers";r=0;t=55'}), (503, dated)]
    hub.script = {method: [*answers, (503, {"Retry-After": "soon"}), SOUND]}
    assert weights.fetch(resolve("uni")).read_bytes() == BODY
    assert waits == [20, 55, pytest.approx(70, abs=30), 8]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("answer", "expected", "waited"),
    [
        ((503, {"X-Error-Message": "Down for repairs"}), "HTTP 503: Down for repairs", [1, 2, 4, 8]),
        ((429, {"Retry-After": 120}), "try again in 120 s", [120, 120]),
        ((429, {"Retry-After": 86400}), "try again in 86400 s", []),
    ],
)
def test_lasting_trouble_ends_in_bounded_time_and_is_not_blamed_on_gating(method, answer, expected, waited, hub, waits):
    hub.script = {method: [answer]}
    message = refusal()
    assert expected in message and "gated" not in message and hub.url in message
    assert waits == waited


@pytest.mark.parametrize("ahead", [[], [SOUND]], ids=["check", "download"])
@pytest.mark.parametrize(
    ("status", "headers", "advice"),
    [
        (401, GATED, "they are gated"),
        (403, GATED, "they are gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token"),
        (403, {"X-Error-Message": "This network is blocked"}, "your token"),
        (404, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Repository not found"}, "check the name"),
        (404, {"X-Error-Code": "EntryNotFound", "X-Error-Message": "Entry not found"}, "check the name"),
    ],
)
def test_a_refusal_carries_the_hubs_reason_at_once(ahead, status, headers, advice, hub, waits):
    hub.script = {"HEAD": [*ahead, (status, headers)]}
    message = refusal()
    assert f"HTTP {status}: {headers['X-Error-Message'].rstrip('.')}" in message and advice in message
    assert ("gated" in message, waits) == (headers is GATED, [])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ((403, {}, b"Not on this mirror's list.\n"), "(HTTP 403: Not on this mirror's list)"),
        ((403, {}, b'{"error": "Not on the list"}'), "(HTTP 403: Not on the list)"),
        ((403, {"Content-Type": "text/html"}, b"<html>No</html>"), "(HTTP 403)"),
        ((403, {}, b"[1]"), "(HTTP 403)"),
        (DROP, "(HTTP 403)"),
        (SOUND, "(HTTP 403)"),
    ],
)
def test_a_reason_that_a_mirror_gives_only_in_a_body_is_carried(second, cause, hub, waits):
    hub.script = {"HEAD": [(403, {})], "GET": [second]}
    assert cause in refusal() and not waits


def test_a_hub_that_cannot_be_reached_fails_at_once(hub, waits):
    hub.shutdown()
    hub.server_close()
    message = refusal()
    assert ("where there is a network" in message, "gated" in message, waits) == (True, False, [])


def test_no_token_or_signature_is_printed(hub, caplog):
    caplog.set_level(logging.INFO, "tilebank")
    hub.script = {"HEAD": [(503, {"X-Error-Message": f"No session for {TOKEN}"})], "GET": [(403, {})]}
    signed = dataclasses.replace(resolve("uni"), weights=f"{hub.url}/uni.bin?key=secret")
    printed = refusal() + refusal(signed) + caplog.text
    assert "No session for ***" in printed and "secret" not in printed


def test_the_command_follows_hf_endpoint_and_a_local_file_needs_no_hub(hub, tmp_path):
    def fetch():
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "tilebank", "encoders", "--fetch", "uni"]
        return subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)

    hub.script = {"HEAD": [(401, GATED)]}
    refused = fetch()
    assert refused.returncode == 1
    assert "is restricted): they are gated, so request access" in refused.stderr and TOKEN not in refused.stderr
    (tmp_path / "weights" / "uni").mkdir(parents=True)
    (tmp_path / "weights" / "uni" / "pytorch_model.bin").touch()
    hub.requests = 0
    assert (fetch().returncode, hub.requests) == (0, 0)


@pytest.mark.parametrize("revision", [None, COMMIT], ids=["as TRIDENT asks", "as STAMP asks"])
@pytest.mark.parametrize("spelling", ["MahmoodLab/uni", "mahmoodlab/Uni", "MahmoodLab/UNI"])
def test_weights_that_another_tool_cached_are_found_with_no_request(spelling, revision, hub):
    from huggingface_hub import hf_hub_download

    cached = hf_hub_download(spelling, "pytorch_model.bin", revision=revision)
    hub.requests = 0
    assert (str(catalogue.fetch(["uni"])["uni"]), hub.requests) == (cached, 0)
    assert weights.locate(resolve("uni2_h")) is None
    assert weights.locate(dataclasses.replace(resolve("uni"), revision="d" * 40)) is None


def test_a_cached_commit_does_not_stand_in_for_the_main_branch_of_a_users_own_repository(hub):
    own = dataclasses.replace(resolve("uni"), weights="hf:lab/tuned", checked="")
    assert weights.fetch(dataclasses.replace(own, revision=COMMIT)).is_file()
    assert weights.locate(own) is None
