"""Stores on loopback: an HTTP server that can be slow and can misbehave, and S3."""

import contextlib
import io
import os
import re
import sys
import tempfile
import threading
import time
import types
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, client, server):
        super().__init__(request, client, server, directory=server.folder)

    def log_message(self, *_):
        pass

    def send_head(self):
        server, path = self.server, self.translate_path(self.path)
        with server.lock:
            fault = server.faults.pop(0) if server.faults else server.always
            server.requests.append((self.command, self.path, dict(self.headers)))
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(server.delay)
        with server.lock:
            server.waiting -= 1
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "hang up":
            self.close_connection = True
            return None
        if not os.path.isfile(path):
            return super().send_head()
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start, stop = 0, status.st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if ranged := asked and fault != "ignore range":
                start, stop = int(asked[1]), min(int(asked[2] or stop) + 1, stop)
                if start >= stop:
                    return self.send_error(416)
            if fault == "wrong range":
                start, stop = (0, stop - start) if start else (1, stop)
            body = os.pread(file.fileno(), stop - start, start) if self.command == "GET" else b""
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        if server.etags:
            self.send_header("ETag", f'"{status.st_mtime_ns}-{status.st_ino}"')
        if fault in ("cut", "short"):
            body, self.close_connection = body[: len(body) // 2], True
        self.send_header("Content-Length", str(len(body) if fault == "short" else stop - start))
        self.end_headers()
        with server.lock:
            server.sent += len(body)
        return io.BytesIO(body)


class Server(ThreadingHTTPServer):
    """``faults`` holds what goes wrong with the next requests, and ``always`` with the rest.

    A fault is None, a status, "hang up", "ignore range", "wrong range", "cut" (the body stops
    before its stated length) or "short" (the stated length is short too).
    """

    request_queue_size = 256

    def __init__(self, folder, delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.lock = str(folder), delay, threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.always, self.etags, self.waiting = [], None, True, 0
        self.reset()

    def reset(self):
        self.requests, self.sent, self.most_waiting = [], 0, 0

    def handle_error(self, *_):  # a client that hangs up
        pass


@contextlib.contextmanager
def serving(folder, delay=0):
    with Server(folder, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def bucket(name="data"):
    """A new bucket on moto's S3 server: its ``url``, its ``options``, and ``put(key, data)``."""
    import pytest

    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    with mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1"):
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            options = {
                "key": "dummy-key",
                "secret": "dummy-secret",
                "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
                "client_kwargs": {"region_name": "us-east-1"},
            }
            system = s3fs.S3FileSystem(**options)
            system.call_s3("create_bucket", Bucket=name)
            yield types.SimpleNamespace(
                url=f"s3://{name}",
                options=options,
                put=lambda key, data: system.pipe_file(f"{name}/{key}", data),
            )
        finally:
            server.stop()


@contextlib.contextmanager
def ray_cluster(**variables):
    """A local Ray of two CPUs that listens on loopback and contacts nothing else."""
    import pytest

    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a public DNS server
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        **variables,
    }
    with mock.patch.dict(os.environ, settings), tempfile.TemporaryDirectory() as folder:
        ray = pytest.importorskip("ray")
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # Even with no dashboard or usage stats, this server asks clouds' metadata addresses.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init(
                "local",
                num_cpus=2,
                num_gpus=0,
                resources={"TPU": 0},  # finding them asks a metadata address too
                object_store_memory=200 << 20,
                include_dashboard=False,
                log_to_driver=False,
                _temp_dir=folder,
            )
        try:
            yield ray
        finally:
            ray.shutdown()


def examples(page):
    """The programs of a docs page that need a launcher or a server, by their first line."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return dict(re.findall(r"^```py\n# (\S+)\n(.*?)^```", text, re.M | re.S))


if __name__ == "__main__":  # for benchmarks: serve a folder, with a delay, until stdin closes
    with serving(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
