"""A connection to the master that bounds every wait and mends itself."""

import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.protocol.constants import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    PURGE_S,
    SERVICE,
)
from kvpool_client._common.rpc.connect_errors import stranger_in
from kvpool_client._common.rpc.streams import Streams
from kvpool_client._common.rpc.tls import Tls
from kvpool_client._common.system.address import Address
from kvpool_client._common.system.malloc import keep_freed_pages
from kvpool_client._common.system.numa import nearest_first
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub

logger = logging.getLogger(__name__)

T = TypeVar("T")
Method = Callable[[MasterStub], Any]  # Picks one of the stub's unary methods.

# How long a new master may hold an admin's call, while it waits for its nodes to join.
_JOIN_WAIT_S = 4.0
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)
_START_ONE = "Start one with 'kvpool serve', or correct the address or the TLS settings."


def open_channel(address: Address | str, tls: Tls) -> grpc.Channel:
    """A string is a target in gRPC's own notation."""
    options = {
        "grpc.max_receive_message_length": -1,
        "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        # Otherwise a new channel inherits an old one's back-off, and misses a master's return.
        "grpc.use_local_subchannel_pool": 1,
    }
    target = address if isinstance(address, str) else f"dns:///{address}"
    if tls:
        return grpc.secure_channel(target, tls.channel_credentials(), [*options.items()])
    return grpc.insecure_channel(target, [*options.items()])


class _Session:
    """The connections to one master. They are thrown away at the first failure."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.is_greeted = False
        self.nodes_version: int | None = None
        self._connect = functools.partial(open_channel, address, settings.tls)
        self._open()
        self.streams = Streams(self._connect, f"/{SERVICE}/Exchange", settings.timeout_s)

    def call(self, method: Method, request: Message, deadline: float) -> Any:
        try:
            return method(self._stub)(request, timeout=deadline - time.monotonic())
        except ValueError as error:  # Another thread closed the channel.
            raise PoolUnavailable(f"the connection to {self.address} was closed") from error
        except KeyboardInterrupt:  # It may have left the channel locked.
            self._open()
            raise

    def name_hosts(self, nodes: Sequence[pb.Node]) -> None:
        for node in nodes:
            node.host = node.host or self.address.host

    def close(self) -> None:
        self.streams.close()
        self._channel.close()

    def _open(self) -> None:
        self._channel = self._connect()
        self._stub = MasterStub(self._channel)


class MasterClient:
    """Thread-safe. Every call raises PoolUnavailable within timeout_s if no master answers."""

    def __init__(self, settings: Settings, namespaces: Sequence[pb.Namespace] = ()) -> None:
        keep_freed_pages()
        self._settings = settings
        self._namespaces = namespaces
        self._addresses = settings.masters()
        self._session: _Session | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._client_id = secrets.randbits(64)
        self._local_segments = nearest_first([])
        self.local_nodes: list[pb.Node] = []
        self._warned: set[str] = set()

    def describe(self, namespaces: Sequence[pb.Namespace]) -> None:
        """Introduce these namespaces, in place of the earlier ones, with the next call."""
        self._namespaces = namespaces
        if session := self._session:
            session.nodes_version = None

    def exchange(
        self, requests: Sequence[pb.Request], dump_reports: Sequence[pb.DumpReport] = ()
    ) -> Sequence[pb.Reply]:
        def attempt(session: _Session, deadline: float) -> Sequence[pb.Reply]:
            message = pb.RequestBatch(
                requests=requests,
                dump_reports=dump_reports,
                local_segments=self._local_segments(),
                client_id=self._client_id,
            )
            answer = session.streams.exchange(message.SerializeToString(), deadline)
            batch = pb.ReplyBatch.FromString(answer)
            if batch.nodes_version != session.nodes_version:
                session.nodes_version = None
            for reply in batch.replies:
                session.name_hosts(reply.nodes)
            return batch.replies

        return self._run(attempt)

    def parse_sizes(self, sizes: Mapping[str, str]) -> Mapping[str, int]:
        """Have the master read size settings. This also refreshes local_nodes."""
        return self._run(lambda session, deadline: self._greet(session, deadline, sizes)).size_bytes

    def list_nodes(self) -> Sequence[pb.Node]:
        return self._run(lambda session, deadline: self._greet(session, deadline, {})).nodes

    # The unary RPCs, which kvpool.proto describes. Each raises KeyError for NOT_FOUND.

    def purge(self, request: pb.PurgeRequest) -> pb.PurgeReply:
        return self._call(lambda stub: stub.Purge, request, pb.PurgeReply, PURGE_S)

    def drain(self, request: pb.DrainRequest) -> pb.DrainReply:
        return self._call(lambda stub: stub.Drain, request, pb.DrainReply, _JOIN_WAIT_S)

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
        self._call(lambda stub: stub.Report, request, pb.Empty)

    def status(self) -> pb.StatusReply:
        return self._call(lambda stub: stub.Status, pb.Empty(), pb.StatusReply)

    def close(self) -> None:
        self._closed = True
        self._discard(self._session)

    def _call(
        self, method: Method, request: Message, reply_type: type[T], wait_s: float = 0.0
    ) -> T:
        """`wait_s` is time that the master may take on purpose, which is added to the timeout."""
        reply = self._run(lambda session, until: session.call(method, request, until + wait_s))
        assert isinstance(reply, reply_type)
        return reply

    def _run(self, attempt: Callable[[_Session, float], T]) -> T:
        # The margin is for noticing the failure and raising it, still within timeout_s.
        deadline = time.monotonic() + self._settings.timeout_s * 0.95
        # A connection may have died while it was idle, which says nothing about the master now.
        tries_left = len(self._addresses) + (self._session is not None)
        strangers: dict[Address, str] = {}
        while True:
            session = self._current_session()
            tries_left -= 1
            try:
                if session.nodes_version is None:
                    now = time.monotonic()
                    share = (deadline - now) / min(tries_left + 1, len(self._addresses))
                    self._greet(session, now + share, {})
                return attempt(session, deadline)
            except grpc.RpcError as error:
                if error.code() in _REFUSALS:
                    raise ConfigError(error.details()) from None
                if error.code() == grpc.StatusCode.NOT_FOUND:
                    raise KeyError(error.details()) from None
                self._discard(session)
                if not session.is_greeted and (stranger := stranger_in(error)):
                    strangers[session.address] = f"What listens at {session.address} is {stranger}."
                if tries_left <= 0 or time.monotonic() >= deadline:
                    details = "" if session.address in strangers else f" ({error.details()})"
                    raise PoolUnavailable(
                        f"no kvpool master answers at {self._settings.master}{details}. "
                        + (" ".join(strangers.values()) or _START_ONE)
                    ) from None

    def _current_session(self) -> _Session:
        with self._lock:
            if self._closed:
                raise PoolUnavailable("the connection to the pool is closed")
            if self._session is None:
                self._session = _Session(self._addresses[0], self._settings)
            return self._session

    def _discard(self, session: _Session | None) -> None:
        with self._lock:
            if session is None or session is not self._session:
                return
            self._session = None
            self._addresses.append(self._addresses.pop(0))
        session.close()

    def _greet(self, session: _Session, deadline: float, sizes: Mapping[str, str]) -> pb.HelloReply:
        request = pb.HelloRequest(
            protocol_version=PROTOCOL_VERSION, namespaces=self._namespaces, sizes=sizes
        )
        reply: pb.HelloReply = session.call(lambda stub: stub.Hello, request, deadline)
        session.name_hosts(reply.nodes)
        session.is_greeted, session.nodes_version = True, reply.nodes_version
        for warning in set(reply.warnings) - self._warned:
            self._warned.add(warning)
            logger.warning("kvpool: %s", warning)
        memories = (node for node in reply.nodes if not node.is_disk)
        self.local_nodes = [n for n in memories if self._settings.local_socket(n.socket_path)]
        self._local_segments = nearest_first(self.local_nodes)
        return reply
