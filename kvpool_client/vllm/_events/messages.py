"""Builds vLLM's events for blocks in the pool."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._cache_groups import Group
from kvpool_client.vllm._namespace.media import mm_hashes


class Stored(BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    """On the wire, a BlockStored with one more field, which other readers skip."""

    mm_hashes: list[list[str]] | None = None  # For each block.


@dataclass(frozen=True)
class StoredRun:
    """Consecutive blocks of one request and cache group."""

    request: Any
    group: Group
    namespace_id: bytes
    first_block: int
    parent: bytes | None
    hashes: list[bytes]
    keys: list[bytes]


def stored(span: StoredRun, rows: range, cache_manager: Any) -> Stored:
    request, size, lora = span.request, span.group.block_tokens, span.request.lora_request
    starts = range(
        (span.first_block + rows.start) * size, (span.first_block + rows.stop) * size, size
    )
    blocks = [range(start, start + size) for start in starts]
    parent = span.hashes[rows.start - 1] if rows.start else span.parent
    kind, window = cache_manager.kv_cache_event_metadata[span.group.number]
    pool = cache_manager.block_pool
    return Stored(
        block_hashes=[maybe_convert_block_hash(span.hashes[row]) for row in rows],
        parent_block_hash=parent and maybe_convert_block_hash(parent),
        token_ids=request.all_token_ids[starts.start : starts.stop],
        block_size=size,
        lora_id=lora and lora.adapter_id,
        medium=MEDIUM_CPU,
        lora_name=lora and lora.name,
        extra_keys=to_event_extra_keys([versions.extra_keys(pool, request, b) for b in blocks]),
        group_idx=span.group.number,
        kv_cache_spec_kind=kind,
        kv_cache_spec_sliding_window=window,
        session_id=request.session_id,
        mm_hashes=[mm_hashes(request, block) for block in blocks],
        **versions.lookahead_fields(pool, request, blocks),
    )


def removed(hashes: list[bytes], group: Group) -> Any:
    external = [maybe_convert_block_hash(block_hash) for block_hash in hashes]
    return BlockRemoved(block_hashes=external, medium=MEDIUM_CPU, group_idx=group.number)
