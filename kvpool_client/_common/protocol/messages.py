"""Reads the master's replies, and builds the requests that follow from them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import KEY, KEY_BYTES, TICKET
from kvpool_client._native import select_rows
from kvpool_client._proto import kvpool_pb2 as pb

# A selection among a request's keys: one byte for each, nonzero if the key is selected. An agent's
# put and get pass bytes, since every numpy call is slow when the CPU's cache is cold.
Rows = bytes | npt.NDArray[np.bool_]

_WRITE_ID_BYTES = TICKET["write_id"].itemsize  # It is the first field of a ticket.


def marking(*codes: int) -> bytes:
    """Return a table for bytes.translate that turns these codes into 1, and others into 0."""
    return bytes(code in codes for code in range(256))


# Marks the outcomes of a reserve that are not final, because a commit decides them.
UNSETTLED = marking(pb.GRANTED, pb.BUSY)


def outcomes_of(reply: pb.Reply) -> npt.NDArray[np.uint8]:
    """Return a reply's outcome for each key."""
    return np.frombuffer(reply.outcomes, np.uint8)


def unsettled(outcomes: npt.NDArray[np.uint8]) -> npt.NDArray[np.bool_]:
    """Return, for each outcome of a reserve, whether a commit has yet to decide it."""
    return np.frombuffer(outcomes.tobytes().translate(UNSETTLED), np.bool_)


def select_keys(keys: bytes, rows: bytes) -> bytes:
    return select_rows(keys, rows, KEY_BYTES)


def split_keys(keys: bytes) -> Iterator[bytes]:
    return (keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES))


def purpose_request(
    purpose: pb.Purpose, namespace_id: bytes, keys: bytes, policy: pb.Policy | None = None
) -> pb.Request:
    """Build a lookup that also supplies, retains or prefetches its keys."""
    return pb.Request(
        namespace_id=namespace_id, keys=keys, lookup=pb.Empty(), purpose=purpose, policy=policy
    )


def commit_request(request: pb.Request, reply: pb.Reply, rows: Rows, written: Rows) -> pb.Request:
    """Build the commit for the selected `rows` of a reserve and its reply.

    `written` says, for every key of the reserve, whether its bytes reached the segment.
    """
    rows = bytes(rows)
    commit = pb.Request(namespace_id=request.namespace_id)
    commit.keys = select_rows(request.keys, rows, KEY_BYTES)
    commit.commit.write_ids = select_rows(reply.tickets, rows, _WRITE_ID_BYTES)
    commit.commit.written = select_rows(bytes(written), rows, 1)
    return commit


def drop_request(request: pb.Request, reply: pb.Reply, rows: Rows) -> pb.Request:
    """Build the drop for the selected `rows` of a locate, whose blocks failed their checksums."""
    return pb.Request(
        namespace_id=request.namespace_id,
        keys=select_rows(request.keys, bytes(rows), KEY_BYTES),
        drop=pb.Drop(tickets=select_rows(reply.tickets, bytes(rows), TICKET.itemsize)),
    )


def renewal_of(request: pb.Request, reply: pb.Reply) -> pb.Renewal:
    """Build the renewal for the transfer that follows a reserve or a locate."""
    tickets = np.frombuffer(reply.tickets, TICKET)
    rows = (tickets["write_id"] != 0).tobytes()
    renewal = pb.Renewal(
        namespace_id=request.namespace_id, keys=select_rows(request.keys, rows, KEY_BYTES)
    )
    if request.HasField("reserve"):
        renewal.write_ids = select_rows(reply.tickets, rows, _WRITE_ID_BYTES)
        renewal.lease_ms = request.reserve.lease_ms
    return renewal


def take_rows(
    request: pb.Request, reply: pb.Reply, rows: slice | npt.NDArray[np.int64]
) -> tuple[pb.Request, pb.Reply]:
    """Narrow a reserve or locate and its reply to some keys, with only what a transfer needs."""
    taken = pb.Request(
        namespace_id=request.namespace_id, keys=np.frombuffer(request.keys, KEY)[rows].tobytes()
    )
    if request.HasField("reserve"):
        taken.reserve.SetInParent()
    else:
        taken.locate.SetInParent()
    tickets = np.frombuffer(reply.tickets, TICKET)[rows].tobytes()
    return taken, pb.Reply(tickets=tickets, extents=reply.extents, nodes=reply.nodes)


def report_document(sequences: Sequence[pb.DumpReport]) -> dict[str, Any]:
    """Merge the dump reports of a request's sequences into the JSON that its caller sees."""
    hashes: list[str] = []
    for sequence in sequences:
        hashes += sequence.dumped_blocks.hex(" ", sequence.hash_bytes).split()
    errors = dict.fromkeys(filter(None, (sequence.policy_error for sequence in sequences)))
    return {
        **({"policy_error": "; ".join(errors)} if errors else {}),
        "loaded_tokens": sum(sequence.loaded_tokens for sequence in sequences),
        "dumped_blocks": list(dict.fromkeys(hashes)),
        "pending_blocks": sum(sequence.pending_blocks for sequence in sequences),
        "failed_blocks": sum(sequence.failed_blocks for sequence in sequences),
    }
