"""Chooses which of a request's blocks to offer to the pool."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.request_state import RequestState
from kvpool_client.vllm._scheduler.saves import SaveSpec

Snapshot = tuple[int, int, int]  # A cache group, a block id, and the tokens that its state covers.


def attention_offers(
    tracked: RequestState, shelves: Sequence[GroupNamespace], tokens: range
) -> list[SaveSpec]:
    """The blocks that end within these tokens. A window's old blocks are null, and are left out."""
    request, offers = tracked.request, []
    for shelf in (shelf for shelf in shelves if shelf.group.kind != "state"):
        group = shelf.group
        first, end = tokens.start // group.block_tokens, tokens.stop // group.block_tokens
        blocks = group.manager.req_to_blocks.get(request.request_id, [])[first:end]
        hashes = group.hashes(request, range(first, end))
        real = [(h, block) for h, block in zip(hashes, blocks, strict=False) if not block.is_null]
        if real:
            after = group.hashes(request, range(first - 1, first)) if first else []
            columns = map(list, zip(*real, strict=True))
            offers.append(SaveSpec(tracked, shelf, range(first, end), after, *columns))
    return offers


def resumed_states(tracked: RequestState, shelves: Sequence[GroupNamespace]) -> Iterator[Snapshot]:
    """The states that a request starts from, which the pool may have lost since they were new."""
    request = tracked.request
    for group in (shelf.group for shelf in shelves if shelf.group.kind == "state"):
        if end := request.num_computed_tokens // group.block_tokens:
            block = group.manager.req_to_blocks[request.request_id][end - 1]
            yield group.number, block.block_id, request.num_computed_tokens


def state_offers(
    tracked: RequestState,
    shelves: Sequence[GroupNamespace],
    pool: Any,
    snapshots: Iterable[Snapshot],
) -> list[SaveSpec]:
    """Mamba states, only where vLLM says that a block holds the state at a block's end."""
    offers = []
    for number, block_id, tokens in snapshots:
        shelf, block = shelves[number], pool.blocks[block_id]
        end, rest = divmod(tokens, shelf.group.block_tokens)
        hashes = shelf.group.hashes(tracked.request, range(end - 1, end)) if end else []
        if (
            not rest
            and tokens <= tracked.saved_tokens
            and hashes
            and not block.is_null
            and (block.block_hash or b"").startswith(hashes[0])
        ):
            offers.append(SaveSpec(tracked, shelf, range(end - 1, end), [], hashes, [block]))
    return offers
