"""Who gets an answer from the explorer, and how it starts and ends."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import tilebank
from tests.store.makers import fill

THUMBNAIL = "thumbnail?cohort=c&slide=s1"
SOCKET = "_nicegui_ws/socket.io/?EIO=4&transport="


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    fill(tilebank.open(folder / "s.bank", create=True), ["s1", "s2"])
    (folder / "notes.txt").write_text("Someone's notes.")
    return folder


@pytest.fixture(scope="module")
def served(serve, folder):
    return serve("s.bank", cwd=folder)


@pytest.fixture(scope="module")
def paths(served):
    """A page, a picture, the socket's long polling, and every file that the page names."""
    named = re.findall(rf'{served.root}([^"]+\.(?:m?js|css))"', served.get().body.decode())
    assert len(named) > 5
    return ["", THUMBNAIL, SOCKET + "polling", "favicon.ico", *set(named)]


def test_everything_needs_the_token(served, paths):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", served.address)
    token = served.root.strip("/")
    for path in paths:
        assert served.get(path).status == 200, path
        for start in "/", f"/{token[:-1]}/", f"/{token}0/", f"/{'0' * 32}/", "/%C3%A9/", f"/x/{token}/":
            refused = served.get(start + path)
            assert refused.status == 403 and token.encode() not in refused.body, start + path


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.invalid"},
        {"Host": "127.0.0.1.example.invalid"},
        {"Host": "localhost:1@example.invalid"},
        {"Host": ""},
        {"Origin": "http://example.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_another_host_or_origin_is_refused_even_with_the_token(served, paths, headers):
    assert {served.get(path, headers).status for path in paths[:5]} == {403}


def test_a_port_that_ssh_forwards_works(served, paths):
    forwarded = {"Host": "localhost:9999", "Origin": "http://localhost:9999"}
    assert {served.get(path, forwarded).status for path in paths[:5]} == {200}
    assert f":{served.port}".encode() not in served.get("", forwarded).body


def test_the_socket_needs_the_token_and_our_origin(served):
    own = f"127.0.0.1:{served.port}"
    with connect(f"ws://{own}{served.root}{SOCKET}websocket", origin=f"http://{own}", proxy=None) as opened:
        assert "sid" in json.loads(opened.recv()[1:])
    for root, origin in ("/", own), (served.root, "example.invalid"), (served.root, "127.0.0.1:1"):
        with (
            pytest.raises(InvalidStatus, match="403"),
            connect(f"ws://{own}{root}{SOCKET}websocket", origin=f"http://{origin}", proxy=None),
        ):
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_listens_on_loopback_alone(served):
    tables = [f"/proc/{served.process.pid}/net/{name}" for name in ("tcp", "tcp6")]
    rows = [line.split() for table in map(Path, tables) if table.exists() for line in table.read_text().splitlines()]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{served.port:04X}")]
    assert listening == [f"0100007F:{served.port:04X}"]


def test_no_request_names_a_file(served, paths, folder):
    """Neither ours nor one of the framework's routes gives a file outside its own folders."""
    notes = folder / "notes.txt"
    static, esm = (next(path for path in paths if part in path).rpartition("/")[0] for part in ("/static/", "/esm/"))
    framework = static.removesuffix("/static")
    kinds = "libraries", "components", "resources/x", "dynamic_resources"
    climbs = "../" * 20, "%2e%2e%2f" * 20, "/", "%2f", "%00", "x" * 5000
    names = ["notes.txt", "s.bank/ledger", *(climb + str(notes)[1:] for climb in climbs)]
    for start in "", f"{static}/", f"{esm}/", *(f"{framework}/{kind}/" for kind in kinds):
        for name in names:
            assert served.get(served.root + start + name).status in (403, 404), start + name
    for path in f"thumbnail?cohort=c&slide={notes}", "docs", "openapi.json":
        assert served.get(path).status == 404


def test_a_browser_keeps_nothing_of_the_store_and_may_ask_no_other_host(served):
    for path in "", THUMBNAIL, "typo", "/":
        headers = served.get(path).headers
        assert (headers["Cache-Control"], headers["Referrer-Policy"]) == ("no-store", "no-referrer")
        rules = dict(rule.split(maxsplit=1) for rule in headers["Content-Security-Policy"].split(";"))
        assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
        assert all(source[0] == "'" or source in ("data:", "blob:") for source in " ".join(rules.values()).split())


def test_a_port_in_use_is_refused(served, folder, cli):
    said = cli("explore", folder / "s.bank", "--port", served.port, status=1).stderr
    assert f"Cannot listen on port {served.port}" in said and "--port" in said


def test_without_the_extra_it_says_what_to_install(folder, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "nicegui", None)
    assert "pip install 'tilebank[explore]'" in cli("explore", folder / "s.bank", status=1).stderr


def test_ctrl_c_ends_it_cleanly_though_a_socket_is_open(served, folder):
    with connect(f"ws://127.0.0.1:{served.port}{served.root}{SOCKET}websocket", proxy=None):
        assert served.stop() == 0
    assert len(served.said.splitlines()) == 1
    assert sorted(os.listdir(folder)) == ["notes.txt", "s.bank"]
    socket.create_server(("127.0.0.1", served.port)).close()
