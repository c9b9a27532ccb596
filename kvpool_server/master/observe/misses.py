"""The reasons why blocks miss, for the metrics and the Explain RPC.

An engine's misses are counted when it admits a request, however often it asked before. That is also
the last moment at which the reason can be seen, since the request then stores the blocks itself.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

from kvpool_client._common.protocol.constants import KEY_BYTES, NAMESPACE_ID_BYTES
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master._table import MissReason, Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.segments import SegmentRegistry
from kvpool_server.master.observe.recent import RecentRequests

MAX_BYTES = 32 << 20
MAX_SEQUENCES = 100_000
REASONS = (
    *(name for name in MissReason.__members__ if name != "present"),
    "other_tenant",
    "paused",
)

_POLLING_S = 5.0  # A lookup that is repeated within this time is polling, and is not counted again.
_MAX_RECENT_LOOKUPS = 4096
_TENANT_FIELDS = {"tenant_id", "cache_prefix"}
# Fields of the Admit message, which kvpool.proto explains.
_TOKEN_FIELDS = ("prompt_tokens", "held_tokens", "hit_tokens", "skipped_tokens", "barred_tokens")

# A reason, how many blocks have it, and details of the first of them, as Explain reports it.
MissFinding = dict[str, Any]


class MissTracker:
    """Counts of missed blocks by reason, and the reasons for each recent request's misses."""

    def __init__(
        self,
        table: Table,
        segments: SegmentRegistry,
        namespaces: Namespaces,
        pauses: Pauses,
        clock_s: Callable[[], float],
    ) -> None:
        self._table = table
        self._segments = segments
        self._namespaces = namespaces
        self._pauses = pauses
        self._clock_s = clock_s
        self.counts = dict.fromkeys(REASONS, 0)
        self._admitted = RecentRequests(MAX_BYTES, MAX_SEQUENCES)
        # When each recent lookup was last made, by its namespace and its last missing key.
        self._looked_up_at_s: dict[tuple[NamespaceId, bytes], float] = {}

    def on_lookup(self, request: pb.Request, outcomes: bytes) -> None:
        """Count the misses of a client that sends no Admit, unless it is polling."""
        first_miss = outcomes.find(pb.ABSENT)
        if first_miss < 0:
            return
        namespace_id = NamespaceId(request.namespace_id)
        if not self._namespaces.counts_misses_at_lookup(namespace_id):
            return
        keys = request.keys[first_miss * KEY_BYTES : (outcomes.rfind(pb.ABSENT) + 1) * KEY_BYTES]
        if len(self._looked_up_at_s) >= _MAX_RECENT_LOOKUPS:
            self._looked_up_at_s.clear()
        lookup = (namespace_id, keys[-KEY_BYTES:])
        now_s = self._clock_s()
        last_s = self._looked_up_at_s.get(lookup)
        self._looked_up_at_s[lookup] = now_s
        if last_s is None or now_s >= last_s + _POLLING_S:
            for finding in self._diagnose(namespace_id, keys):
                if finding["reason"] != "present":
                    self.counts[finding["reason"]] += finding["blocks"]

    def on_admit(
        self, request: pb.Request, unreachable_slots: Collection[int] = ()
    ) -> list[MissFinding]:
        """Count, keep and return the misses of a sequence that an engine has admitted.

        The engine cannot reach the segments in `unreachable_slots`.
        """
        admit = request.admit
        namespace_id = NamespaceId(request.namespace_id)
        findings = self._diagnose(namespace_id, request.keys, True, unreachable_slots)
        if admit.stranded_blocks:
            # They are present, but unusable because another cache group lacks one key. So they
            # take the reason for which that key is missing.
            wanted_id = NamespaceId(admit.wanted_namespace_id)
            (wanted,) = self._diagnose(wanted_id, admit.wanted_key, True, unreachable_slots)
            group = self._namespaces.fields.get(wanted_id, {}).get("cache_group")
            findings.insert(0, wanted | {"blocks": admit.stranded_blocks, "cache_group": group})
        for finding in findings:
            self.counts[finding["reason"]] += finding["blocks"]
            finding["tokens"] = finding["blocks"] * admit.block_tokens
        names = (*_TOKEN_FIELDS, "unanswered", "sequence_id")
        sequence = {name: getattr(admit, name) for name in names}
        # The request id is there only so that it counts towards the store's limit on bytes.
        record = [admit.request_id, self._clock_s(), namespace_id.hex(), sequence, findings]
        self._admitted.put(admit.request_id, admit.sequence_id, json.dumps(record).encode())
        return findings

    def knows(self, request_id: str) -> bool:
        return bool(self._admitted.get(request_id))

    def explain(self, request: pb.ExplainRequest, reports: list[pb.DumpReport]) -> dict[str, Any]:
        """The Explain RPC's document. `reports` are the dump reports of the request it names."""
        checks.check_explain(request)
        if request.keys:
            return self._explain_keys(NamespaceId(request.namespace_id), request.keys)
        return self._explain_request(request.request_id, reports)

    def _explain_keys(self, namespace_id: NamespaceId, keys: bytes) -> dict[str, Any]:
        findings = [
            self._diagnose(namespace_id, keys[start : start + KEY_BYTES])[0]
            for start in range(0, len(keys), KEY_BYTES)
        ]
        self._add_differences(namespace_id, findings)
        return self._describe_namespace(namespace_id, findings) | {"keys": findings}

    def _explain_request(self, request_id: str, reports: list[pb.DumpReport]) -> dict[str, Any]:
        loaded = {report.sequence_id: report.loaded_tokens for report in reports if report.finished}
        sequences = []
        for record in self._admitted.get(request_id):
            _, admitted_s, namespace_hex, sequence, findings = json.loads(record)
            namespace_id = NamespaceId(bytes.fromhex(namespace_hex))
            sequence["age_s"] = int(self._clock_s() - admitted_s)
            sequence["loaded_tokens"] = loaded.get(sequence["sequence_id"])
            self._add_differences(namespace_id, findings)
            namespace = self._describe_namespace(namespace_id, findings)
            sequences.append(sequence | namespace | {"misses": findings})
        if sequences:
            return {"sequences": sequences}
        if reports:
            raise checks.NotFound(
                "an engine has reported that request, but no lookup for it. Either it has not left "
                "the queue, or the engine could not use the pool then, which its log would say."
            )
        raise checks.NotFound(
            "no recent request has that id. Give the 'id' of vLLM's response, the X-Request-Id "
            "that was sent, or a namespace with --key or --hash. A master forgets all requests "
            "when it restarts."
        )

    def _diagnose(
        self,
        namespace_id: NamespaceId,
        keys: bytes,
        is_prefix_chain: bool = False,
        unreachable_slots: Collection[int] = (),
    ) -> list[MissFinding]:
        """Why these packed keys would miss now.

        With `is_prefix_chain`, they are the blocks of a prompt that an engine missed. A key then
        takes the reason of a missing key before it.
        """
        # The namespaces in which these keys could name the same blocks.
        similar_ids = self._namespaces.similar_ids(namespace_id)
        runs = self._table.diagnose(namespace_id, PackedKeys(keys), similar_ids, is_prefix_chain)
        findings = []
        for reason, count, age_s, slot, other_index in runs:
            finding: MissFinding = {"reason": reason.name, "blocks": count}
            if reason is MissReason.present and self._pauses.is_paused("loads", namespace_id):
                finding["reason"] = "paused"
            elif reason is MissReason.present and slot in unreachable_slots:
                finding["reason"] = MissReason.node_down.name
            elif reason is MissReason.present and is_prefix_chain:  # Stored since the engine asked.
                finding["reason"] = MissReason.write_unfinished.name
            if age_s is not None:
                finding["age_s"] = age_s
            if slot in self._segments.by_slot:
                finding["node"] = self._segments.by_slot[slot].description.name
            if other_index is not None:
                start = other_index * NAMESPACE_ID_BYTES
                other_id = NamespaceId(similar_ids[start : start + NAMESPACE_ID_BYTES])
                finding["other_namespace"] = other_id.hex()
                if self._namespaces.differences(namespace_id, other_id).keys() & _TENANT_FIELDS:
                    finding["reason"] = "other_tenant"  # Most likely on purpose, so no alert.
            findings.append(finding)
        return findings

    def _add_differences(self, namespace_id: NamespaceId, findings: list[MissFinding]) -> None:
        """To each finding that names another namespace, add the fields in which that differs."""
        for finding in findings:
            if other_hex := finding.get("other_namespace"):
                other_id = NamespaceId(bytes.fromhex(other_hex))
                finding["differences"] = self._namespaces.differences(namespace_id, other_id)

    def _describe_namespace(
        self, namespace_id: NamespaceId, findings: list[MissFinding]
    ) -> dict[str, Any]:
        namespaces = self._namespaces
        # Another first hash (vLLM's NONE_HASH) or block size gives the same tokens other keys.
        # Those blocks look as if they were never stored, and only the warnings can explain them.
        has_unknown = any(finding["reason"] == MissReason.never_stored.name for finding in findings)
        ours = pb.Namespace(id=namespace_id, fields=namespaces.fields.get(namespace_id))
        return {
            "namespace": namespace_id.hex(),
            "model": namespaces.models.get(namespace_id),
            "warnings": namespaces.warnings(ours) if has_unknown else [],
        }
