"""Builds the requests that follow a transfer, from its tickets and results."""

import numpy as np
import numpy.typing as npt

from kvpool_client._contract import TICKET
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


def _write_ids(reply: pb.Reply, rows: Rows) -> bytes:
    return np.frombuffer(reply.tickets, TICKET)["write_id"][rows].tobytes()
