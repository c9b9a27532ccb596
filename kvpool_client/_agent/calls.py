"""A put and a get from start to end, for a caller that waits for them."""

import contextlib
import logging

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import RENEW_S
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._common.protocol.messages import drop_request, marking, renewal_of
from kvpool_client._common.protocol.policy import describe_unretained
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._native import replace_rows, select_rows
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager

logger = logging.getLogger(__name__)

_MOVED = marking(Result.MOVED)
_CORRUPT = marking(Result.CORRUPT)
_THROTTLED = marking(pb.THROTTLED)


def put_blocks(
    master: MasterClient,
    transfers: TransferManager,
    namespace_id: NamespaceId,
    keys: PackedKeys,
    batch: Batch,
    reservation_timeout_s: float,
    parent: PackedKeys | None = None,
    policy: pb.Policy | None = None,
) -> bytes:
    """Stores the blocks that the pool lacks, and returns an Outcome for each key."""
    sizes = batch.values.stored_sizes()

    def put_once() -> bytes:
        reservation = Reservation(namespace_id, keys, sizes, reservation_timeout_s, parent, policy)
        _reserve_write_commit(master, transfers, reservation, batch)
        if policy is not None and (count := reservation.unretained_count()):
            logger.warning("kvpool: %s", describe_unretained(count))
        return reservation.outcomes

    outcomes = last_round = put_once()
    # A put that is larger than the client's cap goes in rounds, for as long as each stores more.
    while pb.THROTTLED in outcomes and pb.STORED in last_round:
        throttled_rows = outcomes.translate(_THROTTLED)
        last_round = select_rows(put_once(), throttled_rows, 1)
        outcomes = replace_rows(outcomes, throttled_rows, last_round)
    return outcomes


def read_blocks(
    master: MasterClient,
    transfers: TransferManager,
    locate: pb.Request,
    reply: pb.Reply,
    batch: Batch,
) -> bytes:
    """Reads the blocks that a locate found, drops damaged ones, and returns a Result for each."""
    results = _transfer(master, transfers, locate, reply, batch)
    batch.write_back()
    corrupt_rows = results.translate(_CORRUPT)
    if 1 in corrupt_rows:
        with contextlib.suppress(PoolUnavailable):
            master.exchange([drop_request(locate, reply, corrupt_rows)])
    return results


def _reserve_write_commit(
    master: MasterClient, transfers: TransferManager, reservation: Reservation, batch: Batch
) -> None:
    reservation.on_reserve_reply(master.exchange([reservation.request])[0])
    if not reservation.is_open:
        return
    if not reservation.may_write:
        return reservation.on_commit_reply(master.exchange([reservation.commit_request(None)])[0])
    try:
        results = _transfer(master, transfers, reservation.request, reservation.reply, batch)
    except BaseException:  # Give the tickets back, or the keys stay busy until they expire.
        with contextlib.suppress(PoolUnavailable):
            master.exchange([reservation.commit_request(None)])
        raise
    commit = reservation.commit_request(results.translate(_MOVED))
    reservation.on_commit_reply(master.exchange([commit])[0])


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
