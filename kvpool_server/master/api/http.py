"""The master's HTTP pages: /metrics, /healthz and /readyz."""

import socket
from collections.abc import Callable
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from kvpool_server.master.observe.metrics import StatusCollector
from kvpool_server.pages import OK, HttpResponse, serve_pages


def serve_http(
    listener: socket.socket,
    status: Callable[[], dict[str, Any]],
    etcd_problem: Callable[[], str | None],
) -> ThreadingHTTPServer:
    """Serve on threads until shutdown(). `status` raises TimeoutError if the master is stuck."""

    def metrics(accept: str) -> HttpResponse:
        registry = CollectorRegistry()
        registry.register(StatusCollector(status()))
        ProcessCollector(namespace="kvpool", registry=registry)
        encode, content_type = choose_encoder(accept)
        return HttpResponse(200, encode(registry), content_type)

    def health(_: str) -> HttpResponse:
        status()
        return OK

    def readiness(accept: str) -> HttpResponse:
        # A master is ready without a node, since nodes may be able to reach only a ready master.
        # A standby is ready too, since a rollout would otherwise wait for ever.
        if problem := etcd_problem():
            return HttpResponse(503, f"cannot take part in the election: {problem}\n".encode())
        return health(accept)

    return serve_pages(listener, {"/metrics": metrics, "/healthz": health, "/readyz": readiness})
