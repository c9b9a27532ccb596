"""Reads the master's replies, and builds the requests that follow from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kvpool_client._contract import KEY, TICKET
from kvpool_client._keys import select_keys
from kvpool_client._proto import kvpool_pb2 as pb

Rows = npt.NDArray[np.bool_]


def outcomes_of(reply: pb.Reply) -> npt.NDArray[np.uint8]:
    return np.frombuffer(reply.outcomes, np.uint8)


def unsettled(outcomes: npt.NDArray[np.uint8]) -> Rows:
    """The rows of a reservation whose outcome a commit decides."""
    rows: Rows = (outcomes == pb.GRANTED) | (outcomes == pb.BUSY)
    return rows


def commit_request(request: pb.Request, reply: pb.Reply, rows: Rows, written: Rows) -> pb.Request:
    return pb.Request(
        namespace_id=request.namespace_id,
        keys=select_keys(request.keys, rows),
        commit=pb.Commit(write_ids=_write_ids(reply, rows), written=written[rows].tobytes()),
    )


def drop_request(request: pb.Request, reply: pb.Reply, rows: Rows) -> pb.Request:
    return pb.Request(
        namespace_id=request.namespace_id,
        keys=select_keys(request.keys, rows),
        drop=pb.Drop(write_ids=_write_ids(reply, rows)),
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


def _write_ids(reply: pb.Reply, rows: Rows) -> bytes:
    return np.frombuffer(reply.tickets, TICKET)["write_id"][rows].tobytes()
