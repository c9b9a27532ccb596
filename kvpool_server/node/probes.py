"""A node's /healthz and /readyz."""

import contextlib
from collections.abc import Callable, Iterator

from kvpool_client._common.system.address import Address
from kvpool_server.listening import listen
from kvpool_server.pages import OK, Answer, Page, serve_pages


@contextlib.contextmanager
def serving_probes(address: Address, is_lending: Callable[[], bool]) -> Iterator[None]:
    pages: dict[str, Page] = {
        # Alive without a master too: a restart would lose the blocks that the next one wants.
        "/healthz": lambda _: OK,
        "/readyz": lambda _: OK if is_lending() else Answer(503, b"not lending to a master\n"),
    }
    with listen("--health-listen", address) as listener:
        server = serve_pages(listener, pages)
        try:
            yield
        finally:
            server.shutdown()
