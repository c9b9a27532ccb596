"""The course of one put, for callers that block and callers that await."""

import logging

from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._common.protocol.messages import marking
from kvpool_client._common.protocol.policy import describe_unretained
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._memory.batches import Batch
from kvpool_client._native import replace_rows, select_rows
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result

logger = logging.getLogger(__name__)

_MOVED = marking(Result.MOVED)
_THROTTLED = marking(pb.THROTTLED)


class Put:
    """Decides each step of a put, and does no I/O. For as long as it has a `request`:

    1. Send that to the master, and give the reply to `on_reply`.
    2. If that returns True, transfer `batch` with the same request and reply. Give the results to
       `on_written`. If the transfer is interrupted, send `give_back()`, and stop.

    A put that is larger than the client's cap goes in rounds, for as long as each stores more.
    """

    def __init__(
        self,
        namespace_id: NamespaceId,
        keys: PackedKeys,
        batch: Batch,
        reservation_timeout_s: float,
        parent: PackedKeys | None,
        policy: pb.Policy | None,
    ) -> None:
        sizes = batch.values.stored_sizes()
        self._arguments = namespace_id, keys, sizes, reservation_timeout_s, parent, policy
        self._reservation = Reservation(*self._arguments)
        self._has_policy = policy is not None
        self.batch = batch
        self.request: pb.Request | None = self._reservation.request
        self.outcomes = b""  # An Outcome for each key, once a round has ended.

    def on_reply(self, reply: pb.Reply) -> bool:
        """Returns whether the blocks must now be written."""
        reservation = self._reservation
        if self.request is reservation.request:
            reservation.on_reserve_reply(reply)
            if reservation.is_open:
                if not reservation.may_write:
                    self.request = self.give_back()
                return reservation.may_write
        else:
            reservation.on_commit_reply(reply)
        self._end_round()
        return False

    def on_written(self, results: bytes) -> None:
        self.request = self._reservation.commit_request(results.translate(_MOVED))

    def give_back(self) -> pb.Request:
        """The commit that stores nothing. Without it, the keys stay busy until they expire."""
        return self._reservation.commit_request(None)

    def _end_round(self) -> None:
        last_round = self._reservation.outcomes
        if self.outcomes:
            throttled_rows = self.outcomes.translate(_THROTTLED)
            last_round = select_rows(last_round, throttled_rows, 1)
            self.outcomes = replace_rows(self.outcomes, throttled_rows, last_round)
        else:
            self.outcomes = last_round
        if self._has_policy and (count := self._reservation.unretained_count()):
            logger.warning("kvpool: %s", describe_unretained(count))
        self.request = None
        if pb.THROTTLED in self.outcomes and pb.STORED in last_round:
            self._reservation = Reservation(*self._arguments)
            self.request = self._reservation.request
