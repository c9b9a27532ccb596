"""Describes blocks of vLLM's cache that hold a request's KV or Mamba states, for a save."""

import itertools
from collections.abc import Mapping, Sequence

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.saves import SaveSpec
from kvpool_client._vllm_compat.interfaces import KVCacheBlock
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.request_state import RequestState


def table_of(state: RequestState, group: CacheGroup) -> Sequence[KVCacheBlock]:
    """The request's blocks in a cache group. A null block stands for each that was freed."""
    return group.manager.req_to_blocks.get(state.request.request_id, [])


def holds_state(state: RequestState, block: KVCacheBlock, tokens: int) -> bool:
    """Whether vLLM has cached this block as the request's Mamba state after so many tokens."""
    if block.is_null or not 0 < tokens <= state.hashed_tokens():
        return False
    return (block.block_hash or b"").startswith(state.hash_after(tokens))


def consecutive_specs(
    state: RequestState, namespace: GroupNamespace, positions: range
) -> list[SaveSpec]:
    """These blocks of the request, less any that have been freed."""
    blocks = table_of(state, namespace.group)[positions.start : positions.stop]
    if len(blocks) < len(positions) or any(block.is_null for block in blocks):
        return scattered_specs(state, namespace, dict(zip(positions, blocks, strict=False)))
    return [_run_spec(state, namespace, positions, blocks)] if blocks else []


def scattered_specs(
    state: RequestState, namespace: GroupNamespace, blocks: Mapping[int, KVCacheBlock]
) -> list[SaveSpec]:
    """Takes blocks by position, and gives a spec for each run, so that runs are evicted apart."""
    real = sorted(at for at, block in blocks.items() if not block.is_null)
    specs = []
    for _, numbered in itertools.groupby(enumerate(real), lambda pair: pair[1] - pair[0]):
        run = [at for _, at in numbered]
        positions = range(run[0], run[-1] + 1)
        specs.append(_run_spec(state, namespace, positions, [blocks[at] for at in run]))
    return specs


def single_spec(
    state: RequestState, namespace: GroupNamespace, block: KVCacheBlock, tokens: int
) -> SaveSpec:
    """A Mamba state or a partial tail: one block that is valid up to so many tokens."""
    end, tail_tokens = divmod(tokens, namespace.group.block_tokens)
    positions = range(end, end) if tail_tokens else range(end - 1, end)
    return _spec(state, namespace, positions, [block], [state.hash_after(tokens)])


def _run_spec(
    state: RequestState, namespace: GroupNamespace, positions: range, blocks: Sequence[KVCacheBlock]
) -> SaveSpec:
    hashes = namespace.group.hashes(state.request, positions)
    return _spec(state, namespace, positions, blocks, hashes)


def _spec(
    state: RequestState,
    namespace: GroupNamespace,
    positions: range,
    blocks: Sequence[KVCacheBlock],
    hashes: list[BlockHash],
) -> SaveSpec:
    group, first = namespace.group, positions.start
    has_parent = first > 0 and group.kind != "state"  # A state needs no earlier one.
    return SaveSpec(
        group=group.number,
        namespace_id=namespace.id,
        stored_bytes=namespace.stored_bytes,
        positions=positions,
        blocks=blocks,
        hashes=hashes,
        keys=state.keys(hashes),
        parent=state.keys([state.hash_after(first * group.block_tokens)] if has_parent else []),
    )
