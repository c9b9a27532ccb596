"""Reads the master's replies, and builds the requests that follow from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import KEY, KEY_BYTES, TICKET
from kvpool_client._native import select_rows
from kvpool_client._proto import kvpool_pb2 as pb

# One byte for each key, set or not. Bytes keep numpy, whose every call is slow from a cold cache,
# out of an agent's put and get.
Rows = bytes | npt.NDArray[np.bool_]

_WRITE_ID_BYTES = 8


def marking(*codes: int) -> bytes:
    """A table for bytes.translate that turns these codes into 1, and all others into 0."""
    return bytes(code in codes for code in range(256))


# The outcomes of a reservation that a commit decides.
UNSETTLED = marking(pb.GRANTED, pb.BUSY)


def outcomes_of(reply: pb.Reply) -> npt.NDArray[np.uint8]:
    return np.frombuffer(reply.outcomes, np.uint8)


def unsettled(outcomes: npt.NDArray[np.uint8]) -> npt.NDArray[np.bool_]:
    return np.frombuffer(outcomes.tobytes().translate(UNSETTLED), np.bool_)


def commit_request(request: pb.Request, reply: pb.Reply, rows: Rows, written: Rows) -> pb.Request:
    rows = bytes(rows)
    commit = pb.Request(namespace_id=request.namespace_id)
    commit.keys = select_rows(request.keys, rows, KEY_BYTES)
    commit.commit.write_ids = select_rows(reply.tickets, rows, _WRITE_ID_BYTES)
    commit.commit.written = select_rows(bytes(written), rows, 1)
    return commit


def drop_request(request: pb.Request, reply: pb.Reply, rows: Rows) -> pb.Request:
    return pb.Request(
        namespace_id=request.namespace_id,
        keys=select_rows(request.keys, bytes(rows), KEY_BYTES),
        drop=pb.Drop(tickets=select_rows(reply.tickets, bytes(rows), TICKET.itemsize)),
    )


def take_rows(
    request: pb.Request, reply: pb.Reply, rows: slice | npt.NDArray[np.int64]
) -> tuple[pb.Request, pb.Reply]:
    """What a transfer needs of a reserve or locate and its reply, for some of the keys."""
    taken = pb.Request(
        namespace_id=request.namespace_id, keys=np.frombuffer(request.keys, KEY)[rows].tobytes()
    )
    (taken.reserve if request.HasField("reserve") else taken.locate).SetInParent()
    tickets = np.frombuffer(reply.tickets, TICKET)[rows].tobytes()
    return taken, pb.Reply(tickets=tickets, extents=reply.extents, nodes=reply.nodes)


def report_document(sequences: Sequence[pb.DumpReport]) -> dict[str, Any]:
    """A request's dump report as its caller sees it."""
    hashes = (h for s in sequences for h in s.dumped_blocks.hex(" ", s.hash_bytes).split())
    return {
        "loaded_tokens": sum(s.loaded_tokens for s in sequences),
        "dumped_blocks": list(dict.fromkeys(hashes)),
        "pending_blocks": sum(s.pending_blocks for s in sequences),
        "failed_blocks": sum(s.failed_blocks for s in sequences),
    }
