"""Wires a running master together."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from kvpool_client._address import Address
from kvpool_client._contract import MAX_MESSAGE_BYTES
from kvpool_client._errors import ConfigError
from kvpool_client._memory import keep_freed_pages
from kvpool_server.listening import listen
from kvpool_server.master.core import Core
from kvpool_server.master.http import serve_http
from kvpool_server.master.nodes import TICK_S
from kvpool_server.master.service import Service
from kvpool_server.master.stats import Stats

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # Otherwise a second master would share the port in silence.
    # Frees the streams of a client whose host vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
}


@contextlib.asynccontextmanager
async def running_master(
    address: Address, metrics_address: Address, eviction: str = "lru"
) -> AsyncIterator[tuple[Address, Address]]:
    """Yields both addresses as bound, since a port of 0 means any free one."""
    keep_freed_pages()
    core = Core(time.monotonic, secrets.randbits(64), eviction)
    stats = Stats(core)
    loop = asyncio.get_running_loop()

    async def read_status() -> dict[str, Any]:
        return stats.document()

    async def keep_time() -> None:
        while True:
            await asyncio.sleep(TICK_S)
            core.tick()

    server = grpc.aio.server(handlers=[Service(core, stats).handler()], options=[*_OPTIONS.items()])
    with listen("--listen", address) as trial:  # gRPC's own error names no cause.
        host = trial.getsockname()[0]
    try:
        port = server.add_insecure_port(str(Address(host, address.port)))
    except RuntimeError:
        raise ConfigError(f"cannot listen on --listen {address}. Choose another port.") from None
    with listen("--metrics-listen", metrics_address) as listener:
        await server.start()
        http = serve_http(
            listener, lambda: asyncio.run_coroutine_threadsafe(read_status(), loop).result(5)
        )
        clock = asyncio.create_task(keep_time())
        try:
            yield (
                address._replace(port=port),
                metrics_address._replace(port=listener.getsockname()[1]),
            )
        finally:
            clock.cancel()
            await server.stop(None)
            await asyncio.to_thread(http.shutdown)
