"""One message of an Exchange stream, from its bytes to those of its reply."""

import time
from collections.abc import Callable

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.api.decoding import decode
from kvpool_server.master.leader.term import LeaderTerm
from kvpool_server.master.requests import BatchRun


class BatchCall:
    """A batch as a call for the SheddingQueue. Its first step decodes it."""

    def __init__(
        self,
        term: LeaderTerm,
        message: bytes,
        stream_id: int,
        on_dump_report: Callable[[str], None],
    ) -> None:
        """`on_dump_report` is given the request id of each dump report, once that is recorded."""
        self._term = term
        self._message = message
        self._stream_id = stream_id
        self._on_dump_report = on_dump_report
        self._run: BatchRun | None = None
        self._seconds = 0.0

    def step(self, is_shed: bool) -> bytes | None:
        """Answer one request. Returns the serialised reply after the last."""
        started_s, term = time.perf_counter(), self._term
        term.check_held()
        if self._run is None:
            batch = decode(pb.RequestBatch, self._message)
            self._run = term.core.begin_batch(batch, self._stream_id)
        if not self._run.step(is_shed):
            self._seconds += time.perf_counter() - started_s
            return None
        batch, reply = self._run.batch, self._run.replies.SerializeToString()
        for report in batch.dump_reports:
            self._on_dump_report(report.request_id)
        operations = {str(request.WhichOneof("operation")) for request in batch.requests}
        operation = operations.pop() if len(operations) == 1 else "mixed"
        if operation != "scratch":  # The doctor's test shows in no figure.
            seconds = self._seconds + time.perf_counter() - started_s
            term.status.request_seconds[operation].add(seconds)
        # These two log nothing that is urgent, unless they change labels.
        table = term.core.table
        if operation not in ("lookup", "reserve") or table.has_work or table.label_count:
            term.notify()
        return reply
