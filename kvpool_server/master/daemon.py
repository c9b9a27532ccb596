"""Wires a running master together."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import MAX_MESSAGE_BYTES
from kvpool_client._common.protocol.wire import short_path
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_client._common.rpc.tls import Tls
from kvpool_client._common.system.address import Address, is_loopback, is_wildcard
from kvpool_client._common.system.malloc import keep_freed_pages
from kvpool_server.listening import listen
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.health import health_handler, reflection_handlers
from kvpool_server.master.api.http import serve_http
from kvpool_server.master.api.service import Service
from kvpool_server.master.core import Core
from kvpool_server.master.leader.election import Election, Unopposed
from kvpool_server.master.leader.etcd import Etcd
from kvpool_server.master.leader.term import LeaderTerm

logger = logging.getLogger(__name__)

_MAX_CALLS = 1 << 15
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # Otherwise a second master would share the port in silence.
    # Frees the streams of a client whose host vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.max_concurrent_streams": 1024,
}


@dataclass(frozen=True)
class MasterSettings:
    address: Address
    metrics_address: Address
    eviction: str
    caps: Caps
    etcd: Etcd | None
    etcd_key: str
    credentials: grpc.ServerCredentials | None
    admins: frozenset[str]


@dataclass(frozen=True)
class RunningMaster:
    address: Address  # As bound, since a port of 0 means any free one.
    metrics_address: Address
    task: "asyncio.Task[None]"  # It ends only if the master has failed.
    private_socket: str | None

    @property
    def local_address(self) -> Address:
        host = "127.0.0.1" if is_wildcard(self.address.host) else self.address.host
        return self.address._replace(host=host)

    def dial(self, address: Address) -> grpc.Channel:
        """For a node in this process, which has no certificate of its own."""
        return open_channel(self.private_socket or address, Tls())


class _Terms:
    """Opens an office for each term that this master wins. Between them it has an empty one."""

    def __init__(self, settings: MasterSettings, election: Election | Unopposed) -> None:
        self._settings, self._election = settings, election
        self.office = self._open(election.term)

    async def run(self) -> None:
        while True:
            if self.office.is_held():
                await self.office.run()
                logger.warning("this master no longer leads, and stands by")
                self.office = self._open(None)
            elif (term := self._election.term) is not None:
                logger.info("this master leads, in term %d", term)
                gc.collect()  # Failed calls' tracebacks hold the last term's index in cycles.
                self.office = self._open(term)
            else:
                await asyncio.sleep(0.02)

    def _open(self, term: int | None) -> LeaderTerm:
        settings, seed = self._settings, secrets.randbits(64)
        core = Core(time.monotonic, seed, settings.eviction, settings.caps, term or 0)
        return LeaderTerm(core, lambda: term is not None and self._election.term == term)


@contextlib.asynccontextmanager
async def running_master(settings: MasterSettings, has_node: bool) -> AsyncIterator[RunningMaster]:
    keep_freed_pages()
    loop = asyncio.get_running_loop()
    server = grpc.aio.server(options=[*_OPTIONS.items()], maximum_concurrent_rpcs=_MAX_CALLS)
    address = _bind(server, settings)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen("--metrics-listen", settings.metrics_address))
        private_socket = None
        if has_node and settings.credentials:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-"))
            private_socket = "unix:" + stack.enter_context(short_path(f"{folder}/master.sock"))
            server.add_insecure_port(private_socket)
        election: Election | Unopposed = Unopposed()
        if settings.etcd:
            name = f"{socket.gethostname()} {address}"
            election = Election(settings.etcd, settings.etcd_key, name)
        stack.push_async_callback(asyncio.to_thread, election.close)
        terms = _Terms(settings, election)

        async def read_status() -> dict[str, Any]:
            return terms.office.document()

        service = Service(lambda: terms.office, election.outrank, settings.admins)
        health = health_handler(lambda: terms.office.is_held())
        server.add_generic_rpc_handlers([service.handler(), health, *reflection_handlers()])
        await server.start()
        stack.push_async_callback(server.stop, None)
        http = serve_http(
            listener, lambda: asyncio.run_coroutine_threadsafe(read_status(), loop).result(5)
        )
        stack.push_async_callback(asyncio.to_thread, http.shutdown)
        running = asyncio.create_task(terms.run())
        stack.callback(running.cancel)
        metrics_address = settings.metrics_address._replace(port=listener.getsockname()[1])
        yield RunningMaster(address, metrics_address, running, private_socket)


def _bind(server: grpc.aio.Server, settings: MasterSettings) -> Address:
    address = settings.address
    with listen("--listen", address) as trial:  # gRPC's own error names no cause.
        target = str(Address(host := trial.getsockname()[0], address.port))
    try:
        if settings.credentials:
            return address._replace(port=server.add_secure_port(target, settings.credentials))
        if not is_loopback(host):
            logger.warning(
                "listening on %s without TLS: whoever reaches it can read and write every block. "
                "Give --tls-cert, --tls-key and --tls-client-ca, or keep the network closed.",
                address,
            )
        return address._replace(port=server.add_insecure_port(target))
    except RuntimeError:
        raise ConfigError(f"cannot listen on --listen {address}. Choose another port.") from None
