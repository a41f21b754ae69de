"""A real S3 server on loopback, and a proxy that makes it misbehave."""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from pyarrow.fs import FileSelector

from tilebank.store.io.clients import filesystem

HOST = "127.0.0.1"
NAME = "SeaweedFS" if shutil.which("weed") else "moto"
os.environ.pop("AWS_ENDPOINT_URL_S3", None)  # a developer's own server would come before the tests'


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def free_ports(number):
    """SeaweedFS also listens 10,000 above each port that it is given."""
    while True:
        ports = random.SystemRandom().sample(range(12_000, 20_000), number)
        with suppress(OSError), ExitStack() as stack:
            for port in ports:
                stack.enter_context(socket.create_server((HOST, port)))
                stack.enter_context(socket.create_server((HOST, port + 10_000)))
            return ports


def request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(HOST, port, timeout=60)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response, response.read()


@contextmanager
def server(folder):
    """SeaweedFS if `weed` is on the PATH, or else moto. Yields the port; the bucket is `bank`."""
    ports = free_ports(4)
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(ports[0])]
    if weed := shutil.which("weed"):
        names = [f"-{part}.port" for part in ("s3", "master", "volume", "filer")]
        command = [weed, "server", "-s3", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=40"]
        command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        keys = [{"accessKey": "dummy-key", "secretKey": "dummy-secret"}]
        users = [
            {"name": "tests", "credentials": keys, "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Admin"]},
        ]
        (folder / "users.json").write_text(json.dumps({"identities": users}))
        command += [f"-s3.config={folder / 'users.json'}", "-volume.minFreeSpace=0"]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=clean, stdout=log, stderr=log)
    try:
        for _ in range(300):
            with suppress(OSError):
                request(ports[0], "PUT", "/bank")
                if request(ports[0], "PUT", "/bank/ready", b"1")[0].status == 200:
                    break
            time.sleep(0.2)
        else:
            raise TimeoutError(f"{command[0]} did not start: see {folder}/log")
        yield ports[0]
    finally:
        process.kill()
        process.wait()


@contextmanager
def bucket(folder):
    """A server in a new folder, and the environment in which `s3://bank` is its bucket."""
    folder.mkdir()
    with server(folder) as port, patch.dict(os.environ, environment(port), TILEBANK_CACHE=str(folder / "cache")):
        yield port


def download(uri, folder):
    system, path = filesystem(uri)
    folder.mkdir()
    for entry in system.get_file_info(FileSelector(path, recursive=True)):
        if entry.is_file:
            (copy := folder / entry.path.removeprefix(f"{path}/")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(system.open_input_stream(entry.path, compression=None).read())
    return folder


@contextmanager
def proxy(port, fault):
    """`fault(method, path)` may give "throttle", "refuse", "drop", "hang", "lose reply", "unconditional",
    "stall", which sends half of the reply, or a number of seconds over which to spread it."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def body(self):
            """As it came. Arrow sends it in chunks."""
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(line := self.rfile.readline(), 16):
                chunks += line, self.rfile.read(size + 2)
            return b"".join([*chunks, line, self.rfile.readline()])

        def relay(self):
            body, what = self.body(), fault(self.command, self.path)
            strip = what == "unconditional" and "If-None-Match" in self.headers
            # The signature covers that header. SeaweedFS checks it; moto does not, but refuses unsigned requests.
            skipped = {"if-none-match", "authorization" if shutil.which("weed") else ""} if strip else set()
            headers = {name: value for name, value in self.headers.items() if name.lower() not in skipped}
            if what == "throttle":
                status, replied, content = 503, [], b"<Error><Code>SlowDown</Code></Error>"
            elif what == "refuse":  # as AWS does, quoting the request
                status, replied = 403, []
                content = f"<Error><Code>AccessDenied</Code>{self.headers['Authorization']}</Error>".encode()
            elif what not in ("drop", "hang"):
                response, content = request(port, self.command, self.path, body, headers)
                status, replied = response.status, response.getheaders()
            if what == "hang":
                ended.wait()
            if what in ("drop", "hang", "lose reply"):
                self.close_connection = True
                return
            replied = {name.title(): value for name, value in replied if name.lower() != "transfer-encoding"}
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | replied).items():
                self.send_header(name, value)
            self.end_headers()
            content = content if self.command != "HEAD" else b""
            if isinstance(what, float):
                for step in range(20):
                    self.wfile.write(content[len(content) * step // 20 : len(content) * (step + 1) // 20])
                    time.sleep(what / 20)
            else:
                self.wfile.write(content[: len(content) // 2] if what == "stall" else content)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    with ThreadingHTTPServer((HOST, 0), Handler) as relay:
        relay.block_on_close = False
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay.server_port
        finally:
            ended.set()
            relay.shutdown()
