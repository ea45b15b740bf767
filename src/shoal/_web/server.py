"""The HTTP server: read-only, on loopback, and closed to any request without its token."""

import base64
import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import resources
from socketserver import TCPServer, ThreadingMixIn
from urllib.parse import parse_qs

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from shoal._errors import Error
from shoal._net.addresses import LOOPBACK_V4
from shoal._web import view
from shoal._web.metrics import JobCollector
from shoal._web.source import Source

_IDLE_S = 10

Reply = tuple[str, bytes]  # a content type and a body


def serve(source: Source, port: int) -> None:
    """Prints the page's address, and serves until Ctrl-C."""
    try:
        server = _Server(source, port)
    except OSError as error:
        raise Error(f"cannot listen on port {port}: {error.strerror}. Choose another, or 0 for any.") from None
    with server:
        root = f"http://{LOOPBACK_V4}:{server.server_address[1]}"
        print(f"{root}/?token={server.token}\nPrometheus can scrape {root}/metrics?token={server.token}", flush=True)
        server.serve_forever()


class _Server(ThreadingMixIn, TCPServer):
    """Not an HTTPServer, which looks its own address up in DNS."""

    allow_reuse_address = HTTPServer.allow_reuse_address
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, source: Source, port: int) -> None:
        super().__init__((LOOPBACK_V4, port), _Handler)
        self.token = secrets.token_hex(16)
        page, self.policy = _build_page()
        registry = CollectorRegistry()
        registry.register(JobCollector(source))

        def metrics(accepted: str) -> Reply:
            encode, content_type = choose_encoder(accepted)
            return content_type, encode(registry)

        self.routes: dict[str, Callable[[str], Reply]] = {  # each takes the Accept header
            "/": lambda _: ("text/html; charset=utf-8", page),
            "/jobs": lambda _: _json({"live": source.is_live, "jobs": list(map(view.of_job, source.looks()))}),
            "/stacks": lambda _: _json({job["id"]: view.stacks(job) for job in source.with_stacks()}),
            "/metrics": metrics,
        }


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _IDLE_S

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab has been closed
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        offered = [*parse_qs(query).get("token", ()), self.headers.get("Authorization", "").removeprefix("Bearer ")]
        if not any(token.isascii() and secrets.compare_digest(token, self.server.token) for token in offered):
            self._refuse(
                HTTPStatus.FORBIDDEN, "Open the whole address that `shoal status --web` printed, with its token."
            )
        elif route := self.server.routes.get(path):
            self._send(HTTPStatus.OK, *route(self.headers.get("Accept", "")))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page. Try / or /metrics.")

    def log_message(self, format: str, *args: object) -> None:
        """A request's line holds the token."""

    def _refuse(self, status: HTTPStatus, text: str) -> None:
        self._send(status, "text/plain; charset=utf-8", f"{text}\n".encode())

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self.server.policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


def _build_page() -> tuple[bytes, str]:
    """The page, and a policy under which a browser runs only its own script, and talks only to this server."""
    html, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_bytes() for kind in ("html", "css", "js")
    )
    style_hash, script_hash = (base64.b64encode(hashlib.sha256(part).digest()).decode() for part in (style, script))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    return html.replace(b"<style>", b"<style>" + style).replace(b"<script>", b"<script>" + script), policy


def _json(value: object) -> Reply:
    return "application/json", json.dumps(value).encode()
