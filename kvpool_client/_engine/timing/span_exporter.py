"""Turns timelines into OpenTelemetry spans. It needs the `otel` extra."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_MAX_QUEUED_REQUESTS = 1024
_CLOSE_S = 1.0

OtelSpan = Any


class SpanExporter:
    """Gives spans to this process's tracer provider, from a thread of its own.

    If the provider falls behind, spans are dropped. So a dead collector costs the caller nothing.
    """

    def __init__(self) -> None:
        self._provider = trace.get_tracer_provider()
        self._tracer = self._provider.get_tracer("kvpool")
        self._propagator = TraceContextTextMapPropagator()
        self._queue: queue.Queue[tuple[OtelSpan, pb.DumpReport, int] | None]
        self._queue = queue.Queue(_MAX_QUEUED_REQUESTS)
        self._has_logged = False
        self._thread = threading.Thread(target=self._run, name="kvpool-trace", daemon=True)
        self._thread.start()

    @staticmethod
    def has_provider() -> bool:
        """Whether something has set this process's tracer provider."""
        return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)

    def begin(
        self, headers: Mapping[str, str] | None, started_wall_s: float
    ) -> tuple[OtelSpan, dict[str, str]]:
        """Starts a request's outermost span, in the trace that these W3C headers name.

        If they name none, the span begins a trace, and the headers of that are returned with it.
        """
        parent = self._propagator.extract(headers or {})
        span = self._tracer.start_span(
            "kvpool.request", parent, start_time=int(1e9 * started_wall_s)
        )
        new_headers: dict[str, str] = {}
        if not trace.get_current_span(parent).get_span_context().is_valid:
            self._propagator.inject(new_headers, trace.set_span_in_context(span))
        return span, new_headers

    def end(self, span: OtelSpan, report: pb.DumpReport) -> None:
        """Ends a span from begin(), with the report's timeline under it. It never waits."""
        if span.is_recording():
            with contextlib.suppress(queue.Full):
                self._queue.put_nowait((span, report, time.time_ns()))

    def close(self) -> None:
        """Gives a healthy collector a moment to take the last spans."""
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)
            self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                self._export(*item)
            except Exception:  # A provider can have anyone's span processors.
                if not self._has_logged:
                    logger.exception("kvpool could not export a request's spans")
                self._has_logged = True
        with contextlib.suppress(Exception):
            self._provider.force_flush(int(1000 * _CLOSE_S))

    def _export(self, root: OtelSpan, report: pb.DumpReport, ended_ns: int) -> None:
        def add_span(
            name: str,
            parent: OtelSpan,
            row: pb.TimelineSpan | pb.NodeTransfer,
            has_failed: bool,
            **attributes: str | int,
        ) -> OtelSpan:
            start_ns = 1000 * (report.timeline.arrived_us + row.start_us)
            span = self._tracer.start_span(
                f"kvpool.{name}",
                trace.set_span_in_context(parent),
                attributes={f"kvpool.{key}": value for key, value in attributes.items()},
                start_time=start_ns,
            )
            if has_failed:
                span.set_status(trace.StatusCode.ERROR)
            span.end(start_ns + 1000 * row.duration_us)
            return span

        for row in report.timeline.spans:
            span = add_span(row.name, root, row, row.has_failed, count=row.count)
            for transfer in row.transfers:
                add_span(
                    "transfer",
                    span,
                    transfer,
                    transfer.failed_blocks > 0,
                    node=transfer.node,
                    path=transfer.path,
                    tier=transfer.tier,
                    moved_bytes=transfer.moved_bytes,
                    failed_blocks=transfer.failed_blocks,
                )
        root.set_attribute("kvpool.request_id", report.request_id)
        root.set_attribute("kvpool.sequence_id", report.sequence_id)
        root.set_attribute("kvpool.loaded_tokens", report.loaded_tokens)
        root.end(ended_ns)
