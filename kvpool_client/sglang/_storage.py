"""KVPoolStorage, which turns HiCache's calls into lookups, loads and saves of shards."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.observability.metrics_collector import StorageMetrics
from sglang.srt.runtime_context import get_memory

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_BATCH_KEYS
from kvpool_client._common.protocol.identifiers import PackedKeys
from kvpool_client._common.protocol.messages import outcomes_of
from kvpool_client._engine.block_format import Unsupported
from kvpool_client._engine.jobs import JobResult
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.sglang._hit_rule import Flags, longest, usable_lengths
from kvpool_client.sglang._namespaces import RankNamespaces
from kvpool_client.sglang._options import StorageOptions
from kvpool_client.sglang._pages import KV, HostPool
from kvpool_client.sglang._patches import SchedulerPatches
from kvpool_client.sglang._requests import LoadStep, Match, RequestRecords
from kvpool_client.sglang._retention import RetentionHints
from kvpool_client.sglang._store import Lookup, PageStore, ShardPages

_MAX_LOOKUP_KEYS = 4 * MAX_BATCH_KEYS  # For all shards together. They fill half of a message.
_MAX_UNREAD_RATES = 1024


class _Need(NamedTuple):
    """The pages of one host pool that a hit needs."""

    pool: str
    window_pages: int | None  # None for all of them.


class KVPoolStorage(HiCacheStorage):
    """SGLang's HiCache backend. SGLang makes one on each rank, and only SGLang calls its methods.

    The constructor raises ConfigError if the engine's KV cannot be stored safely. After that,
    trouble with the pool only makes pages miss.
    """

    rank_keyed_mha_drafts = True  # Beside MLA, each rank still saves its heads of an MHA draft.

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        self._config = config = storage_config
        with _refusing():
            _check_engine(config)
            self._patches = SchedulerPatches()
        is_first_rank = config.tp_rank == config.pp_rank == 0
        options = StorageOptions.read(config.extra_config, config.tp_rank, is_first_rank)
        config.extra_config["interface_v1"] = 1  # SGLang reads it next, to choose zero-copy calls.
        self._namespaces = RankNamespaces(
            self._patches, config, options.connector, lambda x: self._store.master.describe(x)
        )
        self._store: PageStore = PageStore(options)
        master, page_tokens = self._store.master, self._patches.tree.page_size
        self._requests = RequestRecords(master, self._namespaces, page_tokens, is_first_rank)
        self._hints = RetentionHints(master)
        # The pages and the GiB a second of each load and each save, until SGLang asks.
        self._load_rates: deque[tuple[int, float]] = deque(maxlen=_MAX_UNREAD_RATES)
        self._save_rates: deque[tuple[int, float]] = deque(maxlen=_MAX_UNREAD_RATES)
        self._patches.before_prefetch(self._on_request)
        self._patches.before_batch(self._requests.on_batch)
        self._patches.before_release(self._on_release)

    @property
    def requires_rank_local_backup(self) -> bool:
        """Each rank's private namespace is its own, so rank 0 cannot save MLA pages for all."""
        return self._namespaces.is_private

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if (name := str(host_pool_name)) in self._namespaces.pools:
            return
        with _refusing():
            model_config = self._patches.scheduler.tp_worker.model_runner.model_config
            pool = HostPool(name, host_pool, self._config, model_config)
        self._store.transfers.register(pool.spans)
        self._store.upkeep.prepare_nic()
        self._namespaces.add_pool(pool)

    def close(self) -> None:
        self._patches.close()
        self._store.close()

    def clear(self) -> NoReturn:
        raise ConfigError("other engines share these blocks. To remove them, use 'kvpool purge'.")

    def get_stats(self) -> Any:
        stats = StorageMetrics()
        for rates, pages, bandwidths in (
            (self._load_rates, stats.prefetch_pgs, stats.prefetch_bandwidth),
            (self._save_rates, stats.backup_pgs, stats.backup_bandwidth),
        ):
            while rates:
                page_count, gib_per_s = rates.popleft()
                pages.append(page_count)
                bandwidths.append(gib_per_s)
        return stats

    # Lookups.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Sequence[Any] | None = None, extra_info: Any = None
    ) -> Any:
        started_s, current = time.monotonic(), self._namespaces.current
        needs = [_Need(KV, None), *map(_need_of, pool_transfers or ())]
        if not (keys and all(need.pool in current for need in needs)):
            return PoolTransferResult.empty()

        shards = [(need, shard) for need in needs for shard in current[need.pool]]
        packed = _pack(keys[: min(MAX_BATCH_KEYS, _MAX_LOOKUP_KEYS // len(shards))])
        requests = [pb.Request(namespace_id=shard.id, keys=packed) for _, shard in shards]
        for (need, _), request in zip(shards, requests, strict=True):
            # A locate counts as a use, and most checkpoints of a window will not be used.
            (request.lookup if need.window_pages else request.locate).SetInParent()
        lookup = self._store.look_up(requests)

        result, match = PoolTransferResult.empty(), Match(started_s, time.monotonic(), None)
        if lookup:
            result, match = _match(lookup, [need for need, _ in shards])
        # With several ranks, SGLang asks again about the part of the prompt that they all have.
        record = self._requests.find(extra_info)
        if record and not (record.match and _is_part_of(packed, record.match)):
            record.match = match
        return result

    # Loads and saves.

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self.batch_get_v2([PoolTransfer(KV, host_indices, keys=keys)], extra_info)[KV]

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self.batch_set_v2([PoolTransfer(KV, host_indices, keys=keys)], extra_info)[KV]

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        started_s, record = time.monotonic(), self._requests.find(extra_info)
        match = record.match if record else None
        batches, owners = self._batches_of(transfers, extra_info)
        flags, result = self._store.load(batches, match.lookup if match else None)
        if record:
            has_failed = not all(each.all() for each in flags)
            record.loads.append(LoadStep(started_s, time.monotonic(), has_failed, result))
        _add_rate(self._load_rates, transfers, result)
        return _by_pool(transfers, owners, flags)

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        batches, owners = self._batches_of(transfers, extra_info)
        flags, result = self._store.save(batches)
        self._hints.on_saved(batches)
        _add_rate(self._save_rates, transfers, result)
        return _by_pool(transfers, owners, flags)

    def _refuse_copying_call(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("kvpool has only HiCache's zero-copy calls, v1 and v2")

    get = _refuse_copying_call
    set = _refuse_copying_call
    batch_get = _refuse_copying_call
    batch_set = _refuse_copying_call

    def _batches_of(
        self, transfers: Sequence[Any], extra_info: Any
    ) -> tuple[list[ShardPages], list[int]]:
        """The pages of each shard of these transfers, and the number of the transfer of each."""
        current = self._namespaces.current
        prefix_keys = (extra_info and extra_info.prefix_keys) or []
        batches, owners = [], []
        for number, transfer in enumerate(transfers):
            if transfer.keys and (shards := current.get(transfer.name)):
                pool, keys = self._namespaces.pools[transfer.name], _pack(transfer.keys)
                page_ids = pool.page_ids(transfer.host_indices, len(transfer.keys))
                has_parent = prefix_keys and pool.kind != "state"  # That needs no earlier one.
                parent = _pack(prefix_keys[-1:]) if has_parent else None
                batches += [ShardPages(shard, keys, page_ids, parent) for shard in shards]
                owners += [number] * len(shards)
        return batches, owners

    # Requests. The scheduler's thread calls these.

    def _on_request(self, request: Any) -> None:
        if record := self._requests.add(request):
            record.retention = self._hints.on_request(request.kv_hints)

    def _on_release(self, request: Any) -> None:
        record = self._requests.finish(request) if request.finished() else None
        if record and record.retention and request.last_node is not None:
            core, node = self._patches.tree.tree_core, request.last_node
            hashes = [*core.get_prefix_hash_values(node), *core.get_hash_values(node)]
            shards = [shard for of_pool in self._namespaces.current.values() for shard in of_pool]
            self._hints.on_finished(record.retention, shards, hashes)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise ConfigError(f"kvpool cannot store this engine's KV: {reason}.") from None


def _check_engine(config: Any) -> None:
    if config.attn_cp_size > 1 or config.dcp_size > 1:
        raise Unsupported("it uses context parallelism. Turn that off, or use another backend")
    # SGLang has already taken this key out of the extra config that it passes on.
    text = get_memory().hicache_storage_backend_extra_config
    *_, passes_parents = HybridCacheController.parse_storage_backend_extra_config(text)
    if text and not passes_parents:
        raise Unsupported(
            "the pool would not learn the order of a prompt's pages, and could evict the head "
            'before the tail. Add "hicache_storage_pass_prefix_keys": true to the extra config'
        )


def _pack(keys: Sequence[str]) -> PackedKeys:
    packed = bytes.fromhex("".join(keys))
    if len(packed) != KEY_BYTES * len(keys):
        raise ValueError(f"HiCache's keys must be hashes of {KEY_BYTES} bytes, in hex")
    return PackedKeys(packed)


def _need_of(transfer: Any) -> _Need:
    """For the hit policy of a pool that kvpool does not know, it needs every page."""
    is_window = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
    return _Need(transfer.name, max(1, len(transfer.keys or ())) if is_window else None)


def _is_part_of(keys: bytes, match: Match) -> bool:
    earlier = match.lookup.requests[0].keys if match.lookup else b""
    return len(keys) < len(earlier) and earlier.startswith(keys)


def _match(lookup: Lookup, needs: Sequence[_Need]) -> tuple[Any, Match]:
    """SGLang's PoolTransferResult for a lookup that has one of these needs for each shard."""
    present = [outcomes_of(reply) == pb.PRESENT for reply in lookup.replies]
    usable = [usable_lengths(x, need.window_pages) for x, need in zip(present, needs, strict=True)]
    by_pool: dict[str, Flags] = {}
    for need, lengths in zip(needs, usable, strict=True):
        by_pool[need.pool] = lengths & by_pool.get(need.pool, True)
    by_all = np.logical_and.reduce(usable)
    pool_hits = {name: longest(lengths & by_pool[KV]) for name, lengths in by_pool.items()}
    result = PoolTransferResult(longest(by_all), pool_hits, np.flatnonzero(by_all)[1:].tolist())

    main_pages, wanted = longest(usable[0]), None
    for request, is_present, lengths in zip(lookup.requests, present, usable, strict=True):
        if not lengths[main_pages]:
            page = int(np.flatnonzero(~is_present[:main_pages])[-1])
            wanted = request.namespace_id, request.keys[page * KEY_BYTES :][:KEY_BYTES]
    times = lookup.asked_at_s, time.monotonic()
    return result, Match(*times, lookup, result.kv_hit_pages, main_pages, wanted)


def _by_pool(
    transfers: Sequence[Any], owners: Sequence[int], flags: Sequence[Flags]
) -> dict[str, list[bool]]:
    """A page succeeds if all of its shards do. It fails if it has none, as during an update."""
    results: dict[str, list[bool]] = {}
    for number, transfer in enumerate(transfers):
        shards = [each for owner, each in zip(owners, flags, strict=True) if owner == number]
        failed = [False] * len(transfer.keys or ())
        pages = np.logical_and.reduce(shards).tolist() if shards else failed
        results.setdefault(transfer.name, []).extend(pages)
    return results


def _add_rate(
    rates: deque[tuple[int, float]], transfers: Sequence[Any], result: JobResult | None
) -> None:
    if result and result.seconds and result.shares:
        gib = sum(share.moved_bytes for share in result.shares) / 2**30
        rates.append((sum(len(each.keys or ()) for each in transfers), gib / result.seconds))
