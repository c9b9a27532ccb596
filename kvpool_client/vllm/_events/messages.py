"""Builds vLLM's KV events for blocks in the pool."""

from dataclasses import dataclass

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from kvpool_client._common.protocol.identifiers import BlockHash, NamespaceId
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import KVCacheManager, Request
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._namespace.media import mm_hashes


class Stored(BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    """vLLM's BlockStored event with one more field, which other readers skip."""

    mm_hashes: list[list[str]] | None = None  # For each block.


@dataclass(frozen=True)
class BlockRun:
    """Consecutive blocks of one request and cache group."""

    request: Request
    group: CacheGroup
    namespace_id: NamespaceId
    first_block: int  # Its position in the request.
    parent: BlockHash | None
    hashes: list[BlockHash]
    keys: list[bytes]  # Each as the master holds it.


def stored_event(run: BlockRun, rows: range, cache_manager: KVCacheManager) -> Stored:
    """The event for some consecutive blocks of a run."""
    request, size, lora = run.request, run.group.block_tokens, run.request.lora_request
    tokens = range((run.first_block + rows.start) * size, (run.first_block + rows.stop) * size)
    blocks = [range(start, start + size) for start in tokens[::size]]
    parent = run.hashes[rows.start - 1] if rows.start else run.parent
    kind, window = cache_manager.kv_cache_event_metadata[run.group.number]
    pool = cache_manager.block_pool
    return Stored(
        block_hashes=[maybe_convert_block_hash(run.hashes[row]) for row in rows],
        parent_block_hash=parent and maybe_convert_block_hash(parent),
        token_ids=request.all_token_ids[tokens.start : tokens.stop],
        block_size=size,
        lora_id=lora and lora.lora_int_id,
        medium=MEDIUM_CPU,
        lora_name=lora and lora.lora_name,
        extra_keys=to_event_extra_keys([versions.extra_keys(pool, request, b) for b in blocks]),
        group_idx=run.group.number,
        kv_cache_spec_kind=kind,
        kv_cache_spec_sliding_window=window,
        session_id=request.session_id,
        mm_hashes=[mm_hashes(request, block) for block in blocks],
        **versions.lookahead_fields(pool, request, blocks),
    )


def removed_event(hashes: list[BlockHash], group: CacheGroup) -> BlockRemoved:
    external = [maybe_convert_block_hash(block_hash) for block_hash in hashes]
    return BlockRemoved(block_hashes=external, medium=MEDIUM_CPU, group_idx=group.number)
