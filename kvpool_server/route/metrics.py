"""The router's Prometheus metrics. No label holds text that a client chose."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from kvpool_server.route.engines.client import EngineClient

_PREFIX = "kvpool_router_"
_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Each metric's type, name and meaning, and the attribute of EngineClient that it shows.
_ENGINE_METRICS = (
    (GaugeMetricFamily, "up", "Whether the engine passes its health check", "is_up"),
    (GaugeMetricFamily, "sleeping", "Whether the engine is asleep or paused", "is_asleep"),
    (GaugeMetricFamily, "in_flight", "Requests that the engine has now", "num_in_flight"),
    (CounterMetricFamily, "requests", "Requests that were sent to the engine", "num_requests"),
    (CounterMetricFamily, "failures", "Requests that the engine failed", "num_failures"),
)


class RouterMetrics(Collector):
    """Counts requests, and shows the state that `page` is given."""

    def __init__(self) -> None:
        self._engines: Mapping[str, Sequence[EngineClient]] = {}
        self._is_pool_up = False
        self._body_bytes = 0
        self._requests = Counter(
            f"{_PREFIX}requests", "Requests that have ended", ["route", "status"], registry=None
        )
        self._first_byte = Histogram(
            f"{_PREFIX}first_byte_seconds",
            "Time from a request's headers to the start of a successful answer",
            ["route"],
            buckets=_BUCKETS_S,
            registry=None,
        )
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record_request(self, route: str, status: int, first_byte_s: float | None) -> None:
        self._requests.labels(route, str(status)).inc()
        if first_byte_s is not None and status < 400:
            self._first_byte.labels(route).observe(first_byte_s)

    def page(
        self,
        accept: str,
        engines_by_role: "Mapping[str, Sequence[EngineClient]]",
        is_pool_up: bool,
        body_bytes: int,
    ) -> tuple[bytes, str]:
        """The text of /metrics and its content type, for a request's Accept header."""
        self._engines, self._is_pool_up, self._body_bytes = engines_by_role, is_pool_up, body_bytes
        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type

    def collect(self) -> Iterator[Metric]:
        for family in (*self._requests.collect(), *self._first_byte.collect()):
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
        yield GaugeMetricFamily(f"{_PREFIX}pool_up", "Whether the master answers", self._is_pool_up)
        yield GaugeMetricFamily(
            f"{_PREFIX}body_bytes", "Bytes of requests' bodies in memory", self._body_bytes
        )
        for kind, name, meaning, attribute in _ENGINE_METRICS:
            family = kind(f"{_PREFIX}engine_{name}", meaning, labels=["engine", "role"])
            for role, engines in self._engines.items():
                for engine in engines:
                    family.add_metric([engine.url, role], getattr(engine, attribute))
            yield family
