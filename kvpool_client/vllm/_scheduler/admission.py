"""Builds the Admit request, from which the master explains why a request's tokens missed."""

import math
from collections.abc import Sequence

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._cache_groups import CacheGroup, first_absent, longest_hit
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.request_state import RequestState


def admit_request(
    state: RequestState,
    namespaces: Sequence[GroupNamespace],
    hit_tokens: int,
    drop_last_block: bool,
) -> pb.Request:
    """For a request that starts with `hit_tokens` from the pool. kvpool.proto has the fields."""
    groups = [namespace.group for namespace in namespaces]
    # Only full attention stores every block, so only there does each absence mean something.
    main = next((group for group in groups if group.kind == "full"), groups[0])
    local_tokens, limit = state.local_tokens, state.loadable_tokens()
    request = pb.Request(namespace_id=namespaces[main.number].id)
    admit = request.admit
    admit.request_id = state.report.api_id
    admit.sequence_id = state.report.sequence_id
    admit.prompt_tokens = state.request.num_tokens
    admit.held_tokens = local_tokens
    admit.hit_tokens = hit_tokens
    admit.block_tokens = main.block_tokens
    admit.barred_tokens = max(0, admit.prompt_tokens - 1 - max(limit, local_tokens + hit_tokens))
    admit.unanswered = state.miss_reason == "failed_lookups"
    lookup = state.finished_lookup
    if not lookup or not (replies := lookup.result()):
        return request

    outcomes = [reply.outcomes for reply in replies]
    best_hit = longest_hit(groups, outcomes, range(local_tokens, limit), drop_last_block)
    admit.skipped_tokens = max(0, best_hit - local_tokens - hit_tokens)

    # The master gives a reason for each of the main group's keys from its first gap on.
    block_count = min(len(outcomes[main.number]), limit // main.block_tokens)
    gap = first_absent(outcomes[main.number], range(best_hit // main.block_tokens, block_count))
    gap = block_count if gap is None else gap
    request.keys = lookup.requests[main.number].keys[gap * KEY_BYTES : block_count * KEY_BYTES]

    # The main group alone would allow a hit of this length. Another group may have cut it short.
    main_hit = gap * main.block_tokens
    main_hit -= main_hit % math.lcm(*(group.block_tokens for group in groups))
    if main_hit > best_hit:
        missing = _missing_block(groups, lookup.requests, outcomes, range(local_tokens, main_hit))
        if missing:
            admit.stranded_blocks = (main_hit - best_hit) // main.block_tokens
            admit.wanted_namespace_id, admit.wanted_key = missing
    return request


def _missing_block(
    groups: Sequence[CacheGroup],
    requests: Sequence[pb.Request],
    outcomes: Sequence[bytes],
    tokens: range,
) -> tuple[bytes, bytes] | None:
    """The namespace id and key of an absent block that a load of these tokens would need."""
    for group, request, group_outcomes in zip(groups, requests, outcomes, strict=True):
        gap = first_absent(group_outcomes, group.needed_blocks(tokens.start, tokens.stop))
        if gap is not None:
            return request.namespace_id, request.keys[gap * KEY_BYTES : (gap + 1) * KEY_BYTES]
    return None
