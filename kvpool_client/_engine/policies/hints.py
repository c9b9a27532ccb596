"""Follows the cpu.retain and cpu.release hints, which vLLM's and SGLang's requests both carry."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._common.protocol.messages import purpose_request
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._proto import kvpool_pb2 as pb

# As vLLM's own offloading connector reads the hints.
_HINTS_VERSION = "0.1"
_DEFAULT_HINT_S = 300
_MAX_HINT_S = 3600
_MAX_LEASE_ID_LENGTH = 256
_MAX_LEASES = 1024
_MAX_LEASE_KEYS = 1 << 20  # In all of them.
# The master starts a retention a little after the save is planned, and rounds it up by under 1%.
_LATE_S, _ROUNDING = 5, 1.01

# For each namespace id and keys that a lease has retained, the latest time at which that ends.
_Lease = dict[tuple[bytes, bytes], float]


class Retention(NamedTuple):
    """What one request's hints ask to retain its blocks for."""

    lease_ids: list[str]
    retain_ms: int


class RetentionLeases:
    """The blocks that each of an engine's leases has retained. No method waits."""

    def __init__(self, master: AsyncMasterClient) -> None:
        self._master = master
        self._leases: OrderedDict[str, _Lease] = OrderedDict()  # By id, the oldest first.
        self._key_count = 0

    def follow(self, envelope: Any) -> Retention | None:
        """Carries out the releases in a request's `kv_hints`, and returns what they retain."""
        retained: dict[str, float] = {}  # Seconds, by lease id.
        for kind, lease_id, payload in _cpu_hints(envelope):
            if kind == "cpu.release":
                retained.pop(lease_id, None)
                self._release(lease_id)
            elif seconds := _seconds_of(payload):
                retained[lease_id] = max(seconds, retained.get(lease_id, 0))
        if not retained:
            return None
        return Retention([*retained], math.ceil(1000 * max(retained.values())))

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._leases

    def add(self, retention: Retention, namespace_id: bytes, keys: bytes) -> None:
        """Notes that these keys are being retained, so that a later hint can release them."""
        for lease_id in retention.lease_ids:
            batches = self._leases.setdefault(lease_id, {})
            self._leases.move_to_end(lease_id)
            self._key_count += ((namespace_id, keys) not in batches) * len(keys) // KEY_BYTES
            end_s = time.monotonic() + _ROUNDING * retention.retain_ms / 1000 + _LATE_S
            batches[namespace_id, keys] = max(end_s, batches.get((namespace_id, keys), 0))
        # The blocks of a lease that is forgotten here stay retained until their time is up.
        while len(self._leases) > _MAX_LEASES or self._key_count > _MAX_LEASE_KEYS:
            self._take(next(iter(self._leases)))

    def _release(self, lease_id: str) -> None:
        # A block is released only after those that follow it.
        for batch, end_s in reversed(self._take(lease_id).items()):
            # What is retained for longer is another's, such as an admin's pin.
            if (left_ms := int(1000 * (end_s - time.monotonic()))) > 0:
                policy = pb.Policy(release_within_ms=left_ms)
                self._master.send([purpose_request(pb.RETAIN, *batch, policy)])

    def _take(self, lease_id: str) -> _Lease:
        batches = self._leases.pop(lease_id, {})
        self._key_count -= sum(len(keys) for _, keys in batches) // KEY_BYTES
        return batches


def _cpu_hints(envelope: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The type, lease id and payload of each well-formed hint. The others are ignored."""
    if envelope is None or envelope.protocol_version != _HINTS_VERSION:
        return
    for action in envelope.actions:
        lease_id = action.payload.get("lease_id")
        is_known = action.action_type in ("cpu.retain", "cpu.release")
        has_lease_id = isinstance(lease_id, str) and 0 < len(lease_id) <= _MAX_LEASE_ID_LENGTH
        if is_known and has_lease_id and action.action_version.partition(".")[0] == "1":
            yield action.action_type, lease_id, action.payload


def _seconds_of(payload: dict[str, Any]) -> float | None:
    seconds = _DEFAULT_HINT_S if payload.get("ttl_s") is None else payload["ttl_s"]
    is_valid = type(seconds) in (int, float) and 0 < seconds < math.inf
    return min(seconds, _MAX_HINT_S) if is_valid else None
