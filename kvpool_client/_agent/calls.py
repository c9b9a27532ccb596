"""The steps of a put and of a get, for a caller that waits for them."""

import contextlib

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.messages import UNSETTLED, commit_request, drop_request, marking
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._native import replace_rows
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager

_MOVED, _CORRUPT = marking(Result.MOVED), marking(Result.CORRUPT)


def put_blocks(
    master: MasterClient, transfers: TransferManager, reserve: pb.Request, batch: Batch
) -> bytes:
    """Reserve, write and commit. An Outcome for each key."""
    (reply,) = master.exchange([reserve])
    if 1 not in (rows := reply.outcomes.translate(UNSETTLED)):
        return reply.outcomes
    try:
        results = transfers.start(reserve, reply, batch.values).results().tobytes()
    except BaseException:  # Give the tickets back, or the keys stay busy for their lease.
        with contextlib.suppress(PoolUnavailable):
            master.exchange([commit_request(reserve, reply, rows, bytes(len(rows)))])
        raise
    commit = commit_request(reserve, reply, rows, results.translate(_MOVED))
    return replace_rows(reply.outcomes, rows, master.exchange([commit])[0].outcomes)


def read_blocks(
    master: MasterClient,
    transfers: TransferManager,
    locate: pb.Request,
    reply: pb.Reply,
    batch: Batch,
) -> bytes:
    """Read what was located, and drop what is damaged. A Result for each key."""
    results = transfers.start(locate, reply, batch.values).results().tobytes()
    batch.write_back()
    if 1 in (corrupt := results.translate(_CORRUPT)):
        with contextlib.suppress(PoolUnavailable):
            master.exchange([drop_request(locate, reply, corrupt)])
    return results
