"""The status document as Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

_GAUGES = {
    "leader": "Whether this master leads. A standby's other figures are zero.",
    "blocks": "Blocks in the memory of live nodes.",
    "used_bytes": "Bytes in use on live nodes, unfinished writes included.",
    "capacity_bytes": "Bytes that live nodes lend.",
    "disk_blocks": "Blocks on live disks.",
    "disk_used_bytes": "Bytes in use on live disks.",
    "disk_capacity_bytes": "Bytes that live disks lend.",
    "leased_blocks": "Blocks put or located in the last 2 s, which are evicted last.",
}
_NODE_GAUGES = {
    "up": "Whether the segment's heartbeats arrive.",
    "blocks": "Blocks in the segment.",
    "used_bytes": "Bytes in use in the segment.",
    "capacity_bytes": "Bytes that the segment lends.",
}
_COUNTERS = {
    "lookups": "Keys looked up or located.",
    "hits": "Keys looked up or located that were present.",
    "put_bytes": "Bytes committed.",
    "get_bytes": "Bytes that readers were given tickets for.",
    "spared_bytes": "Bytes that puts did not move, because the pool had them.",
    "evictions": "Blocks evicted from memory to make room.",
    "disk_evictions": "Blocks evicted from disk to make room.",
    "recovered_blocks": "Blocks that nodes brought with them when they joined.",
}
_LABELLED_COUNTERS = {
    "misses": ("reason", "Blocks that missed, by reason. A request counts once."),
    "puts": ("outcome", "Keys offered, by outcome."),
    "copied_bytes": ("purpose", "Bytes that nodes copied between segments."),
    "failures": ("reason", "Blocks or requests that failed, by reason."),
}
_MODEL_FIGURES = {
    "lookup_tokens": (CounterMetricFamily, "Prompt tokens that engines' own caches lacked."),
    "hit_tokens": (CounterMetricFamily, "Of those, the tokens that engines set out to load."),
    "used_bytes": (GaugeMetricFamily, "Bytes in memory, extra copies aside."),
    "evictions": (CounterMetricFamily, "Blocks evicted from memory to make room."),
}
_TRANSFER_COUNTERS = {
    "moved_bytes": "Bytes that agents moved.",
    "staged_bytes": "Bytes that passed through an agent's staging buffer.",
    "portable_bytes": "Bytes that agents moved by the slower, portable path to a device.",
    "failed_blocks": "Blocks that agents could not move.",
}


class StatusCollector(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"kvpool_{name}", text, status[name])
        for name, text in _NODE_GAUGES.items():
            for prefix, segments in (("node", "nodes"), ("node_disk", "disks")):
                gauge = GaugeMetricFamily(f"kvpool_{prefix}_{name}", text, labels=["node"])
                # The last, if a restarted node is back before its old stream was seen to end.
                for node, segment in {s["name"]: s for s in status[segments]}.items():
                    gauge.add_metric([node], segment[name])
                yield gauge
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"kvpool_{name}", text, status[name])
        for name, (label, text) in _LABELLED_COUNTERS.items():
            counter = CounterMetricFamily(f"kvpool_{name}", text, labels=[label])
            for value, count in status[name].items():
                counter.add_metric([value], count)
            yield counter
        estimate = GaugeMetricFamily(
            "kvpool_estimated_hit_rate",
            "The share of prompt blocks that would hit at a multiple of the capacity, by sampling.",
            labels=["capacity_factor"],
        )
        for factor, rate in status["estimated_hit_rate"].items():
            estimate.add_metric([factor], rate)
        yield estimate
        requests = HistogramMetricFamily(
            "kvpool_request_seconds", "The master's time on a batch.", labels=["operation"]
        )
        for operation, seconds in status["request_seconds"].items():
            requests.add_metric([operation], list(seconds["buckets"].items()), seconds["sum"])
        yield requests
        yield from self._transfers()
        for name, (family, text) in _MODEL_FIGURES.items():
            figure = family(f"kvpool_model_{name}", text, labels=["model"])
            for row in status["models"]:
                figure.add_metric([row["model"]], row[name])
            yield figure
        paused = GaugeMetricFamily(
            "kvpool_paused",
            "Whether an admin has paused it in any namespace.",
            labels=["operation"],
        )
        for operation, ids in status["paused"].items():
            paused.add_metric([operation], bool(ids))
        yield paused

    def _transfers(self) -> Iterator[Metric]:
        labels = ["path", "direction"]
        routes = [([row[label] for label in labels], row) for row in self._status["transfers"]]
        for name, text in _TRANSFER_COUNTERS.items():
            counter = CounterMetricFamily(f"kvpool_transfer_{name}", text, labels=labels)
            for route, row in routes:
                counter.add_metric(route, row[name])
            yield counter
        durations = HistogramMetricFamily(
            "kvpool_transfer_seconds", "An agent's time on a transfer.", labels=labels
        )
        for route, row in routes:
            durations.add_metric(
                route, list(row["seconds"]["buckets"].items()), row["seconds"]["sum"]
            )
        yield durations
