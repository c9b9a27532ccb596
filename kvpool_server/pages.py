"""A small HTTP server for the daemons' probes and metrics."""

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Answer(NamedTuple):
    code: int
    body: bytes
    content_type: str = "text/plain"


OK = Answer(200, b"ok\n")
Page = Callable[[str], Answer]  # Given the Accept header.


def serve_pages(listener: socket.socket, pages: Mapping[str, Page]) -> ThreadingHTTPServer:
    """Serve on threads until shutdown(). A page raises TimeoutError if its daemon is stuck."""
    not_found = Answer(404, f"try {', '.join(pages)}\n".encode())

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # A probe or scrape that gave up.
                super().handle()

        def do_GET(self) -> None:
            page = pages.get(self.path.partition("?")[0])
            try:
                answer = page(self.headers.get("Accept", "")) if page else not_found
            except TimeoutError:
                answer = Answer(503, b"not responding\n")
            self.send_response(answer.code)
            self.send_header("Content-Type", answer.content_type)
            self.send_header("Content-Length", str(len(answer.body)))
            self.end_headers()
            self.wfile.write(answer.body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[0.1], name="http", daemon=True).start()
    return server
