"""Builds the Admit request, from which the master explains why a request's tokens missed."""

from collections.abc import Sequence

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.hit_rule import HitBounds, HitRule, Outcomes, first_absent
from kvpool_client.vllm._scheduler.request_state import RequestState


def admit_request(
    state: RequestState,
    namespaces: Sequence[GroupNamespace],
    hit_tokens: int,
    rule: HitRule,
) -> pb.Request:
    """For a request that starts with `hit_tokens` from the pool. kvpool.proto has the fields."""
    # Only full attention stores every block, so only there does each absence mean something.
    main = (rule.full_groups or rule.groups)[0]
    main_index = rule.groups.index(main)
    local_tokens, limit = state.local_tokens, state.loadable_tokens()
    request = pb.Request(namespace_id=namespaces[main_index].id)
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

    # Any further replies are for partial tails.
    outcomes = {g.number: reply.outcomes for g, reply in zip(rule.groups, replies, strict=False)}
    best_hit = local_tokens + max(state.found_tokens, hit_tokens)
    admit.skipped_tokens = best_hit - local_tokens - hit_tokens

    # The master gives a reason for each of the main group's keys from its first gap on.
    block_count = min(len(outcomes[main.number]), limit // main.block_tokens)
    gap = first_absent(outcomes[main.number], range(best_hit // main.block_tokens, block_count))
    gap = block_count if gap is None else gap
    request.keys = lookup.requests[main_index].keys[gap * KEY_BYTES : block_count * KEY_BYTES]

    # The main group alone would allow a hit of this length. Another group may have cut it short.
    main_hit = gap * main.block_tokens
    main_hit -= main_hit % rule.alignment
    if main_hit > best_hit:
        missing = _missing_block(rule, lookup.requests, outcomes, state.hit_bounds(), main_hit)
        if missing:
            admit.stranded_blocks = main_hit // main.block_tokens - best_hit // main.block_tokens
            admit.wanted_namespace_id, admit.wanted_key = missing
    return request


def _missing_block(
    rule: HitRule, requests: Sequence[pb.Request], outcomes: Outcomes, bounds: HitBounds, hit: int
) -> tuple[bytes, bytes] | None:
    """The namespace id and key of an absent block that a hit of this length would need."""
    for group, request in zip(rule.groups, requests, strict=False):
        gap = first_absent(outcomes[group.number], rule.blocks_to_load(group, bounds, hit))
        if gap is not None:
            return request.namespace_id, request.keys[gap * KEY_BYTES : (gap + 1) * KEY_BYTES]
    return None
