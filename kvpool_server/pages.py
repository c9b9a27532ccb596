"""A small HTTP server for the daemons' probes and metrics."""

import concurrent.futures
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

_ACCEPT_RETRY_S = 0.2


class HttpResponse(NamedTuple):
    """The status code and body with which a page answers."""

    code: int
    body: bytes
    content_type: str = "text/plain"


OK = HttpResponse(200, b"ok\n")
Page = Callable[[str], HttpResponse]
"""A function that answers a GET of one path, given the request's Accept header."""


class _PageServer(ThreadingHTTPServer):
    """An HTTP server that pauses when it cannot accept a connection, as when out of descriptors.

    The connection then stays in the queue, so the standard server would try again at once.
    """

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(_ACCEPT_RETRY_S)
            raise


def serve_pages(listener: socket.socket, pages: Mapping[str, Page]) -> ThreadingHTTPServer:
    """Serve each page at its path, on threads, until the returned server's shutdown().

    A page raises TimeoutError if its daemon is stuck, and the client then gets a 503.
    """
    not_found = HttpResponse(404, f"try {', '.join(pages)}\n".encode())

    class PageHandler(BaseHTTPRequestHandler):
        """Answers one connection's request from `pages`, without logging it."""

        timeout = 10

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # The client timed out and hung up.
                super().handle()

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0])
            try:
                response = page(self.headers.get("Accept", "")) if page else not_found
            except (TimeoutError, concurrent.futures.TimeoutError):  # They differ before 3.11.
                response = HttpResponse(503, b"not responding\n")
            self.send_response(response.code)
            self.send_header("Content-Type", response.content_type)
            self.send_header("Content-Length", str(len(response.body)))
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    # The server makes a socket of its own, which the caller's listener replaces.
    server = _PageServer(("", 0), PageHandler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[0.1], name="http", daemon=True).start()
    return server
