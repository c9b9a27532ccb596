"""Applies a request's policy where its saves do not: to loaded checkpoints, and for hints."""

import math
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._common.protocol.messages import purpose_request, split_keys
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.jobs import GroupTransfer
from kvpool_client._engine.saves import SaveSpec
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._scheduler.request_state import RequestState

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


class RequestPolicies:
    """The policy work of one engine. No method waits."""

    def __init__(self, master: AsyncMasterClient) -> None:
        self._master = master
        self._leases: OrderedDict[str, _Lease] = OrderedDict()  # By id, the oldest first.
        self._lease_key_count = 0

    def on_request(self, state: RequestState) -> None:
        """Follows the request's cpu.retain and cpu.release hints."""
        retained: dict[str, float] = {}  # Seconds, by lease id.
        for kind, lease_id, payload in _cpu_hints(state.request):
            if kind == "cpu.release":
                retained.pop(lease_id, None)
                self._release(lease_id)
            elif seconds := _seconds_of(payload):
                retained[lease_id] = max(seconds, retained.get(lease_id, 0))
        if retained and state.may_save:
            policy = state.report.policy = state.report.policy or pb.Policy()
            policy.retain_ms = max(policy.retain_ms, math.ceil(1000 * max(retained.values())))
            state.retention_ids = [*retained]

    def on_load(
        self, state: RequestState, transfers: Sequence[GroupTransfer], full_groups: Collection[int]
    ) -> None:
        """A request saves every block of full attention, but only its own checkpoints."""
        if not state.savable_tokens or state.submitted_tokens:
            return
        for request in (each.request for each in transfers if each.group not in full_groups):
            keys = state.unsupplied_keys.setdefault(request.namespace_id, {})
            keys.update(dict.fromkeys(split_keys(request.keys)))

    def on_save(self, state: RequestState, specs: Sequence[SaveSpec]) -> None:
        for spec in specs:
            if unsupplied := state.unsupplied_keys.get(spec.namespace_id):
                for key in split_keys(spec.keys):
                    unsupplied.pop(key, None)
            self._add_to_leases(state, spec.namespace_id, spec.keys)

    def on_finished(self, state: RequestState) -> None:
        supplies = []
        for namespace_id, keys in state.unsupplied_keys.items():
            if packed := b"".join(keys):
                state.report.namespace_ids[namespace_id] = None
                self._add_to_leases(state, namespace_id, packed)
                supplies.append(
                    purpose_request(pb.SUPPLY, namespace_id, packed, state.report.policy)
                )
        if supplies:
            self._master.send(supplies)

    def _add_to_leases(self, state: RequestState, namespace_id: bytes, keys: bytes) -> None:
        for lease_id in state.retention_ids:
            batches = self._leases.setdefault(lease_id, {})
            self._leases.move_to_end(lease_id)
            self._lease_key_count += ((namespace_id, keys) not in batches) * len(keys) // KEY_BYTES
            retain_s = state.report.policy.retain_ms / 1000 if state.report.policy else 0
            end_s = time.monotonic() + _ROUNDING * retain_s + _LATE_S
            batches[namespace_id, keys] = max(end_s, batches.get((namespace_id, keys), 0))
        # The blocks of a lease that is forgotten here stay retained until their time is up.
        while len(self._leases) > _MAX_LEASES or self._lease_key_count > _MAX_LEASE_KEYS:
            self._take_lease(next(iter(self._leases)))

    def _release(self, lease_id: str) -> None:
        # A block is released only after those that follow it.
        for batch, end_s in reversed(self._take_lease(lease_id).items()):
            # What is retained for longer is another's, such as an admin's pin.
            if (left_ms := int(1000 * (end_s - time.monotonic()))) > 0:
                policy = pb.Policy(release_within_ms=left_ms)
                self._master.send([purpose_request(pb.RETAIN, *batch, policy)])

    def _take_lease(self, lease_id: str) -> _Lease:
        batches = self._leases.pop(lease_id, {})
        self._lease_key_count -= sum(len(keys) for _, keys in batches) // KEY_BYTES
        return batches


def _cpu_hints(request: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The type, lease id and payload of each well-formed hint. The others are ignored."""
    envelope = getattr(request, "kv_hints", None)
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
