"""The status document: all the master's figures, for `kvpool status` and /metrics."""

import bisect
import heapq
import itertools
from collections import Counter, defaultdict
from typing import Any

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import CopyPurpose
from kvpool_server.master.cluster.segments import RegisteredSegment
from kvpool_server.master.core import Core
from kvpool_server.master.requests import REFUSALS

# The upper bounds of a histogram's buckets: 10, 25 and 50 microseconds, and so on up to 5 s.
BUCKETS_S = [round(step * 10.0**exponent, 5) for exponent in range(-5, 1) for step in (1, 2.5, 5)]
_USAGE_FIGURES = ("blocks", "used_bytes", "capacity_bytes")
_PUT_OUTCOMES = (pb.STORED, pb.PRESENT, pb.BUSY, pb.TRANSFER_FAILED, pb.PAUSED, *REFUSALS)


class DurationHistogram:
    """A histogram of durations, with cumulative buckets as in Prometheus."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BUCKETS_S) + 1)
        self._sum_s = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(BUCKETS_S, seconds)] += 1
        self._sum_s += seconds

    def document(self) -> dict[str, Any]:
        bounds = [*map(str, BUCKETS_S), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return {"count": buckets["+Inf"], "sum": self._sum_s, "buckets": buckets}


class MasterStatus:
    """The builder of one term's status document.

    Most figures are read from the core. It keeps those that the gRPC service measures and that
    agents report.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self.bad_requests = 0
        self.request_seconds: defaultdict[str, DurationHistogram] = defaultdict(DurationHistogram)
        # Both are by path and direction.
        self._traffic: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._transfer_seconds: defaultdict[tuple[str, str], DurationHistogram] = defaultdict(
            DurationHistogram
        )

    def add_traffic(self, traffic: pb.Traffic) -> None:
        labels = (traffic.path, traffic.direction)
        self._traffic[labels].update(
            moved_bytes=traffic.moved_bytes,
            staged_bytes=traffic.staged_bytes,
            portable_bytes=traffic.portable_bytes,
            failed_blocks=traffic.failed_blocks,
        )
        for seconds in traffic.seconds:
            self._transfer_seconds[labels].add(seconds)

    def document(self) -> dict[str, Any]:
        core = self._core
        core.collect_evictions()
        totals, moves = core.table.totals, core.table.copy_totals
        rows = [(s.is_disk, self._segment_row(s)) for s in core.segments]
        rows += [(lost.is_disk, _lost_row(lost)) for lost in core.segments.lost]
        nodes = [row for is_disk, row in rows if not is_disk]
        disks = [row for is_disk, row in rows if is_disk]
        puts = {
            _outcome_name(outcome): core.requests.put_outcomes[outcome] for outcome in _PUT_OUTCOMES
        }
        puts["expired"] = totals.abandoned_blocks
        transfers = [
            {"path": path, "direction": direction, **counts}
            | {"seconds": self._transfer_seconds[path, direction].document()}
            for (path, direction), counts in sorted(self._traffic.items())
        ]
        return {
            **{name: sum(node[name] for node in nodes if node["up"]) for name in _USAGE_FIGURES},
            **{
                f"disk_{name}": sum(disk[name] for disk in disks if disk["up"])
                for name in _USAGE_FIGURES
            },
            "retained_bytes": core.table.retained_bytes,
            "expired_blocks": totals.expired_blocks,
            "leased_blocks": core.table.leased_blocks,
            "lookups": core.requests.looked_up_keys,
            "hits": core.requests.hit_keys,
            "misses": dict(core.misses.counts),
            "paused": core.pauses.document(),
            "rebuilding": core.is_rebuilding(),
            "puts": puts,
            "shed": dict(core.requests.shed_keys),
            "put_bytes": totals.stored_bytes,
            "get_bytes": totals.located_bytes,
            "spared_bytes": totals.spared_bytes,
            "evictions": totals.evicted_blocks + moves.memory_evictions,
            "disk_evictions": moves.disk_evictions,
            "recovered_blocks": totals.recovered_blocks,
            "copied_bytes": dict(zip(CopyPurpose.__members__, moves.copied_bytes, strict=True)),
            "eviction": core.eviction,
            "estimated_hit_rate": {
                f"{factor:g}": rate for factor, rate in core.table.estimated_hit_rates
            },
            "estimated_hit_rate_by_disk": {
                f"{factor:g}": rate for factor, rate in core.table.estimated_hit_rates_by_disk
            },
            "failures": {
                "bad_request": self.bad_requests,
                "checksum": totals.corrupt_blocks,
                "copy": moves.failed_blocks,
                "disk": core.sessions.disk_errors,
                "disk_behind": moves.unsaved_blocks,
                "not_retained": core.policies.unretained_blocks,
                "node_lost": totals.lost_blocks,
                "transfer": sum(counts["failed_blocks"] for counts in self._traffic.values()),
                "write_abandoned": totals.abandoned_blocks,
                **{
                    _outcome_name(refusal): core.requests.put_outcomes[refusal]
                    for refusal in REFUSALS
                },
            },
            **core.tenants.document(),
            "nodes": nodes,
            "disks": disks,
            "transfers": transfers,
            "request_seconds": {op: d.document() for op, d in sorted(self.request_seconds.items())},
            "models": core.models.document(),
            "prompts": core.prompts.document(),
            "namespaces": self._namespace_rows(),
        }

    def _segment_row(self, segment: RegisteredSegment) -> dict[str, Any]:
        node = segment.description
        blocks, used_bytes, _ = self._core.table.usage(node.slot)
        return _lost_row(node) | {
            "state": segment.state,
            "up": segment.is_up,
            "draining": segment.is_draining,
            "troubled_clients": segment.troubled_clients,
            "blocks": blocks,
            "used_bytes": used_bytes,
        }

    def _namespace_rows(self) -> list[dict[str, Any]]:
        """A row for each namespace that is described or has a tenant, and the largest others."""
        namespaces = self._core.namespaces
        fields, models = dict(namespaces.fields), namespaces.models
        usage = {NamespaceId(id_): row for id_, row in self._core.table.namespace_usage().items()}
        for id_ in usage.keys() - fields.keys():
            if tenant := namespaces.tenant_of(id_):
                fields[id_] = {"tenant_id": tenant}
        undescribed = heapq.nlargest(100, usage.keys() - fields.keys(), key=usage.__getitem__)
        figures = ("blocks", "used_bytes", "disk_blocks", "disk_used_bytes")
        return [
            {"id": id_.hex(), "model": models.get(id_), "fields": fields.get(id_, {})}
            | dict(zip(figures, usage.get(id_, (0, 0, 0, 0)), strict=False))
            for id_ in (*fields, *undescribed)
        ]


def _lost_row(node: pb.Node) -> dict[str, Any]:
    """The row of a segment that is no longer in the pool. A live one's row starts from it."""
    return {
        "name": node.name,
        "address": str(Address(node.host, node.port)),
        "protocol": node.protocol,
        "state": "lost",
        "up": False,
        "draining": False,
        "troubled_clients": 0,
        "blocks": 0,
        "used_bytes": 0,
        "capacity_bytes": node.capacity_bytes,
    } | ({"folder": node.disk_folder} if node.is_disk else {})


def _outcome_name(outcome: int) -> str:
    return pb.Outcome.Name(outcome).lower()
