"""An OpenTelemetry receiver on loopback, for OTLP over HTTP."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages


class Span(NamedTuple):
    name: str
    trace_id: str
    id: str
    parent_id: str
    attributes: dict


class Receiver:
    def __init__(self):
        self.spans = []

    def _add(self, request):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        for span in (span for scope in scopes for span in scope.spans):
            values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
            ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
            self.spans.append(Span(span.name, *ids, values))

    @contextlib.contextmanager
    def listening(self):
        """Yields the endpoint."""
        export = self._add

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                export(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1/traces"
            finally:
                server.shutdown()
