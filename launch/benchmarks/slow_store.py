"""A read-only stand-in for S3 on loopback, which delays each request. It serves folders as buckets.

moto would do, but it takes more CPU time than its client, on the same cores.
"""

import contextlib
import multiprocessing
import re
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Any

    def log_message(self, *_: Any) -> None:
        pass

    def _begin(self, status: int, length: int) -> None:
        time.sleep(self.server.delay_s)
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        path = self.server.root / url.path.lstrip("/")
        if "list-type" in (query := parse_qs(url.query)):
            prefix = query["prefix"][0]
            entries = "".join(
                f"<Contents><Key>{prefix}{file.name}</Key><Size>{file.stat().st_size}</Size></Contents>"
                for file in (path / prefix).iterdir()
            )
            self._begin(200, len(body := f"<ListBucketResult>{entries}</ListBucketResult>".encode()))
            self.wfile.write(body)
            return
        size, asked = (
            path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-"),
        )
        assert asked is not None
        start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
        self._begin(206, stop - start)
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    root: Path
    delay_s: float


@contextlib.contextmanager
def serving(root: Path, delay_s: float) -> Iterator[dict[str, Any]]:
    """Gives the options for s3fs."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.delay_s = root, delay_s
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield {"endpoint_url": f"http://127.0.0.1:{server.server_port}", "anon": True}
        finally:
            process.kill()
