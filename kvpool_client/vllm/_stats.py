"""The connector's metrics, for vLLM's log and its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

COUNTERS = {
    "requests": "Requests that the engine admitted, each counted once.",
    "queried_tokens": "Their tokens that the engine's own cache lacked.",
    "hit_tokens": "Of those, the tokens that the pool had.",
    "loaded_tokens": "Tokens that were loaded and verified.",
    "failed_loads": "Loads of which some block was recomputed.",
    "skipped_loads": "Hits that were recomputed because that measured faster.",
    "failed_lookups": "Requests that went on without an answer from the master.",
    "dumped_blocks": "Blocks to save that were committed or already present.",
    "failed_blocks": "Blocks to save that are not known to be in the pool.",
    "dropped_blocks": "Of those, the blocks given up so as not to slow the engine.",
}
PENDING = "pending_blocks"


@dataclass
class ConnectorStats(KVConnectorStats):
    """One step's metrics. `data` has each counter's growth, and the blocks pending now."""

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        total: Counter[str] = Counter(self.data)
        total.update(other.data)
        return ConnectorStats({**total, PENDING: other.data.get(PENDING, 0)})

    def reduce(self) -> dict[str, int]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data


class ConnectorMetrics(KVConnectorPromMetrics):
    """The Prometheus metrics in the front end, which each engine's ConnectorStats update."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = {"labelnames": self._labelnames}
        metrics = {
            name: self._counter_cls(f"vllm:kvpool_{name}", text, **labels)
            for name, text in COUNTERS.items()
        }
        text = "Blocks whose save is under way."
        metrics[PENDING] = self._gauge_cls(f"vllm:kvpool_{PENDING}", text, **labels)
        self._by_engine = {
            engine: {name: metric.labels(*values) for name, metric in metrics.items()}
            for engine, values in self.per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            metric = self._by_engine[engine_idx][name]
            if name == PENDING:
                metric.set(value)
            else:
                metric.inc(value)
