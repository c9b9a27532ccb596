"""Converts the master's replies and a transfer's results to what an agent's calls return."""

from enum import Enum
from typing import Any

import numpy as np

from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.protocol.messages import marking, report_document
from kvpool_client._memory.batches import Batch
from kvpool_client._native import Layout, decode_each
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result

_MOVED = marking(Result.MOVED)


class PutOutcome(Enum):
    """How the put of one key ended."""

    STORED = pb.STORED
    """This call stored the block."""
    PRESENT = pb.PRESENT
    """The pool had it already, so no byte moved."""
    BUSY = pb.BUSY
    """Another writer is storing it and has not finished."""
    NO_SPACE = pb.NO_SPACE
    """Unfinished writes and the block's own prefix fill the pool."""
    TOO_LARGE = pb.TOO_LARGE
    """The block is larger than every segment."""
    NO_NODE = pb.NO_NODE
    """No live node lends memory."""
    EXPIRED = pb.EXPIRED
    """The reservation, this writer's or the other's, expired before its commit."""
    TRANSFER_FAILED = pb.TRANSFER_FAILED
    """The bytes did not reach the node."""
    THROTTLED = pb.THROTTLED
    """The master is overloaded, or this agent's unfinished and failed writes are at their cap."""
    OVER_CAP = pb.OVER_CAP
    """The namespace's cap or its tenant's quota has no room for the block beside its own prefix."""
    PAUSED = pb.PAUSED
    """An admin has paused saves."""
    POLICY_UNSUPPORTED = pb.POLICY_UNSUPPORTED
    """The master is too old for `ttl_s`, `retain_s` or `tags`, so nothing was stored."""


# By code. A put never ends as ABSENT or GRANTED.
_PUT_OUTCOMES = tuple(
    {int(outcome.value): outcome for outcome in PutOutcome}.get(code, PutOutcome.EXPIRED)
    for code in range(1 + max(pb.Outcome.values()))
)


def put_outcomes(outcomes: bytes) -> list[PutOutcome]:
    return decode_each(outcomes, _PUT_OUTCOMES)


def hits(results: bytes) -> list[bool]:
    """Whether each block of a get arrived."""
    return decode_each(results.translate(_MOVED), (False, True))


def presence(lookup: pb.Reply) -> list[bool]:
    return decode_each(lookup.outcomes, (False, True))


def prefix_length(lookup: pb.Reply) -> int:
    return (lookup.outcomes + bytes([pb.ABSENT])).index(pb.ABSENT)


def value_sizes(locate: pb.Reply) -> list[int | None]:
    """Each block's size without its checksums. Even an empty value has one, so 0 is no ticket."""
    stored = np.frombuffer(locate.tickets, TICKET)["size"].tolist()
    return [Layout.even_payload_bytes(size) if size else None for size in stored]


def check_sizes(reply: pb.Reply, batch: Batch) -> None:
    """Refuses a destination that is not the size of the block that was located for it."""
    stored = np.frombuffer(reply.tickets, TICKET)["size"]
    given = np.frombuffer(batch.values.stored_sizes(), np.uint32)
    if (wrong := (stored != given) & (stored != 0)).any():
        row = int(wrong.argmax())
        raise ValueError(
            f"key {row} holds {Layout.even_payload_bytes(int(stored[row]))} bytes, but its "
            f"destination has {batch.values.payload_bytes(row)}; pass one of the size that was put"
        )


def dump_report(reply: pb.GetDumpReportReply) -> dict[str, Any]:
    sequences = reply.sequences
    return {**report_document(sequences), "finished": all(s.finished for s in sequences)}
