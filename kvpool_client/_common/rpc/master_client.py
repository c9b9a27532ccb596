"""The blocking client of the master, and the gRPC channels that lead to a master."""

import functools
import logging
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, PURGE_S
from kvpool_client._common.rpc.failover import MasterRotation, RetryBudget, raise_if_refused
from kvpool_client._common.rpc.stream_pool import StreamPool
from kvpool_client._common.system.address import Address
from kvpool_client._common.system.fork import apart_from_forks
from kvpool_client._common.system.malloc import keep_freed_pages
from kvpool_client._common.system.numa import nearest_first
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub

logger = logging.getLogger(__name__)

T = TypeVar("T")
UnaryMethod = Callable[[MasterStub], Any]  # Picks one of the stub's unary methods.

# How long a new master may hold an admin's call, while it waits for its nodes to join.
_JOIN_WAIT_S = 4.0
# The kernel starts to time a blocked send only at its first probe, which can come this much later.
_KERNEL_DELAY_S = 0.6
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Otherwise a new channel inherits an old one's back-off, and misses a master's return.
    ("grpc.use_local_subchannel_pool", 1),
)


def open_channel(address: Address | str, tls: Tls, timeout_s: float | None = None) -> grpc.Channel:
    """Open a blocking channel to a master. A string is a target in gRPC's own notation.

    With `timeout_s`, a send that the master does not read fails within about that time.
    """
    return _open_channel_with(grpc, address, tls, _send_timeout_options(timeout_s))


def open_aio_channel(address: Address, tls: Tls) -> grpc.aio.Channel:
    """Open a channel to a master for the running event loop."""
    return _open_channel_with(grpc.aio, address, tls, {})


def _send_timeout_options(timeout_s: float | None) -> dict[str, int]:
    """Options that make the kernel end a connection whose peer has stopped reading.

    Neither a deadline nor a cancel ends a call while its message is stuck in a full socket, as a
    large one is when the master freezes. gRPC sets TCP_USER_TIMEOUT to its keep-alive timeout, but
    only if keep-alive is on. So it is on, with an interval that never passes.
    """
    if timeout_s is None:
        return {}
    send_timeout_s = max(timeout_s - _KERNEL_DELAY_S, timeout_s / 2)
    return {
        "grpc.keepalive_time_ms": 2**31 - 2,
        "grpc.keepalive_timeout_ms": math.ceil(1000 * send_timeout_s),
    }


def _open_channel_with(
    grpc_module: Any, address: Address | str, tls: Tls, extra_options: dict[str, int]
) -> Any:
    options = [*_CHANNEL_OPTIONS, *extra_options.items()]
    target = address if isinstance(address, str) else f"dns:///{address}"
    if tls:
        return grpc_module.secure_channel(target, tls.channel_credentials(), options)
    return grpc_module.insecure_channel(target, options)


class MasterConnection(Protocol):
    """A connection to one master. MasterClient throws it away at its first failure.

    A call that fails, or has no reply by its deadline, raises grpc.RpcError.
    """

    address: Address
    has_answered: bool  # Whether a Hello has succeeded on it.
    nodes_version: int | None  # From the last Hello. None makes the next call say Hello first.

    def call(self, method: UnaryMethod, request: Message, deadline: float) -> Any: ...

    def exchange(self, batch: pb.RequestBatch, deadline: float) -> pb.ReplyBatch: ...

    def close(self) -> None: ...


class _GrpcConnection:
    """A MasterConnection with one channel for unary calls, and a pool of `Exchange` streams."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.has_answered = False
        self.nodes_version: int | None = None
        self._open_channel = functools.partial(
            open_channel, address, settings.tls, settings.timeout_s
        )
        self._open_unary_channel()
        self._streams = StreamPool(self._open_channel, settings.timeout_s)

    def call(self, method: UnaryMethod, request: Message, deadline: float) -> Any:
        try:
            return method(self._stub)(request, timeout=deadline - time.monotonic())
        except ValueError as error:  # Another thread closed the channel.
            raise PoolUnavailable(f"the connection to {self.address} was closed") from error
        except KeyboardInterrupt:  # It may have left the channel locked.
            self._open_unary_channel()
            raise

    def exchange(self, batch: pb.RequestBatch, deadline: float) -> pb.ReplyBatch:
        return self._streams.exchange(batch, deadline)

    def close(self) -> None:
        self._streams.close()
        self._channel.close()

    def _open_unary_channel(self) -> None:
        self._channel = self._open_channel()
        self._stub = MasterStub(self._channel)


class MasterClient:
    """A thread-safe client that finds the leading master, and reconnects after a failure.

    Every call raises PoolUnavailable within `timeout_s` if no master answers, and ConfigError if
    the master rejects the request. A simulation passes its own `connect` and `clock`.
    """

    def __init__(
        self,
        settings: Settings,
        namespaces: Sequence[pb.Namespace] = (),
        *,
        connect: Callable[[Address, Settings], MasterConnection] = _GrpcConnection,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        keep_freed_pages()
        self._settings = settings
        self._namespaces = namespaces
        self._clock = clock
        self._masters = MasterRotation(
            settings.masters(), lambda address: connect(address, settings)
        )
        self._client_id = secrets.randbits(64)
        self.local_nodes: list[pb.Node] = []  # The memory segments that this process can map.
        self.segment_count = 0  # In the whole pool, when this client last said Hello.
        self._local_segments = nearest_first([])
        self.troubles: pb.SegmentTroubles | None = None  # They go with every batch.
        self.sends_policies = True  # False for a caller that cannot see its requests' policies.
        self.was_shed = False  # Whether an overloaded master shed any of the last batch.
        self._logged_warnings: set[str] = set()

    def describe(self, namespaces: Sequence[pb.Namespace]) -> None:
        """Replace the namespaces that this client declares. The next call sends them."""
        self._namespaces = namespaces
        if connection := self._masters.connection:
            connection.nodes_version = None

    def exchange(
        self,
        requests: Sequence[pb.Request],
        dump_reports: Sequence[pb.DumpReport] = (),
        renewals: Sequence[pb.Renewal] = (),
    ) -> Sequence[pb.Reply]:
        """Send one batch on an `Exchange` stream, and return a reply for each request."""

        def attempt(connection: MasterConnection, deadline: float) -> Sequence[pb.Reply]:
            request_batch = pb.RequestBatch(
                requests=requests,
                dump_reports=dump_reports,
                local_segments=self._local_segments(),
                client_id=self._client_id,
                sends_policies=self.sends_policies,
            )
            if renewals:
                request_batch.renewals.extend(renewals)
            if (troubles := self.troubles) is not None:
                request_batch.troubles.CopyFrom(troubles)
            reply_batch = connection.exchange(request_batch, deadline)
            self.was_shed = reply_batch.is_shed
            if reply_batch.nodes_version != connection.nodes_version:
                connection.nodes_version = None
            for reply in reply_batch.replies:
                _fill_in_hosts(reply.nodes, connection.address)
            return reply_batch.replies

        return self._with_failover(attempt)

    def parse_sizes(self, sizes: Mapping[str, str]) -> Mapping[str, int]:
        """Have the master convert size settings to bytes. This also refreshes `local_nodes`."""
        return self._with_failover(functools.partial(self._say_hello, sizes)).size_bytes

    def list_nodes(self) -> Sequence[pb.Node]:
        """Return every segment of the pool. This also refreshes `local_nodes`."""
        return self._with_failover(functools.partial(self._say_hello, {})).nodes

    def knows_policies(self) -> bool:
        """False for a master that would ignore a purge's selector or wipe."""
        return self._with_failover(functools.partial(self._say_hello, {})).knows_policies

    def lends_scratch(self) -> bool:
        """False for a master that would refuse a request of kind `scratch`."""
        return self._with_failover(functools.partial(self._say_hello, {})).lends_scratch

    # The unary RPCs, which kvpool.proto describes. Each raises KeyError for NOT_FOUND.

    def purge(self, request: pb.PurgeRequest) -> pb.PurgeReply:
        return self._call(lambda stub: stub.Purge, request, pb.PurgeReply, 2 * PURGE_S)

    def pin(self, request: pb.PinRequest) -> pb.SelectionReply:
        return self._call(lambda stub: stub.Pin, request, pb.SelectionReply, 2 * PURGE_S)

    def prefetch(self, request: pb.PrefetchRequest) -> pb.SelectionReply:
        self.list_nodes()
        request.local_segments[:] = self._local_segments()
        return self._call(lambda stub: stub.Prefetch, request, pb.SelectionReply, 2 * PURGE_S)

    def set_quota(self, request: pb.SetQuotaRequest) -> pb.Quota:
        return self._call(lambda stub: stub.SetQuota, request, pb.Quota, _JOIN_WAIT_S)

    def list_contents(self, request: pb.ListRequest) -> pb.ListReply:
        return self._call(lambda stub: stub.List, request, pb.ListReply, 2 * PURGE_S)

    def capture(self, request: pb.CaptureRequest) -> pb.CaptureReply:
        return self._call(lambda stub: stub.Capture, request, pb.CaptureReply)

    def drain(self, request: pb.DrainRequest) -> pb.DrainReply:
        return self._call(lambda stub: stub.Drain, request, pb.DrainReply, _JOIN_WAIT_S)

    def forget(self, request: pb.ForgetRequest) -> pb.ForgetReply:
        return self._call(lambda stub: stub.Forget, request, pb.ForgetReply, _JOIN_WAIT_S)

    def pause(self, request: pb.PauseRequest) -> pb.PauseReply:
        return self._call(lambda stub: stub.Pause, request, pb.PauseReply, _JOIN_WAIT_S)

    def explain(self, request: pb.ExplainRequest) -> pb.ExplainReply:
        return self._call(lambda stub: stub.Explain, request, pb.ExplainReply)

    def get_dump_report(self, request: pb.GetDumpReportRequest) -> pb.GetDumpReportReply:
        return self._call(
            lambda stub: stub.GetDumpReport, request, pb.GetDumpReportReply, request.wait_ms / 1000
        )

    def score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        return self._call(lambda stub: stub.Score, request, pb.ScoreReply)

    def watch(self, request: pb.WatchRequest) -> pb.WatchReply:
        return self._call(lambda stub: stub.Watch, request, pb.WatchReply, request.wait_ms / 1000)

    def report(self, request: pb.ReportRequest) -> None:
        request.client_id = self._client_id
        request.local_segments.extend(node.segment_id for node in self.local_nodes)
        self._call(lambda stub: stub.Report, request, pb.Empty)

    def status(self) -> pb.StatusReply:
        return self._call(lambda stub: stub.Status, pb.Empty(), pb.StatusReply)

    def close(self) -> None:
        if connection := self._masters.shut_down():
            connection.close()

    def _call(
        self, method: UnaryMethod, request: Message, reply_type: type[T], wait_s: float = 0.0
    ) -> T:
        """`wait_s` is time that the master may take on purpose, which is added to the timeout."""
        reply = self._with_failover(
            lambda connection, deadline: connection.call(method, request, deadline + wait_s)
        )
        assert isinstance(reply, reply_type)
        return reply

    @apart_from_forks
    def _with_failover(self, attempt: Callable[[MasterConnection, float], T]) -> T:
        """Call `attempt(connection, deadline)` for each master in turn, until one answers."""
        budget = RetryBudget(self._settings, self._masters, self._clock)
        while True:
            connection = self._masters.get_or_connect()
            try:
                if connection.nodes_version is None:
                    self._say_hello({}, connection, budget.hello_deadline())
                return attempt(connection, budget.deadline)
            except grpc.RpcError as error:
                raise_if_refused(error)
                if connection.has_answered and error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise ConfigError(
                        f"the master at {connection.address} is too old for this call. Upgrade it."
                    ) from None
                if self._masters.move_past(connection):
                    connection.close()
                budget.record_failure(connection.address, error, connection.has_answered)

    def _say_hello(
        self, sizes: Mapping[str, str], connection: MasterConnection, deadline: float
    ) -> pb.HelloReply:
        """Declare this client's namespaces, and learn which segments are on its host."""
        namespaces = self._namespaces
        request = pb.HelloRequest(
            protocol_version=PROTOCOL_VERSION, namespaces=namespaces, sizes=sizes
        )
        reply: pb.HelloReply = connection.call(lambda stub: stub.Hello, request, deadline)
        _fill_in_hosts(reply.nodes, connection.address)
        connection.has_answered = True
        connection.nodes_version = reply.nodes_version
        if self._namespaces is not namespaces:  # Another thread called `describe` meanwhile.
            connection.nodes_version = None
        for warning in set(reply.warnings) - self._logged_warnings:
            self._logged_warnings.add(warning)
            logger.warning("kvpool: %s", warning)
        self.segment_count = len(reply.nodes)
        self.local_nodes = [
            segment
            for segment in reply.nodes
            if not segment.is_disk and self._settings.local_socket(segment.socket_path)
        ]
        self._local_segments = nearest_first(self.local_nodes)
        return reply


def _fill_in_hosts(segments: Sequence[pb.Node], master_address: Address) -> None:
    """Give the master's host to each segment that has none, as the protocol specifies."""
    for segment in segments:
        segment.host = segment.host or master_address.host
