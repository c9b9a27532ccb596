"""Puts each request's timeline in the OpenTelemetry trace that has vLLM's span of that request."""

import logging
from typing import TYPE_CHECKING, Any

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import Request, VllmConfig

if TYPE_CHECKING:
    from kvpool_client._engine.timing.span_exporter import SpanExporter

logger = logging.getLogger(__name__)


class RequestTracing:
    """The open span of each request. It does nothing unless vLLM has --otlp-traces-endpoint."""

    def __init__(self, config: VllmConfig) -> None:
        endpoint = config.observability_config.otlp_traces_endpoint
        self._exporter = _start_exporter(endpoint) if endpoint else None
        self._spans: dict[str, Any] = {}  # By request id.
        self._has_logged = False

    def on_request(self, request: Request) -> None:
        if not self._exporter:
            return
        try:
            span, new_headers = self._exporter.begin(request.trace_headers, request.arrival_time)
        except Exception:  # A client's header or a provider's sampler must not end the engine.
            if not self._has_logged:
                logger.exception("kvpool could not trace a request")
            self._has_logged = True
            return
        self._spans[request.request_id] = span
        if new_headers:
            # vLLM's front end makes its span when the request ends, from the headers that the
            # scheduler returns. With none, that span would begin a trace of its own.
            request.trace_headers = new_headers

    def on_final_report(self, request_id: str, report: pb.DumpReport) -> None:
        if self._exporter and (span := self._spans.pop(request_id, None)):
            self._exporter.end(span, report)

    def close(self) -> None:
        if self._exporter:
            self._exporter.close()


def _start_exporter(endpoint: str) -> "SpanExporter | None":
    try:
        from vllm.tracing import init_tracer

        from kvpool_client._engine.timing.span_exporter import SpanExporter

        if not SpanExporter.has_provider():  # As in an engine that no front end has started.
            init_tracer("vllm.engine_core", endpoint)
        return SpanExporter()
    except ImportError as error:
        logger.warning("kvpool exports no spans: %s. Install kvpool's extra 'otel'.", error)
    except Exception as error:
        logger.warning("kvpool exports no spans: %s. Check the OTEL_ variables.", error)
    return None
