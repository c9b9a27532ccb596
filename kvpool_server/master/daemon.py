"""Starts and stops a master: its gRPC and HTTP servers, its election, and its terms as leader."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import secrets
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc

from kvpool_client._common.config.settings import MasterSettings
from kvpool_client._common.config.tls import Tls, read_pem
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import MAX_MESSAGE_BYTES
from kvpool_client._common.protocol.wire import short_path
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_client._common.system.address import Address, is_loopback, is_wildcard, parse_address
from kvpool_client._common.system.malloc import keep_freed_pages, return_freed_pages
from kvpool_server import reachability
from kvpool_server.listening import listen
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.health import health_handler, reflection_handlers
from kvpool_server.master.api.http import serve_http
from kvpool_server.master.api.service import MasterService
from kvpool_server.master.core import Core
from kvpool_server.master.leader.election import Election, NoElection
from kvpool_server.master.leader.etcd import Etcd
from kvpool_server.master.leader.etcd_access import EtcdEndpoint, endpoints_of, login_of
from kvpool_server.master.leader.term import LeaderTerm

logger = logging.getLogger(__name__)

_STANDBY_POLL_S = 0.02
_POLLS_PER_CLEANUP = 100
_STATUS_TIMEOUT_S = 5
_MAX_CONCURRENT_CALLS = 1 << 15
_GRPC_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # Otherwise a second master would silently share the port.
    # Frees the streams of a client whose host vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.max_concurrent_streams": 1024,
}


@dataclass(frozen=True)
class RunningMaster:
    """The addresses and the main task of a master that has started."""

    address: Address  # As bound, since a port of 0 means any free one.
    metrics_address: Address
    task: "asyncio.Task[None]"  # It ends only if the master has failed.
    private_socket: str | None  # For a node in this process, if the port needs TLS.

    @property
    def local_address(self) -> Address:
        """The address at which this host reaches the master."""
        host = "127.0.0.1" if is_wildcard(self.address.host) else self.address.host
        return self.address._replace(host=host)

    def dial(self, address: Address) -> grpc.Channel:
        """Open a channel for a node in this process, which has no certificate of its own."""
        return open_channel(self.private_socket or address, Tls())


class _Terms:
    """Runs a new LeaderTerm, with an empty index, each time that this master becomes the leader.

    On standby, `current` is a term that is never held, so that there is still a status to report.
    """

    def __init__(self, settings: MasterSettings, election: Election | NoElection) -> None:
        self._eviction = settings.eviction
        self._caps = dataclasses.replace(
            Caps.parse(settings.client_cap, settings.namespace_cap),
            default_ttl_s=settings.default_ttl,
            retain_share=settings.retain_share,
        )
        self._election = election
        self.current = self._new_term(election.term)

    async def run(self) -> None:
        while True:
            number = self._election.term
            if self.current.is_held():
                await self.current.run()
                logger.warning("this master no longer leads, and stands by")
                self.current = self._new_term(None)
            elif number is not None:
                gc.collect()  # Failed calls' tracebacks hold the last term's index in cycles.
                self.current = self._new_term(number)
            else:
                await self._stand_by()

    async def _stand_by(self) -> None:
        """Wait for a term. Meanwhile, return the memory of the last one and of refused calls."""
        for polls in itertools.count(1):
            await asyncio.sleep(_STANDBY_POLL_S)
            self._election.note_progress()
            if self._election.term is not None:
                return
            if polls == _POLLS_PER_CLEANUP:
                gc.collect()
            if polls % _POLLS_PER_CLEANUP == 0:
                return_freed_pages()

    def _new_term(self, number: int | None) -> LeaderTerm:
        if number:
            logger.info("this master leads, in term %d", number)
        seed = secrets.randbits(64)
        core = Core(
            time.monotonic, seed, self._eviction, self._caps, number or 0, wall_clock_s=time.time
        )
        return LeaderTerm(core, functools.partial(self._holds, number))

    def _holds(self, number: int | None) -> bool:
        """The loop asks this at each tick and for each message, which shows that it is not stuck.

        A timer could not show that: on a busy loop, it waits behind every message that is ready.
        """
        self._election.note_progress()
        return number is not None and self._election.term == number


@contextlib.asynccontextmanager
async def running_master(
    settings: MasterSettings, tls: Tls, has_node: bool
) -> AsyncIterator[RunningMaster]:
    """Run a master on this event loop. `has_node` says that a node runs in this process too."""
    keep_freed_pages()
    loop = asyncio.get_running_loop()
    server = grpc.aio.server(
        options=[*_GRPC_OPTIONS.items()], maximum_concurrent_rpcs=_MAX_CONCURRENT_CALLS
    )
    credentials = _server_credentials(tls, settings.tls_client_ca)
    address = _bind(server, parse_address("--listen", settings.listen), credentials)
    metrics_address = parse_address("--metrics-listen", settings.metrics_listen)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen("--metrics-listen", metrics_address))
        private_socket = None
        if has_node and credentials:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-"))
            private_socket = "unix:" + stack.enter_context(short_path(f"{folder}/master.sock"))
            server.add_insecure_port(private_socket)
        election: Election | NoElection = NoElection()
        etcd_endpoints = endpoints_of(settings, tls)
        if warning := await asyncio.to_thread(_address_warning, address, etcd_endpoints):
            logger.warning("%s", warning)
        if etcd_endpoints:
            name = f"{socket.gethostname()} {address}"
            etcd = Etcd(etcd_endpoints, login_of(settings))
            election = Election(etcd, settings.etcd_key, name)
            stack.push_async_callback(asyncio.to_thread, election.close)
            await asyncio.to_thread(election.wait_for_first_try)
        terms = _Terms(settings, election)

        async def read_status() -> dict[str, Any]:
            return terms.current.document()

        def read_status_from_thread() -> dict[str, Any]:
            return asyncio.run_coroutine_threadsafe(read_status(), loop).result(_STATUS_TIMEOUT_S)

        service = MasterService(lambda: terms.current, election.observe_term, settings.admins())
        health = health_handler(lambda: terms.current.is_held())
        server.add_generic_rpc_handlers([service.handler(), health, *reflection_handlers()])
        await server.start()
        stack.push_async_callback(server.stop, None)
        http = serve_http(listener, read_status_from_thread, lambda: election.etcd_problem)
        stack.push_async_callback(asyncio.to_thread, http.shutdown)
        running = asyncio.create_task(terms.run())
        stack.callback(running.cancel)
        metrics_address = metrics_address._replace(port=listener.getsockname()[1])
        yield RunningMaster(address, metrics_address, running, private_socket)


def _address_warning(address: Address, etcd_endpoints: list[EtcdEndpoint]) -> str | None:
    """Say why other hosts cannot reach the master, unless its pool seems to have only one host."""
    etcd_hosts = (endpoint.address.host for endpoint in etcd_endpoints)
    if reachability.is_local_only(address.host) and all(
        map(reachability.is_local_only, etcd_hosts)
    ):
        return None
    if cause := reachability.why_unreachable(address.host):
        return (
            f"nodes and agents on other hosts will not reach this master: it listens on "
            f"{address.host}, which {cause}. Give --listen an address that they can dial, or "
            f"0.0.0.0:{address.port}."
        )
    return None


def _server_credentials(tls: Tls, client_ca: str | None) -> grpc.ServerCredentials | None:
    """Return None if the master has no certificate. With `client_ca`, clients need one too."""
    if not tls.cert:
        return None
    key_and_cert = (read_pem(tls.key), read_pem(tls.cert))
    return grpc.ssl_server_credentials([key_and_cert], read_pem(client_ca), bool(client_ca))


def _bind(
    server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None
) -> Address:
    """Give the server its port, and return the address with the port that was bound."""
    # Try a plain socket first, since gRPC's own error names no cause.
    with listen("--listen", address) as trial:
        host = trial.getsockname()[0]
    target = str(Address(host, address.port))
    try:
        if credentials:
            return address._replace(port=server.add_secure_port(target, credentials))
        if not is_loopback(host):
            logger.warning(
                "listening on %s without TLS: whoever reaches it can read and write every block. "
                "Give --tls-cert, --tls-key and --tls-client-ca, or keep the network closed.",
                address,
            )
        return address._replace(port=server.add_insecure_port(target))
    except RuntimeError:
        raise ConfigError(f"cannot listen on --listen {address}. Choose another port.") from None
