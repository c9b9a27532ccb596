"""Applies a request's policy where its saves do not: to loaded checkpoints, and for hints."""

from collections.abc import Collection, Sequence

from kvpool_client._common.protocol.messages import purpose_request, split_keys
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.jobs import GroupTransfer
from kvpool_client._engine.policies.hints import Retention, RetentionLeases
from kvpool_client._engine.saves import SaveSpec
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._scheduler.request_state import RequestState


class RequestPolicies:
    """The policy work of one engine. No method waits."""

    def __init__(self, master: AsyncMasterClient) -> None:
        self._master = master
        self._leases = RetentionLeases(master)

    def on_request(self, state: RequestState) -> None:
        """Follows the request's cpu.retain and cpu.release hints."""
        retention = self._leases.follow(getattr(state.request, "kv_hints", None))
        if retention and state.may_save:
            policy = state.report.policy = state.report.policy or pb.Policy()
            policy.retain_ms = max(policy.retain_ms, retention.retain_ms)
            state.retention_ids = retention.lease_ids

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
        if state.retention_ids and (policy := state.report.policy):
            self._leases.add(Retention(state.retention_ids, policy.retain_ms), namespace_id, keys)
