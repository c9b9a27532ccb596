"""Finds the blocks in vLLM's cache that hold a request's KV or Mamba states, for a save."""

from collections.abc import Iterable, Iterator, Sequence

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.saves import SaveSpec
from kvpool_client._vllm_compat.interfaces import KVBlockPool, KVCacheBlock, Snapshot
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.request_state import RequestState


def attention_specs(
    state: RequestState, namespaces: Sequence[GroupNamespace], tokens: range
) -> list[SaveSpec]:
    """The attention blocks that end within these tokens, less those that a window has freed."""
    request, specs = state.request, []
    for namespace in namespaces:
        group = namespace.group
        if group.kind == "state":
            continue
        first, end = tokens.start // group.block_tokens, tokens.stop // group.block_tokens
        blocks = group.manager.req_to_blocks.get(request.request_id, [])[first:end]
        hashes = group.hashes(request, range(first, end))
        real = [(h, block) for h, block in zip(hashes, blocks, strict=False) if not block.is_null]
        if real:
            parent = group.hashes(request, range(first - 1, first)) if first else []
            specs.append(_spec(state, namespace, range(first, end), real, parent))
    return specs


def resumed_states(state: RequestState, namespaces: Sequence[GroupNamespace]) -> Iterator[Snapshot]:
    """The Mamba states that a request starts from. The pool may have evicted them."""
    request = state.request
    for namespace in namespaces:
        group = namespace.group
        block_count = request.num_computed_tokens // group.block_tokens
        if group.kind == "state" and block_count:
            block = group.manager.req_to_blocks[request.request_id][block_count - 1]
            yield group.number, block.block_id, request.num_computed_tokens


def state_specs(
    state: RequestState,
    namespaces: Sequence[GroupNamespace],
    block_pool: KVBlockPool,
    snapshots: Iterable[Snapshot],
) -> list[SaveSpec]:
    """Those of these Mamba states that vLLM has cached as the state at the end of a block."""
    specs = []
    for group_number, block_id, tokens in snapshots:
        namespace, block = namespaces[group_number], block_pool.blocks[block_id]
        end, extra_tokens = divmod(tokens, namespace.group.block_tokens)
        if extra_tokens or not end or tokens > state.savable_tokens or block.is_null:
            continue
        position = range(end - 1, end)
        hashes = namespace.group.hashes(state.request, position)
        if hashes and (block.block_hash or b"").startswith(hashes[0]):
            specs.append(_spec(state, namespace, position, [(hashes[0], block)], parent=[]))
    return specs


def _spec(
    state: RequestState,
    namespace: GroupNamespace,
    positions: range,
    blocks: list[tuple[BlockHash, KVCacheBlock]],
    parent: list[BlockHash],
) -> SaveSpec:
    hashes = [block_hash for block_hash, _ in blocks]
    return SaveSpec(
        group=namespace.group.number,
        namespace_id=namespace.id,
        stored_bytes=namespace.stored_bytes,
        positions=positions,
        blocks=[block for _, block in blocks],
        hashes=hashes,
        keys=state.keys(hashes),
        parent=state.keys(parent),
    )
