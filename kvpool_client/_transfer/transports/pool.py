"""Chooses, opens and retires the transport to each node."""

import contextlib
import functools
import ipaddress
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.wire import short_path
from kvpool_client._common.system.address import Address, resolve
from kvpool_client._native import DataPlane, Device, Link
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.threads import DaemonThreads
from kvpool_client._transfer.transports.nics import Nics
from kvpool_client._transfer.transports.route import Route

logger = logging.getLogger(__name__)

# How long transfers wait for the Transfer Engine to start and register a cache, beyond the timeout.
_NIC_START_S = 30.0

_Step = Callable[[], None]
_RunOn = Callable[[DaemonThreads, Route, _Step], None]


class TransportPool:
    """A route to each segment that is in use. Thread-safe.

    Its threads never wait for a node: native coroutines do all the talking. A route that has failed
    stands until the next prune, so that calls meanwhile fail at once.
    """

    def __init__(self, settings: Settings, plane: DataPlane) -> None:
        self._settings, self._plane = settings, plane
        self.nics = Nics(settings, plane)
        self._routes: dict[int, Route] = {}  # By segment id.
        self._lock = threading.Lock()
        self._pinning_device: Device | None = None
        self._last_problem = ""
        # Apart, so that a slow name or a Transfer Engine that is starting delays no other route.
        self._opener = DaemonThreads("kvpool-open", 1)
        self._resolvers = DaemonThreads("kvpool-resolve", 2)
        self._nic_opener = DaemonThreads("kvpool-open-nic", 1)

    def get(self, node: pb.Node) -> Route:
        """Never waits: a new route opens in the background."""
        with self._lock:
            if node.segment_id not in self._routes:
                route = self._new_route(node)
                self._in_background(self._opener, route, functools.partial(self._open, route))
                self._routes[node.segment_id] = route
            return self._routes[node.segment_id]

    def open_now(self, node: pb.Node) -> Route:
        """As get() for a node that has no route yet, but it raises OSError or ConfigError."""
        route = self._new_route(node)
        self._open(route, run_on=lambda threads, route, step: step())
        with self._lock:
            self._routes[node.segment_id] = route
        return route

    def needs_nic(self, node: pb.Node) -> bool:
        """Whether the Transfer Engine is the way to this segment."""
        protocol = self._settings.protocol or node.protocol
        return not (node.is_disk or protocol == "tcp" or self._local_socket(node))

    def paths(self) -> dict[str, str]:
        with self._lock:
            routes = [*self._routes.values()]
        return {r.node.name: r.path for r in routes if r.link.is_open and not r.node.is_disk}

    def pin_for(self, device: Device) -> None:
        """Have a device pin each segment that is mapped here, now or later."""
        with self._lock:
            self._pinning_device = device
            for route in self._routes.values():
                route.link.pin_for(device)

    def prune(self, idle_s: float) -> None:
        ended = []
        with self._lock:
            for segment_id, route in [*self._routes.items()]:
                if route.link.is_closed or route.link.is_idle(idle_s):
                    ended.append(self._routes.pop(segment_id).link)
                elif route.path == "none" and time.monotonic() > route.open_by:
                    # The transfers that wait for it fail, and its opening goes on.
                    ended.append(route.link)
                    route.link = self._new_link(route.node)
        for link in ended:
            link.close()
        self.nics.prune()

    def close(self) -> None:
        """Call it once the data plane is closed."""
        for threads in (self._opener, self._resolvers, self._nic_opener):
            threads.close()
        with self._lock:
            self._routes = {}
        self.nics.close()

    def _new_route(self, node: pb.Node) -> Route:
        node = pb.Node.FromString(node.SerializeToString())  # Lets go of the reply that it is in.
        return Route(node, self._new_link(node), time.monotonic() + self._settings.timeout_s)

    def _new_link(self, node: pb.Node) -> Link:
        link = self._plane.add_link(node.name, node.segment_id)
        if self._pinning_device:
            link.pin_for(self._pinning_device)
        return link

    def _in_background(self, threads: DaemonThreads, route: Route, step: _Step) -> None:
        def try_step() -> None:
            try:
                step()
            except Exception as error:
                problem = f"kvpool cannot reach node {route.node.name}: {error}"
                if problem != self._last_problem:
                    is_bug = not isinstance(error, OSError | ConfigError)
                    logger.error("%s", problem, exc_info=is_bug)
                self._last_problem, route.open_by = problem, math.inf
                with self._lock:
                    link = route.link
                link.close()

        threads.submit(try_step)

    def _open(self, route: Route, run_on: _RunOn | None = None) -> None:
        """Chooses the transport. `run_on` runs the steps that can take long."""
        node, run = route.node, run_on or self._in_background
        socket_path = self._local_socket(node)

        def open_by_network() -> None:
            host = ""
            with contextlib.suppress(OSError) if socket_path else contextlib.nullcontext():
                host = resolve(Address(node.host, node.port))[1]  # A local disk seldom needs it.
            if node.is_disk:
                with self._opening(route, "disk") as link:
                    link.open_disk(host, node.port, socket_path or "")
            elif (self._settings.protocol or node.protocol) == "tcp":
                with self._opening(route, "tcp") as link:
                    link.open_tcp(host, node.port)
            else:
                route.open_by = time.monotonic() + self._settings.timeout_s + _NIC_START_S
                run(self._nic_opener, route, functools.partial(self._open_with_nic, route, host))

        if socket_path and not node.is_disk:
            with self._opening(route, "shm") as link:
                link.open_shm(socket_path)
        elif _is_numeric(node.host):
            open_by_network()
        else:
            run(self._resolvers, route, open_by_network)

    def _open_with_nic(self, route: Route, host: str) -> None:
        node, protocol = route.node, self._settings.protocol
        if protocol not in (None, node.protocol):
            raise ConfigError(
                f"protocol={protocol!r} was asked for, but the node serves {node.protocol!r}. "
                f"Start it with --protocol {protocol}."
            )
        nic = self.nics.towards(node.protocol, Address(host, node.port))
        engine = str(Address(node.host, node.engine_port))
        with self._opening(route, node.protocol) as link:
            link.open_nic(nic, host, node.port, engine, node.engine_base)

    @contextlib.contextmanager
    def _opening(self, route: Route, path: str) -> Iterator[Link]:
        logger.info("kvpool reaches node %s by %s", route.node.name, path)
        with self._lock:  # Or a prune could replace the link meanwhile.
            route.path = path
            yield route.link

    def _local_socket(self, node: pb.Node) -> str | None:
        """A folder on a network file system shows sockets that only another host can open."""
        path = self._settings.local_socket(node.socket_path)
        return path if path and _has_listener(path) else None


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _has_listener(socket_path: str) -> bool:
    """A datagram socket is refused if nothing listens, and else told that its type is wrong.

    So this neither waits for the node nor costs it anything.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            with short_path(socket_path) as name:
                probe.connect(name)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True
