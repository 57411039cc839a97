"""SeaweedFS as an S3 server on loopback, and a proxy that adds latency or faults to its requests.

The `weed` program must be on PATH: `micromamba install -c conda-forge seaweedfs`.
"""

import json
import os
import random
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from reelqa.util.object_storage import ObjectPath, close_clients

HOST = "127.0.0.1"
BUCKET = ObjectPath("s3", "reelqa")
ACCESS_KEY = "benchmark-access-key"
SECRET_KEY = "benchmark-secret-key"
_START_TIMEOUT_SECONDS = 180
_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")
_SLOW_DOWN_BODY = b"<Error><Code>SlowDown</Code></Error>"
_SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
    len(_SLOW_DOWN_BODY),
    _SLOW_DOWN_BODY,
)


def set_endpoint(port: int) -> None:
    """Point this process and its later children at a port on loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{HOST}:{port}",
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_REGION="us-east-1",
    )
    close_clients()


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class SeaweedServer:
    """A context manager. It serves BUCKET from `directory`, which survives `kill` and `start`."""

    def __init__(self, directory: Path) -> None:
        if not shutil.which("weed"):
            sys.exit("this benchmark needs SeaweedFS: micromamba install -c conda-forge seaweedfs")
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "benchmark", "credentials": credentials, "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = ("s3", "master", "volume", "filer")
        flags = [f"-{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        ports = dict(zip(flags, find_free_ports(len(flags)), strict=True))
        self.port = ports["-s3.port"]
        self._command = [
            *("weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory}/s3.json"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.electionTimeout=1s", "-master.volumeSizeLimitMB=1000", "-volume.max=64"),
            *(f"{flag}={port}" for flag, port in ports.items()),
        ]

    def start(self) -> None:
        """Start the server, and wait until it accepts a conditional write."""
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self.directory, stdout=log, stderr=log
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"SeaweedFS did not start; see {self.directory}/log")
            time.sleep(0.3)

    def _is_ready(self) -> bool:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        client = boto3.client(
            "s3",
            endpoint_url=f"http://{HOST}:{self.port}",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET.bucket)
            key = f"ready/{time.time_ns()}"
            client.put_object(Bucket=BUCKET.bucket, Key=key, Body=bytes(10_000), IfNoneMatch="*")
        except (BotoCoreError, ClientError):
            return False
        return True

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "SeaweedServer":
        self.start()
        set_endpoint(self.port)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Proxy(socketserver.ThreadingTCPServer):
    """Relays HTTP/1.1 to `target_port` while `serve_forever` runs.

    Each request is delayed by `delay_seconds`. With probability `fault_rate` it then meets `fault`:
    "throttle" answers 503, "drop" closes the connection, and "lose-response" closes it after the
    server has acted.
    """

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, target_port: int, delay_seconds: float = 0.0) -> None:
        super().__init__((HOST, 0), _ProxyConnection)
        self.port = self.server_address[1]
        self.target_port = target_port
        self.delay_seconds = delay_seconds
        self.fault = ""
        self.fault_rate = 0.0
        self.random = random.Random(0)
        self.counts = Counter[str]()


class _ProxyConnection(socketserver.BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        proxy = self.server
        self._loses_response = False
        with suppress(OSError), socket.create_connection((HOST, proxy.target_port)) as upstream:
            for connection in (upstream, self.request):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._relay_responses, args=(upstream,), daemon=True).start()
            while data := self.request.recv(2**18):
                if _REQUEST_LINE.match(data) and not self._admit_request():
                    break
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def _admit_request(self) -> bool:
        proxy = self.server
        time.sleep(proxy.delay_seconds)
        fault = proxy.fault if proxy.random.random() < proxy.fault_rate else "none"
        proxy.counts[fault] += 1
        if fault == "throttle":
            self.request.sendall(_SLOW_DOWN)
        self._loses_response = fault == "lose-response"
        return fault not in ("throttle", "drop")

    def _relay_responses(self, upstream: socket.socket) -> None:
        buffer = memoryview(bytearray(2**20))
        with suppress(OSError):
            while (size := upstream.recv_into(buffer)) and not self._loses_response:
                self.request.sendall(buffer[:size])
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)
