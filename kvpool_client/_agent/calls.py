"""A put and a get from start to end, for a caller that waits for them."""

import contextlib

from kvpool_client._agent.put import Put
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import RENEW_S
from kvpool_client._common.protocol.messages import drop_request, marking, renewal_of
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager

_CORRUPT = marking(Result.CORRUPT)


def run_put(master: MasterClient, transfers: TransferManager, put: Put) -> bytes:
    """Takes each step of a put, and returns its outcomes."""
    while (request := put.request) is not None:
        reply = master.exchange([request])[0]
        if put.on_reply(reply):
            try:
                put.on_written(_transfer(master, transfers, request, reply, put.batch))
            except BaseException:
                with contextlib.suppress(PoolUnavailable):
                    master.exchange([put.give_back()])
                raise
    return put.outcomes


def read_blocks(
    master: MasterClient,
    transfers: TransferManager,
    locate: pb.Request,
    reply: pb.Reply,
    batch: Batch,
) -> bytes:
    """Reads the blocks that a locate found, drops damaged ones, and returns a Result for each."""
    results = _transfer(master, transfers, locate, reply, batch)
    if (drop := finish_read(locate, reply, batch, results)) is not None:
        with contextlib.suppress(PoolUnavailable):
            master.exchange([drop])
    return results


def finish_read(
    locate: pb.Request, reply: pb.Reply, batch: Batch, results: bytes
) -> pb.Request | None:
    """The step after a get's transfer. Returns the request that drops its damaged blocks."""
    batch.write_back()
    return drop_of_damaged(locate, reply, results)


def drop_of_damaged(locate: pb.Request, reply: pb.Reply, results: bytes) -> pb.Request | None:
    """The request that drops the blocks which failed their checksums, if any did."""
    corrupt_rows = results.translate(_CORRUPT)
    return drop_request(locate, reply, corrupt_rows) if 1 in corrupt_rows else None


def _transfer(
    master: MasterClient,
    transfers: TransferManager,
    request: pb.Request,
    reply: pb.Reply,
    batch: Batch,
) -> bytes:
    """Moves the blocks of a reserve or a locate, and returns a Result for each.

    A transfer that stalls fails by itself. So one that is still running gets more time.
    """
    handle = transfers.start(request, reply, batch.values)
    may_renew = True
    while not handle.wait(RENEW_S):
        try:
            if may_renew:
                master.exchange([], renewals=[renewal_of(request, reply)])
        except PoolUnavailable:
            may_renew = False  # Each further try could hold the caller up for a timeout.
    return handle.results().tobytes()
