"""Agent, the public class that puts and gets blocks."""

import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from kvpool_client._agent import replies
from kvpool_client._agent.calls import read_blocks, run_put
from kvpool_client._agent.put import Put
from kvpool_client._agent.replies import PutOutcome as PutOutcome
from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.config.settings import AgentNamespace, Settings, Size
from kvpool_client._common.config.sources import Config
from kvpool_client._common.config.tls import File
from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_TIMEOUT_S, SLOWEST_BYTES_PER_S
from kvpool_client._common.protocol.identifiers import Key, NamespaceId
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._common.protocol.messages import purpose_request
from kvpool_client._common.protocol.policy import duration_ms, make_policy
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch, BlockCache
from kvpool_client._memory.paged import Blocks
from kvpool_client._memory.views import View
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.manager import TransferManager


class Agent:
    """Puts and gets blocks. One agent serves any number of threads, but only its own process.

    Keys are bytes or str, in prefix order. A value is a tensor, array or other buffer, or a list
    of them. A call that reaches no master raises PoolUnavailable within `timeout_s`; trouble with
    a node or a key shows in that key's result. A setting that is left out comes from its KVPOOL_
    variable, the `config` file or its default; docs/settings.md lists them.
    """

    def __init__(
        self,
        master: str | None = None,
        namespace: str | None = None,
        timeout_s: float | None = None,
        *,
        config: File | None = None,
        tenant_id: str | None = None,
        cache_prefix: str | None = None,
        shared_memory: bool | None = None,
        socket_dir: File | None = None,
        protocol: str | None = None,
        device_name: str | None = None,
        global_segment_size: Size | None = None,
        local_buffer_size: Size | None = None,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        advertise: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        sources = Config(given).log_notices()
        self._settings = sources.build(Settings)
        self._namespace = make_namespace(sources.build(AgentNamespace).fields())
        self._namespace_id = NamespaceId(self._namespace.id)
        self._pid = os.getpid()
        self._master = MasterClient(self._settings, [self._namespace])
        self._transfers = TransferManager(self._settings)
        self._upkeep = Upkeep(self._settings, self._master, self._transfers)
        self._close = weakref.finalize(self, _close, self._pid, self._upkeep)

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @property
    def paths(self) -> dict[str, str]:
        """How this agent reaches each node that it is using: "shm", or a protocol."""
        return self._transfers.transports.paths()

    def register(self, buffer: Any) -> None:
        """Let a NIC read this memory without staging. The agent keeps it alive until it closes."""
        self._check_open()
        if (view := View.of(buffer)).device is None:  # A device's tensor is read only as a cache.
            self._transfers.register([view.span()])

    def register_cache(self, layers: Iterable[Any] | Mapping[str, Any]) -> BlockCache:
        """Describe a paged cache once: a tensor or array a layer, blocks on the first axis."""
        cache = BlockCache(layers)
        self._check_open()
        self._transfers.register(view.span() for view in cache._paged.views)
        return cache

    def exists(self, keys: Iterable[Key]) -> list[bool]:
        """Whether the pool has each key."""
        return replies.presence(self._ask(self._lookup_request(keys)))

    def match_prefix(self, keys: Iterable[Key]) -> int:
        """How many leading keys are present."""
        return replies.prefix_length(self._ask(self._lookup_request(keys)))

    def sizes(self, keys: Iterable[Key]) -> list[int | None]:
        """The size in bytes of each key's value, or None where a get would miss.

        Like a get, and unlike `exists`, it counts as a use of the blocks.
        """
        return replies.value_sizes(self._ask(self._locate_request(keys)))

    def put(
        self,
        keys: Iterable[Key],
        values: Blocks | Iterable[Any],
        after: Key | None = None,
        *,
        ttl_s: float | None = None,
        retain_s: float | None = None,
        tags: Iterable[str] = (),
    ) -> list[PutOutcome]:
        """Store the keys that the pool lacks. `after` is the key before the first.

        All the blocks, new or not, expire `ttl_s` from now at the earliest, are retained for
        `retain_s`, and can be purged by any of `tags`.
        """
        put = self._new_put(keys, values, after, ttl_s, retain_s, tags)
        return replies.put_outcomes(run_put(self._master, self._transfers, put))

    def get(self, keys: Iterable[Key], into: Blocks | Iterable[Any]) -> list[bool]:
        """Fill each destination with exactly the bytes put under its key, or else with zeros."""
        request, batch = self._get_arguments(keys, into)
        reply = self._ask(request)
        replies.check_sizes(reply, batch)
        return replies.hits(read_blocks(self._master, self._transfers, request, reply, batch))

    def retain(self, keys: Iterable[Key], seconds: float) -> int:
        """Keep a prefix ahead of all unretained blocks. Returns how many leading keys are retained.

        0 seconds releases them.
        """
        return self._ask(self._retain_request(keys, seconds)).retained_keys

    def prefetch(self, keys: Iterable[Key]) -> None:
        """Start to bring the blocks into memory on this host, and return at once."""
        self._ask(self._prefetch_request(keys))

    def dump_report(self, request_id: str, wait_s: float = 0.0) -> dict[str, Any] | None:
        """What vLLM stored for a recent request, by the id in its response; None if unknown.

        Waits up to `wait_s` for the request to be finished with no block pending.
        """
        request = self._dump_report_request(request_id, wait_s)
        try:
            return replies.dump_report(self._master.get_dump_report(request))
        except KeyError:
            return None

    def _ask(self, request: pb.Request) -> pb.Reply:
        return self._master.exchange([request])[0]

    # The rest check a call's arguments and build its request, for AsyncAgent too. None waits.

    def _new_put(
        self,
        keys: Iterable[Key],
        values: Blocks | Iterable[Any],
        after: Key | None,
        ttl_s: float | None,
        retain_s: float | None,
        tags: Iterable[str],
    ) -> Put:
        self._check_open()
        is_plain = ttl_s is None and retain_s is None and isinstance(tags, tuple) and not tags
        policy = None if is_plain else make_policy(ttl_s, retain_s, tags)
        packed_keys = pack_keys(keys)
        batch = Batch(values, len(packed_keys) // KEY_BYTES, writable=False)
        transfer_s = batch.values.stored_bytes / SLOWEST_BYTES_PER_S
        timeout_s = min(2 * self._settings.timeout_s + transfer_s + 1, MAX_TIMEOUT_S)
        parent = None if after is None else pack_keys([after])
        return Put(self._namespace_id, packed_keys, batch, timeout_s, parent, policy)

    def _get_arguments(
        self, keys: Iterable[Key], into: Blocks | Iterable[Any]
    ) -> tuple[pb.Request, Batch]:
        request = self._locate_request(keys)
        return request, Batch(into, len(request.keys) // KEY_BYTES, writable=True)

    def _lookup_request(self, keys: Iterable[Key]) -> pb.Request:
        request = self._request(keys)
        request.lookup.SetInParent()
        return request

    def _locate_request(self, keys: Iterable[Key]) -> pb.Request:
        request = self._request(keys)
        request.locate.SetInParent()
        return request

    def _retain_request(self, keys: Iterable[Key], seconds: float) -> pb.Request:
        self._check_open()
        policy = pb.Policy(retain_ms=duration_ms("seconds", seconds))
        return purpose_request(pb.RETAIN, self._namespace_id, pack_keys(keys), policy)

    def _prefetch_request(self, keys: Iterable[Key]) -> pb.Request:
        self._check_open()
        return purpose_request(pb.PREFETCH, self._namespace_id, pack_keys(keys))

    def _dump_report_request(self, request_id: str, wait_s: float) -> pb.GetDumpReportRequest:
        self._check_open()
        if not 0 <= wait_s <= MAX_TIMEOUT_S:
            raise ValueError(f"wait_s={wait_s!r} must be 0 to {MAX_TIMEOUT_S} seconds")
        return pb.GetDumpReportRequest(request_id=request_id, wait_ms=int(1000 * wait_s))

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("an Agent does not survive a fork; make one in each process")
        if not self._close.alive:
            raise RuntimeError("this Agent is closed")

    def _request(self, keys: Iterable[Key]) -> pb.Request:
        self._check_open()
        return pb.Request(namespace_id=self._namespace_id, keys=pack_keys(keys))


def _close(pid: int, upkeep: Upkeep) -> None:
    """A forked child must not close its parent's connections and embedded node."""
    if os.getpid() == pid:
        upkeep.close()
