"""The master's Prometheus metrics, which are all made from the status document."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from kvpool_server.master.cluster.segments import STATES

_GAUGES = {
    "leader": "Whether this master leads. A standby's other figures are zero.",
    "blocks": "Blocks in the memory of live nodes.",
    "used_bytes": "Bytes in use on live nodes, unfinished writes included.",
    "capacity_bytes": "Bytes that live nodes lend.",
    "disk_blocks": "Blocks on live disks.",
    "disk_used_bytes": "Bytes in use on live disks.",
    "disk_capacity_bytes": "Bytes that live disks lend.",
    "retained_bytes": "Bytes of the blocks that are retained in memory.",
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
    "expired_blocks": "Blocks removed because their time had passed.",
    "recovered_blocks": "Blocks that nodes brought with them when they joined.",
}
_LABELLED_COUNTERS = {
    "misses": ("reason", "Blocks that missed, by reason. A request counts once."),
    "puts": ("outcome", "Keys that clients tried to put, by outcome."),
    "shed": ("operation", "Keys that the master refused unseen, since it was overloaded."),
    "copied_bytes": ("purpose", "Bytes that nodes copied between segments."),
    "failures": ("reason", "Blocks or requests that failed, by reason."),
}
_MODEL_FIGURES = {
    "lookup_tokens": (CounterMetricFamily, "Prompt tokens that engines' own caches lacked."),
    "hit_tokens": (CounterMetricFamily, "Of those, the tokens that engines set out to load."),
    "used_bytes": (GaugeMetricFamily, "Bytes in memory, extra copies aside."),
    "evictions": (CounterMetricFamily, "Blocks evicted from memory to make room."),
}
_PROMPT_COUNTERS = {
    "tokens": ("prompt_tokens", "Prompt tokens of the requests that may load from the pool."),
    "held_tokens": ("prompt_held_tokens", "Of those, the tokens in engines' own caches."),
    "supplied_tokens": ("prompt_supplied_tokens", "Prompt tokens that were loaded and verified."),
    "reusable_tokens": (
        "prompt_reusable_tokens",
        "Prompt tokens that a pool which lost nothing would have supplied.",
    ),
    "saved_seconds": ("prefill_saved_seconds", "Engines' time to prefill the supplied tokens."),
}
_TENANT_FIGURES = {
    "lookups": (CounterMetricFamily, "Keys looked up or located."),
    "hits": (CounterMetricFamily, "Of those, the keys that were present."),
    "evictions": (CounterMetricFamily, "Blocks evicted from memory to make room."),
    "used_bytes": (GaugeMetricFamily, "Bytes in memory, extra copies aside."),
    "disk_used_bytes": (GaugeMetricFamily, "Bytes on disk, extra copies aside."),
    "retained_bytes": (GaugeMetricFamily, "Bytes that are retained in memory."),
    "quota_bytes": (GaugeMetricFamily, "The quota in memory, or 0 for none."),
}
_ESTIMATES = {
    "estimated_hit_rate": (
        "The share of prompt blocks that would hit, in either tier, at a multiple of the memory."
    ),
    "estimated_hit_rate_by_disk": "The same at a multiple of the disks' capacity.",
}
_TRANSFER_COUNTERS = {
    "moved_bytes": "Bytes that agents moved.",
    "staged_bytes": "Bytes that passed through an agent's staging buffer.",
    "portable_bytes": "Bytes that agents moved by the slower, portable path to a device.",
    "failed_blocks": "Blocks that agents could not move.",
}


class StatusCollector(Collector):
    """A Prometheus collector that yields the figures of one status document."""

    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, help_text in _GAUGES.items():
            yield GaugeMetricFamily(f"kvpool_{name}", help_text, status[name])
        yield from _segment_metrics("kvpool_node", status["nodes"])
        yield from _segment_metrics("kvpool_node_disk", status["disks"])
        for name, help_text in _COUNTERS.items():
            yield CounterMetricFamily(f"kvpool_{name}", help_text, status[name])
        for name, (label, help_text) in _LABELLED_COUNTERS.items():
            counter = CounterMetricFamily(f"kvpool_{name}", help_text, labels=[label])
            for value, count in status[name].items():
                counter.add_metric([value], count)
            yield counter
        for name, help_text in _ESTIMATES.items():
            estimate = GaugeMetricFamily(f"kvpool_{name}", help_text, labels=["capacity_factor"])
            for factor, rate in status[name].items():
                estimate.add_metric([factor], rate)
            yield estimate
        requests = HistogramMetricFamily(
            "kvpool_request_seconds", "The master's time on a batch.", labels=["operation"]
        )
        for operation, seconds in status["request_seconds"].items():
            requests.add_metric([operation], list(seconds["buckets"].items()), seconds["sum"])
        yield requests
        yield from self._transfer_metrics()
        for kind, figures in (("model", _MODEL_FIGURES), ("tenant", _TENANT_FIGURES)):
            for name, (family, help_text) in figures.items():
                figure = family(f"kvpool_{kind}_{name}", help_text, labels=[kind])
                for row in status[f"{kind}s"]:
                    figure.add_metric([row[kind]], row[name])
                yield figure
        for key, (name, help_text) in _PROMPT_COUNTERS.items():
            counter = CounterMetricFamily(f"kvpool_{name}", help_text, labels=["model"])
            for row in status["prompts"]["models"]:
                counter.add_metric([row["model"]], row[key])
            yield counter
        paused = GaugeMetricFamily(
            "kvpool_paused",
            "Whether an admin has paused it in any namespace.",
            labels=["operation"],
        )
        for operation, ids in status["paused"].items():
            paused.add_metric([operation], bool(ids))
        yield paused

    def _transfer_metrics(self) -> Iterator[Metric]:
        labels = ["path", "direction"]
        labelled_rows = [
            ([row[label] for label in labels], row) for row in self._status["transfers"]
        ]
        for name, help_text in _TRANSFER_COUNTERS.items():
            counter = CounterMetricFamily(f"kvpool_transfer_{name}", help_text, labels=labels)
            for label_values, row in labelled_rows:
                counter.add_metric(label_values, row[name])
            yield counter
        durations = HistogramMetricFamily(
            "kvpool_transfer_seconds", "An agent's time on a transfer.", labels=labels
        )
        for label_values, row in labelled_rows:
            durations.add_metric(
                label_values, list(row["seconds"]["buckets"].items()), row["seconds"]["sum"]
            )
        yield durations


def _segment_metrics(prefix: str, rows: list[dict[str, Any]]) -> Iterator[Metric]:
    """The gauges of each node's memory, or of all its disks together."""
    rows_by_node: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        rows_by_node.setdefault(row["name"], []).append(row)
    if prefix == "kvpool_node":
        # A restarted node is listed twice, until its old stream ends. The newer one comes later.
        rows_by_node = {node: listed[-1:] for node, listed in rows_by_node.items()}
    for name, help_text in _NODE_GAUGES.items():
        gauge = GaugeMetricFamily(f"{prefix}_{name}", help_text, labels=["node"])
        for node, listed in rows_by_node.items():
            values = [row[name] for row in listed]
            gauge.add_metric([node], all(values) if name == "up" else sum(values))
        yield gauge
    states = GaugeMetricFamily(
        f"{prefix}_state", "1 for the state that it is in, and else 0.", labels=["node", "state"]
    )
    for node, listed in rows_by_node.items():
        worst = max((row["state"] for row in listed), key=STATES.index)
        for state in STATES:
            states.add_metric([node, state], state == worst)
    yield states
