"""Serves a node's health checks, /healthz and /readyz."""

import contextlib
from collections.abc import Callable, Iterator

from kvpool_client._common.system.address import Address
from kvpool_server.listening import listen
from kvpool_server.pages import OK, HttpResponse, Page, serve_pages


@contextlib.contextmanager
def serving_probes(address: Address, is_lending: Callable[[], bool]) -> Iterator[None]:
    pages: dict[str, Page] = {
        # Healthy even without a master: a restart would lose blocks that the next one can use.
        "/healthz": lambda _: OK,
        "/readyz": lambda _: (
            OK if is_lending() else HttpResponse(503, b"not lending to a master\n")
        ),
    }
    with listen("--health-listen", address) as listener:
        server = serve_pages(listener, pages)
        try:
            yield
        finally:
            server.shutdown()
