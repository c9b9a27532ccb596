"""The master's figures, as the one document behind `kvpool status` and /metrics."""

import bisect
import itertools
from collections import Counter, defaultdict
from typing import Any

from kvpool_client._address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.core import Core

BUCKETS_S = [round(m * 10.0**e, 5) for e in range(-5, 1) for m in (1, 2.5, 5)]
_REFUSALS = (pb.NO_SPACE, pb.TOO_LARGE, pb.NO_NODE)
_PUT_OUTCOMES = (pb.STORED, pb.PRESENT, pb.BUSY, pb.TRANSFER_FAILED, *_REFUSALS)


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
            failed_blocks=traffic.failed_blocks,
        )
        for seconds in traffic.seconds:
            self._transfer_seconds[route].add(seconds)

    def document(self) -> dict[str, Any]:
        core, totals = self._core, self._core.table.totals
        nodes = self._nodes()
        puts = {_name(outcome): core.put_outcomes[outcome] for outcome in _PUT_OUTCOMES}
        puts["expired"] = totals.abandoned_blocks
        transfers = [
            {"path": route[0], "direction": route[1], **counts}
            | {"seconds": self._transfer_seconds[route].document()}
            for route, counts in sorted(self._traffic.items())
        ]
        return {
            **{
                figure: sum(node[figure] for node in nodes if node["up"])
                for figure in ("blocks", "used_bytes", "capacity_bytes")
            },
            "leased_blocks": core.table.leased_blocks,
            "lookups": core.looked_up_keys,
            "hits": core.hit_keys,
            "puts": puts,
            "put_bytes": totals.stored_bytes,
            "get_bytes": totals.located_bytes,
            "spared_bytes": totals.spared_bytes,
            "evictions": totals.evicted_blocks,
            "eviction": core.eviction,
            "estimated_hit_rate": {
                f"{factor:g}": rate for factor, rate in core.table.estimated_hit_rates
            },
            "failures": {
                "bad_request": self.bad_requests,
                "checksum": totals.corrupt_blocks,
                "node_lost": totals.lost_blocks,
                "transfer": sum(counts["failed_blocks"] for counts in self._traffic.values()),
                "write_abandoned": totals.abandoned_blocks,
                **{_name(refusal): core.put_outcomes[refusal] for refusal in _REFUSALS},
            },
            "nodes": nodes,
            "transfers": transfers,
            "request_seconds": {op: d.document() for op, d in sorted(self.request_seconds.items())},
            "namespaces": [
                {"id": id_.hex(), "fields": fields}
                for id_, fields in core.namespaces.fields.items()
            ],
        }

    def _nodes(self) -> list[dict[str, Any]]:
        rows = []
        for slot, member in self._core.nodes.members.items():
            node, (blocks, used_bytes) = member.node, self._core.table.usage(slot)
            rows.append(
                {
                    "name": node.name,
                    "address": str(Address(node.host, node.port)),
                    "protocol": node.protocol,
                    "up": member.up,
                    "blocks": blocks,
                    "used_bytes": used_bytes,
                    "capacity_bytes": node.capacity_bytes,
                }
            )
        return rows


def _name(outcome: int) -> str:
    return pb.Outcome.Name(outcome).lower()
