"""Why blocks miss: counted by reason, and kept for each recent request.

An engine's misses are counted when it admits a request, however often it asked before. That is also
the last moment at which the reason can be seen, since the request then stores the blocks itself.
"""

import json
from collections.abc import Callable
from typing import Any

from kvpool_client._common.protocol.constants import KEY_BYTES, NAMESPACE_ID_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master._table import Reason, Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.nodes import Nodes
from kvpool_server.master.observe.recent import RecentRequests

MAX_BYTES = 32 << 20
MAX_SEQUENCES = 100_000
REASONS = (*(name for name in Reason.__members__ if name != "present"), "other_tenant", "paused")

_REPEAT_S, _REMEMBERED_CALLS = 5.0, 4096
_TENANCY = {"tenant_id", "cache_prefix"}
_TOKENS = ("prompt_tokens", "held_tokens", "hit_tokens", "skipped_tokens", "barred_tokens")

Finding = dict[str, Any]


class Misses:
    def __init__(
        self,
        table: Table,
        nodes: Nodes,
        namespaces: Namespaces,
        pauses: Pauses,
        clock_s: Callable[[], float],
    ) -> None:
        self._table, self._nodes, self._namespaces = table, nodes, namespaces
        self._pauses, self._clock_s = pauses, clock_s
        self.counts = dict.fromkeys(REASONS, 0)
        self._admitted = RecentRequests(MAX_BYTES, MAX_SEQUENCES)
        self._asked_s: dict[tuple[bytes, bytes], float] = {}  # By namespace and last missing key.

    def hear(self, request: pb.Request, outcomes: bytes) -> None:
        """Count the misses of an agent's lookup or locate, unless it is polling."""
        space = request.namespace_id
        if (first := outcomes.find(pb.ABSENT)) < 0 or not self._namespaces.is_agents(space):
            return
        keys = request.keys[first * KEY_BYTES : (outcomes.rfind(pb.ABSENT) + 1) * KEY_BYTES]
        if len(self._asked_s) >= _REMEMBERED_CALLS:
            self._asked_s.clear()
        call, now_s = (space, keys[-KEY_BYTES:]), self._clock_s()
        last_s, self._asked_s[call] = self._asked_s.get(call), now_s
        if last_s is None or now_s >= last_s + _REPEAT_S:
            for finding in self._diagnose(space, keys):
                if finding["reason"] != "present":
                    self.counts[finding["reason"]] += finding["blocks"]

    def admit(self, request: pb.Request) -> None:
        admit, space = request.admit, request.namespace_id
        findings = self._diagnose(space, request.keys, is_chain=True)
        if admit.stranded_blocks:
            (wanted,) = self._diagnose(admit.wanted_namespace_id, admit.wanted_key, is_chain=True)
            group = self._namespaces.fields.get(admit.wanted_namespace_id, {}).get("cache_group")
            findings.insert(0, wanted | {"blocks": admit.stranded_blocks, "cache_group": group})
        for finding in findings:
            self.counts[finding["reason"]] += finding["blocks"]
            finding["tokens"] = finding["blocks"] * admit.block_tokens
        sequence = {name: getattr(admit, name) for name in (*_TOKENS, "unanswered", "sequence_id")}
        # The id is there to count towards the store's bytes.
        record = [admit.request_id, self._clock_s(), space.hex(), sequence, findings]
        self._admitted.put(admit.request_id, admit.sequence_id, json.dumps(record).encode())

    def explain(self, request: pb.ExplainRequest, reports: list[pb.DumpReport]) -> dict[str, Any]:
        """`reports` are the request's."""
        checks.check_explain(request)
        if keys := request.keys:
            space, starts = request.namespace_id, range(0, len(keys), KEY_BYTES)
            findings = [self._diagnose(space, keys[at : at + KEY_BYTES])[0] for at in starts]
            return self._describe(space, findings) | {"keys": findings}
        loaded = {report.sequence_id: report.loaded_tokens for report in reports if report.finished}
        sequences = []
        for record in self._admitted.get(request.request_id):
            _, admitted_s, namespace, sequence, findings = json.loads(record)
            sequence["age_s"] = int(self._clock_s() - admitted_s)
            sequence["loaded_tokens"] = loaded.get(sequence["sequence_id"])
            described = self._describe(bytes.fromhex(namespace), findings)
            sequences.append(sequence | described | {"misses": findings})
        if sequences:
            return {"sequences": sequences}
        if reports:
            raise checks.NotFound(
                "an engine has reported that request, but no lookup for it. Either it has not left "
                "the queue, or the engine could not use the pool then, which its log would say."
            )
        raise checks.NotFound(
            "no recent request has that id. Give the 'id' of vLLM's response, or a namespace "
            "with --key or --hash. A master forgets all requests when it restarts."
        )

    def _diagnose(self, space: bytes, keys: bytes, is_chain: bool = False) -> list[Finding]:
        others, findings = self._namespaces.neighbours(space), []
        rows = self._table.diagnose(space, keys, others, is_chain)
        for reason, count, age_s, slot, other in rows:
            finding: Finding = {"reason": reason.name, "blocks": count}
            if reason is Reason.present and self._pauses.covers("loads", space):
                finding["reason"] = "paused"
            elif reason is Reason.present and is_chain:  # It has come since the engine asked.
                finding["reason"] = Reason.write_unfinished.name
            if age_s is not None:
                finding["age_s"] = age_s
            if slot in self._nodes.members:
                finding["node"] = self._nodes.members[slot].node.name
            if other is not None:
                other_id = others[other * NAMESPACE_ID_BYTES :][:NAMESPACE_ID_BYTES]
                finding["other_namespace"] = other_id.hex()
                if self._namespaces.differences(space, other_id).keys() & _TENANCY:
                    finding["reason"] = "other_tenant"  # Most likely on purpose, so no alert.
            findings.append(finding)
        return findings

    def _describe(self, space: bytes, findings: list[Finding]) -> dict[str, Any]:
        namespaces = self._namespaces
        for finding in findings:
            if other := finding.get("other_namespace"):
                finding["differences"] = namespaces.differences(space, bytes.fromhex(other))
        # Another hash root or block size gives the same tokens other keys, which no search finds.
        is_unknown = any(finding["reason"] == Reason.never_stored.name for finding in findings)
        ours = pb.Namespace(id=space, fields=namespaces.fields.get(space))
        return {
            "namespace": space.hex(),
            "model": namespaces.models.get(space),
            "warnings": namespaces.warnings(ours) if is_unknown else [],
        }
