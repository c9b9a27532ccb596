"""Sends finished requests' dump reports to the master."""

from collections import deque

from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.save_report import SaveReport
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._scheduler.tracing import RequestTracing

_MAX_FINAL_REPORTS = 256


class DumpReporter:
    """Sends a report when its request finishes, and again if saves were still pending then.

    It also keeps the latest reports, for `KVPoolConnector.succeed_dumped_blocks`.
    """

    def __init__(
        self, master: AsyncMasterClient, tracker: NamespaceTracker, tracing: RequestTracing
    ) -> None:
        self._master = master
        self._tracker = tracker
        self._tracing = tracing
        self._pending: dict[str, SaveReport] = {}  # By request id.
        self._final: deque[SaveReport] = deque(maxlen=_MAX_FINAL_REPORTS)

    def recent(self) -> list[SaveReport]:
        return [*self._final, *self._pending.values()]

    def on_first_token(self, report: SaveReport) -> None:
        """So that a request with a long answer can be explained, and counted, before it ends."""
        report.timeline.enter("decode")
        self._master.send_with_next_call(report.progress_message())

    def on_request_finished(self, report: SaveReport) -> None:
        report.timeline.enter(None)
        report.finished = True
        self._pending[report.request_id] = report
        self._send(report)

    def on_save_end(self, report: SaveReport) -> None:
        if report.finished and not report.pending_blocks:
            self._send(report)

    def _send(self, report: SaveReport) -> None:
        message = report.message()
        message.local_segments[:] = self._master.local_segment_ids()
        if namespaces := self._tracker.namespaces:
            main = next((each for each in namespaces if each.group.kind == "full"), namespaces[0])
            message.namespace_id = main.id
        self._master.send((), [message], is_urgent=False)
        if not report.pending_blocks:
            self._pending.pop(report.request_id, None)
            self._final.append(report)
            self._tracing.on_final_report(report.request_id, message)
