"""The master's figures, as the one document behind `kvpool status` and /metrics."""

import bisect
import heapq
import itertools
from collections import Counter, defaultdict
from typing import Any

from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Purpose
from kvpool_server.master.cluster.nodes import Member
from kvpool_server.master.core import REFUSALS, Core

BUCKETS_S = [round(m * 10.0**e, 5) for e in range(-5, 1) for m in (1, 2.5, 5)]
_USAGE = ("blocks", "used_bytes", "capacity_bytes")
_PUT_OUTCOMES = (pb.STORED, pb.PRESENT, pb.BUSY, pb.TRANSFER_FAILED, pb.PAUSED, *REFUSALS)


class Durations:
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


class Stats:
    """Adds what the shell and the agents measure to what the core counts."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.bad_requests = 0
        self.request_seconds: defaultdict[str, Durations] = defaultdict(Durations)
        self._traffic: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._transfer_seconds: defaultdict[tuple[str, str], Durations] = defaultdict(Durations)

    def add_traffic(self, traffic: pb.Traffic) -> None:
        route = (traffic.path, traffic.direction)
        self._traffic[route].update(
            moved_bytes=traffic.moved_bytes,
            staged_bytes=traffic.staged_bytes,
            portable_bytes=traffic.portable_bytes,
            failed_blocks=traffic.failed_blocks,
        )
        for seconds in traffic.seconds:
            self._transfer_seconds[route].add(seconds)

    def document(self) -> dict[str, Any]:
        core, totals, moves = self._core, self._core.table.totals, self._core.table.move_totals
        members = core.nodes.members.values()
        nodes = [self._segment(member) for member in members if not member.node.is_disk]
        disks = [self._segment(member) for member in members if member.node.is_disk]
        puts = {_name(outcome): core.put_outcomes[outcome] for outcome in _PUT_OUTCOMES}
        puts["expired"] = totals.abandoned_blocks
        transfers = [
            {"path": route[0], "direction": route[1], **counts}
            | {"seconds": self._transfer_seconds[route].document()}
            for route, counts in sorted(self._traffic.items())
        ]
        return {
            **{name: sum(node[name] for node in nodes if node["up"]) for name in _USAGE},
            **{f"disk_{name}": sum(disk[name] for disk in disks if disk["up"]) for name in _USAGE},
            "leased_blocks": core.table.leased_blocks,
            "lookups": core.looked_up_keys,
            "hits": core.hit_keys,
            "misses": dict(core.misses.counts),
            "paused": core.pauses.document(),
            "rebuilding": core.is_rebuilding(),
            "puts": puts,
            "put_bytes": totals.stored_bytes,
            "get_bytes": totals.located_bytes,
            "spared_bytes": totals.spared_bytes,
            "evictions": totals.evicted_blocks + moves.memory_evictions,
            "disk_evictions": moves.disk_evictions,
            "recovered_blocks": totals.recovered_blocks,
            "copied_bytes": dict(zip(Purpose.__members__, moves.copied_bytes, strict=True)),
            "eviction": core.eviction,
            "estimated_hit_rate": {
                f"{factor:g}": rate for factor, rate in core.table.estimated_hit_rates
            },
            "failures": {
                "bad_request": self.bad_requests,
                "checksum": totals.corrupt_blocks,
                "copy": moves.failed_blocks,
                "disk": core.lenders.disk_errors,
                "disk_behind": moves.unsaved_blocks,
                "node_lost": totals.lost_blocks,
                "transfer": sum(counts["failed_blocks"] for counts in self._traffic.values()),
                "write_abandoned": totals.abandoned_blocks,
                **{_name(refusal): core.put_outcomes[refusal] for refusal in REFUSALS},
            },
            "nodes": nodes,
            "disks": disks,
            "transfers": transfers,
            "request_seconds": {op: d.document() for op, d in sorted(self.request_seconds.items())},
            "models": core.models.document(),
            "namespaces": self._namespaces(),
        }

    def _segment(self, member: Member) -> dict[str, Any]:
        node = member.node
        blocks, used_bytes, _ = self._core.table.usage(node.slot)
        return {
            "name": node.name,
            "address": str(Address(node.host, node.port)),
            "protocol": node.protocol,
            "up": member.up,
            "draining": member.is_draining,
            "blocks": blocks,
            "used_bytes": used_bytes,
            "capacity_bytes": node.capacity_bytes,
        }

    def _namespaces(self) -> list[dict[str, Any]]:
        """Those that clients have described, and the largest of those known only from nodes."""
        fields, shares = self._core.namespaces.fields, self._core.table.shares()
        nameless = heapq.nlargest(100, shares.keys() - fields.keys(), shares.__getitem__)
        models = self._core.namespaces.models
        figures = ("blocks", "used_bytes", "disk_blocks", "disk_used_bytes")
        return [
            {"id": id_.hex(), "model": models.get(id_), "fields": fields.get(id_, {})}
            | dict(zip(figures, shares.get(id_, (0, 0, 0, 0)), strict=True))
            for id_ in (*fields, *nameless)
        ]


def _name(outcome: int) -> str:
    return pb.Outcome.Name(outcome).lower()
