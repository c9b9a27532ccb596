"""Chooses, opens and closes the transport to each segment."""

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

# One step in opening a route, and a function that runs a step, on the given threads or at once.
_Step = Callable[[], None]
_StepRunner = Callable[[DaemonThreads, Route, _Step], None]


class TransportPool:
    """The routes to the segments that are in use. Thread-safe.

    Its threads never wait for a node, since native coroutines do all the I/O. A route that has
    failed is kept until the next prune, so that transfers meanwhile fail at once.
    """

    def __init__(self, settings: Settings, plane: DataPlane) -> None:
        self._settings = settings
        self._plane = plane
        self.nics = Nics(settings, plane)
        self._routes: dict[int, Route] = {}  # By segment id.
        self._lock = threading.Lock()
        self._pinning_device: Device | None = None
        self._last_problem = ""
        # Separate threads, so that slow DNS or a starting Transfer Engine delays no other route.
        self._opener = DaemonThreads("kvpool-open", 1)
        self._resolvers = DaemonThreads("kvpool-resolve", 2)
        self._nic_opener = DaemonThreads("kvpool-open-nic", 1)

    def get(self, node: pb.Node) -> Route:
        """Return the route to a segment, without waiting. A new route opens in the background."""
        with self._lock:
            if node.segment_id not in self._routes:
                route = self._new_route(node)
                step = functools.partial(self._open, route, self._in_background)
                self._in_background(self._opener, route, step)
                self._routes[node.segment_id] = route
            return self._routes[node.segment_id]

    def open_now(self, node: pb.Node) -> Route:
        """Open a new route to a segment on this thread. Raises OSError or ConfigError."""
        route = self._new_route(node)
        self._open(route, _run_at_once)
        with self._lock:
            self._routes[node.segment_id] = route
        return route

    def is_local(self, node: pb.Node) -> bool:
        """Whether the segment is reached without the network."""
        return self._local_socket(node) is not None

    def needs_nic(self, node: pb.Node) -> bool:
        """Whether the Transfer Engine is the way to this segment."""
        protocol = self._settings.protocol or node.protocol
        return not (node.is_disk or protocol == "tcp" or self._local_socket(node))

    def routes(self) -> list[Route]:
        with self._lock:
            return [*self._routes.values()]

    def paths(self) -> dict[str, str]:
        """Return the name of the transport to each node's memory, for those that are open."""
        return {
            route.node.name: route.path
            for route in self.routes()
            if route.link.is_open and not route.node.is_disk
        }

    def pin_for(self, device: Device) -> None:
        """Have a device pin each segment that is mapped here, now or later."""
        with self._lock:
            self._pinning_device = device
            for route in self._routes.values():
                route.link.pin_for(device)

    def prune(self, idle_s: float) -> None:
        """Remove the routes that have failed or are idle, and time out those that are opening."""
        ended = []
        with self._lock:
            for segment_id, route in [*self._routes.items()]:
                if route.link.is_closed or route.link.is_idle(idle_s):
                    del self._routes[segment_id]
                    ended.append(route.link)
                elif route.path == "none" and time.monotonic() > route.open_by:
                    # The transfers that wait for it fail, and the route goes on opening.
                    ended.append(route.link)
                    route.link = self._new_link(route.node)
        for link in ended:
            link.close()
        self.nics.prune()

    def close(self) -> None:
        """Stop its threads and NICs. Call it once the data plane is closed."""
        for threads in (self._opener, self._resolvers, self._nic_opener):
            threads.close()
        with self._lock:
            self._routes = {}
        self.nics.close()

    def _new_route(self, node: pb.Node) -> Route:
        # A copy, since the original would keep its whole reply alive.
        node = pb.Node.FromString(node.SerializeToString())
        return Route(node, self._new_link(node), time.monotonic() + self._settings.timeout_s)

    def _new_link(self, node: pb.Node) -> Link:
        link = self._plane.add_link(node.name, node.segment_id)
        if self._pinning_device:
            link.pin_for(self._pinning_device)
        return link

    def _in_background(self, threads: DaemonThreads, route: Route, step: _Step) -> None:
        """Run a step on `threads`. If it fails, log why and close the route's link."""

        def try_step() -> None:
            try:
                step()
            except Exception as error:
                problem = f"kvpool cannot reach node {route.node.name}: {error}"
                if problem != self._last_problem:
                    is_bug = not isinstance(error, OSError | ConfigError)
                    logger.error("%s", problem, exc_info=is_bug)
                self._last_problem = problem
                route.open_by = math.inf
                with self._lock:
                    link = route.link
                link.close()

        threads.submit(try_step)

    def _open(self, route: Route, run_step: _StepRunner) -> None:
        """Choose the transport and open it. `run_step` runs the steps that can take long."""
        node = route.node
        socket_path = self._local_socket(node)
        if socket_path and not node.is_disk:
            with self._opening(route, "shm") as link:
                link.open_shm(socket_path)
            return
        step = functools.partial(self._open_by_network, route, socket_path, run_step)
        if _is_numeric(node.host):
            step()
        else:
            run_step(self._resolvers, route, step)

    def _open_by_network(
        self, route: Route, socket_path: str | None, run_step: _StepRunner
    ) -> None:
        node = route.node
        try:
            host = resolve(Address(node.host, node.port))[1]
        except OSError:
            if not socket_path:
                raise
            host = ""  # A disk on this host needs TCP only if its node has no read buffer.
        if node.is_disk:
            with self._opening(route, "disk") as link:
                link.open_disk(host, node.port, socket_path or "")
        elif (self._settings.protocol or node.protocol) == "tcp":
            with self._opening(route, "tcp") as link:
                link.open_tcp(host, node.port)
        else:
            route.open_by = time.monotonic() + self._settings.timeout_s + _NIC_START_S
            run_step(self._nic_opener, route, functools.partial(self._open_with_nic, route, host))

    def _open_with_nic(self, route: Route, host: str) -> None:
        node = route.node
        protocol = self._settings.protocol
        if protocol not in (None, node.protocol):
            raise ConfigError(
                f"protocol={protocol!r} was asked for, but the node serves {node.protocol!r}. "
                f"Start it with --protocol {protocol}."
            )
        nic = self.nics.get_or_start(node.protocol, Address(host, node.port))
        transfer_engine = str(Address(node.host, node.engine_port))
        with self._opening(route, node.protocol) as link:
            link.open_nic(nic, host, node.port, transfer_engine, node.engine_base)

    @contextlib.contextmanager
    def _opening(self, route: Route, path: str) -> Iterator[Link]:
        """Record the chosen transport, and yield the link to open with it."""
        logger.info("kvpool reaches node %s by %s", route.node.name, path)
        with self._lock:  # Otherwise a prune could replace the link meanwhile.
            route.path = path
            yield route.link

    def _local_socket(self, node: pb.Node) -> str | None:
        """Return the path of a segment's Unix socket, if its node is on this host.

        The file alone does not prove that: a network file system shows other hosts' sockets too.
        """
        path = self._settings.local_socket(node.socket_path)
        return path if path and _has_listener(path) else None


def _run_at_once(threads: DaemonThreads, route: Route, step: _Step) -> None:
    step()


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _has_listener(socket_path: str) -> bool:
    """Whether a process listens on a Unix socket.

    It connects a datagram socket, which is refused if nothing listens, and otherwise fails for its
    wrong type. So it neither waits for the node nor costs it anything.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            with short_path(socket_path) as name:
                probe.connect(name)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True
