"""/metrics, /healthz and /readyz."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from kvpool_server.master.metrics import StatusCollector


def serve_http(
    listener: socket.socket, status: Callable[[], dict[str, Any]]
) -> ThreadingHTTPServer:
    """Serve on threads until shutdown(). `status` raises TimeoutError if the master is stuck."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            try:
                self._route(self.path.partition("?")[0], status())
            except TimeoutError:
                self._answer(503, b"the master is not responding\n")

        def _route(self, path: str, document: dict[str, Any]) -> None:
            if path == "/metrics":
                registry = CollectorRegistry()
                registry.register(StatusCollector(document))
                ProcessCollector(namespace="kvpool", registry=registry)
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._answer(200, encode(registry), content_type)
            elif path in ("/healthz", "/readyz"):
                # Ready without a node too: nodes may have to reach it through a readiness gate.
                self._answer(200, b"ok\n")
            else:
                self._answer(404, b"try /metrics, /healthz or /readyz\n")

        def _answer(self, code: int, body: bytes, content_type: str = "text/plain") -> None:
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[0.1], name="http", daemon=True).start()
    return server
