"""The Pin and Prefetch RPCs, which act on the blocks of a tag or of a request."""

from collections.abc import Callable

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import validation
from kvpool_server.master import checks
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.segments import SegmentRegistry
from kvpool_server.master.control.selection import JobResults, digest_of, keys_of_request
from kvpool_server.master.observe.dump_reports import DumpReports

# Gives the reply once the work is done, and until then None.
PendingReply = Callable[[], pb.SelectionReply | None]


class Pins:
    """Retains, releases and prefetches selected blocks."""

    def __init__(
        self, table: Table, segments: SegmentRegistry, reports: DumpReports, jobs: JobResults
    ) -> None:
        self._table = table
        self._segments = segments
        self._reports = reports
        self._jobs = jobs

    def pin(self, request: pb.PinRequest) -> PendingReply:
        checks.check_selector(request.selector)
        validation.check_duration(request.duration_ms)
        table, duration_ms = self._table, request.duration_ms
        if digest := digest_of(request.selector):
            return self._result_of(table.retain_tag(digest, duration_ms))
        if not duration_ms:
            return self._for_each_batch(
                request.selector, lambda id_, keys: (table.release(id_, keys, 0), 0)
            )
        return self._for_each_batch(
            request.selector, lambda id_, keys: table.retain(id_, keys, duration_ms, True)
        )

    def prefetch(self, request: pb.PrefetchRequest) -> PendingReply:
        checks.check_selector(request.selector)
        checks.check_segment_ids(request.local_segments)
        table, local = self._table, self._segments.slots_of(request.local_segments)
        if digest := digest_of(request.selector):
            return self._result_of(table.prefetch_tag(digest, local))
        return self._for_each_batch(
            request.selector, lambda id_, keys: (table.prefetch(id_, keys, local), 0)
        )

    def _result_of(self, job: int) -> PendingReply:
        def reply() -> pb.SelectionReply | None:
            if not self._table.has_job_ended(job):
                return None
            counts = self._jobs.get(job)
            return pb.SelectionReply(blocks=counts.done, refused_blocks=counts.refused)

        return reply

    def _for_each_batch(
        self, selector: pb.Selector, act: Callable[[bytes, bytes], tuple[int, int]]
    ) -> PendingReply:
        batches, gaps = keys_of_request(self._reports, selector.request_id)
        reply = pb.SelectionReply(gaps=gaps)
        for done, refused in (act(*batch) for batch in dict.fromkeys(batches)):
            reply.blocks += done
            reply.refused_blocks += refused
        return lambda: reply
