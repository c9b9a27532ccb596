"""Tells the master what the pool did for a request, so that it can say why the rest missed."""

import math
from collections.abc import Sequence

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._engine.async_master_client import PendingCall
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._cache_groups import Group, longest_hit
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.request_state import RequestState


def admission(
    tracked: RequestState, shelves: Sequence[GroupNamespace], hit_tokens: int, drop_last_block: bool
) -> pb.Request:
    groups, tokens = [shelf.group for shelf in shelves], tracked.request.num_tokens
    # Only full attention stores every block, so only there does each absence mean something.
    lead = next((group for group in groups if group.kind == "full"), groups[0])
    held = tracked.held_tokens
    limit = min(tracked.usable_tokens, versions.loadable_tokens(tracked.request))
    request = pb.Request(namespace_id=shelves[lead.number].namespace.id)
    admit = request.admit
    admit.request_id, admit.sequence_id = tracked.report.ids()
    admit.prompt_tokens, admit.held_tokens, admit.hit_tokens = tokens, held, hit_tokens
    admit.block_tokens = lead.block_tokens
    admit.barred_tokens = max(0, tokens - 1 - max(limit, held + hit_tokens))
    admit.unanswered = tracked.verdict == "failed_lookups"
    if not (answer := tracked.answer) or not answer.replies:
        return request

    outcomes, span = [reply.outcomes for reply in answer.replies], range(held, limit)
    hit = longest_hit(groups, outcomes, span, drop_last_block)
    admit.skipped_tokens = max(0, hit - held - hit_tokens)
    present = outcomes[lead.number][: limit // lead.block_tokens]
    gap = (present + bytes([pb.ABSENT])).find(
        pb.ABSENT, min(hit // lead.block_tokens, len(present))
    )
    request.keys = answer.requests[lead.number].keys[gap * KEY_BYTES : len(present) * KEY_BYTES]
    reach = gap * lead.block_tokens
    reach -= reach % math.lcm(*(group.block_tokens for group in groups))
    if reach > hit and (wanted := _wanted(groups, answer, held, reach)):
        admit.stranded_blocks = (reach - hit) // lead.block_tokens
        admit.wanted_namespace_id, admit.wanted_key = wanted
    return request


def _wanted(
    groups: Sequence[Group], answer: PendingCall, held_tokens: int, hit_tokens: int
) -> tuple[bytes, bytes] | None:
    """The namespace and key of a missing block that a hit of this length would need."""
    for group, request, reply in zip(groups, answer.requests, answer.replies or (), strict=True):
        needed = group.needed(held_tokens, hit_tokens)
        if (gap := reply.outcomes.find(pb.ABSENT, needed.start, needed.stop)) >= 0:
            return request.namespace_id, request.keys[gap * KEY_BYTES : (gap + 1) * KEY_BYTES]
    return None
