"""The reserve-write-commit protocol, which every put and every save follows."""

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._common.protocol.messages import commit_request, marking
from kvpool_client._common.protocol.policy import is_binding
from kvpool_client._native import replace_rows
from kvpool_client._proto import kvpool_pb2 as pb

_UNDECIDED = marking(pb.GRANTED, pb.BUSY)
_ACCEPTED = marking(pb.GRANTED, pb.BUSY, pb.PRESENT)


class Reservation:
    """A writer's state for one batch of keys. It builds requests and reads replies, with no I/O.

    1. Send `request`, and give the reply to `on_reserve_reply`.
    2. If it `may_write`, write the blocks whose outcome is GRANTED, with the tickets in `reply`.
    3. If any key `is_open`, send `commit_request`, and give the reply to `on_commit_reply`.

    A key that another writer is storing stays BUSY, and so open. Repeat step 3 to ask again.
    Per-key values are bytes objects with one byte for each key, which is quicker than numpy.
    """

    def __init__(
        self,
        namespace_id: NamespaceId,
        keys: PackedKeys,
        sizes: bytes,
        timeout_s: float,
        parent: PackedKeys | None = None,
        policy: pb.Policy | None = None,
    ) -> None:
        """`sizes` has a uint32 for each key. The tickets expire after `timeout_s`."""
        self.request = pb.Request(namespace_id=namespace_id, keys=keys)
        reserve = self.request.reserve
        reserve.sizes = sizes
        reserve.lease_ms = int(1000 * timeout_s)
        if parent:
            reserve.parent = parent
        self._is_policy_binding = policy is not None and is_binding(policy)
        if policy is not None:
            self.request.policy.CopyFrom(policy)
        self.may_write = True  # False if the master has not acknowledged the policy.
        self.reply: pb.Reply  # To the reserve, once it has come.
        self.outcomes = b""  # The latest for each key.
        self.open_rows = b"\1" * (len(keys) // KEY_BYTES)  # 1 where the outcome is not final.

    @property
    def is_open(self) -> bool:
        return 1 in self.open_rows

    def on_reserve_reply(self, reply: pb.Reply) -> None:
        self.reply = reply
        self.may_write = not self._is_policy_binding or reply.is_policy_applied
        self._set_outcomes(reply.outcomes)

    def unretained_count(self) -> int:
        """How many of the blocks that the pool has or awaits it did not retain, though asked to."""
        if not (self._is_policy_binding and self.may_write and self.request.policy.retain_ms):
            return 0
        return self.reply.outcomes[self.reply.retained_keys :].translate(_ACCEPTED).count(1)

    def commit_request(self, written_rows: bytes | None) -> pb.Request:
        """Commits the written blocks, and gives the other tickets back. None means none."""
        written_rows = written_rows or bytes(len(self.open_rows))
        return commit_request(self.request, self.reply, self.open_rows, written_rows)

    def on_commit_reply(self, reply: pb.Reply) -> None:
        self._set_outcomes(replace_rows(self.outcomes, self.open_rows, reply.outcomes))

    def _set_outcomes(self, outcomes: bytes) -> None:
        self.outcomes = outcomes
        self.open_rows = outcomes.translate(_UNDECIDED)
        if not self.may_write and pb.GRANTED not in outcomes:  # Its tickets are given back.
            self.outcomes = bytes([pb.POLICY_UNSUPPORTED]) * len(outcomes)
            self.open_rows = bytes(len(outcomes))
