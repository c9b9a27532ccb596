"""Finds the blocks that an admin's command names by a tag, a cache salt or a request id."""

from collections import OrderedDict
from typing import NamedTuple

from kvpool_client._common.protocol.constants import (
    MAX_BATCH_KEYS,
    NAMESPACE_ID_BYTES,
    SGLANG_SEQUENCE,
)
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._common.protocol.policy import tag_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.checks import NotFound
from kvpool_server.master.observe.dump_reports import KEPT_S, DumpReports

_MAX_JOB_RESULTS = 4096


class RequestKeys(NamedTuple):
    """The keys that one request has supplied."""

    batches: list[tuple[NamespaceId, PackedKeys]]
    gaps: list[str]  # For people: each reason why there may be more.


class JobCounts(NamedTuple):
    """The numbers of blocks that one of the table's jobs has counted."""

    done: int = 0
    refused: int = 0
    spared: int = 0


def digest_of(selector: pb.Selector) -> bytes:
    """The digest of a selector's tag or salt. Empty if it names a request."""
    return tag_digest(selector.tag) if selector.tag else selector.salt_digest


def keys_of_request(reports: DumpReports, request_id: str) -> RequestKeys:
    """Raises NotFound if the master does not know the request."""
    sequences, items = reports.get(request_id), reports.items_of(request_id)
    if not (sequences or items):
        raise NotFound(
            f"the master knows no request {request_id[:200]!r}. It forgets one after "
            f"{KEPT_S // 60} minutes at full load, and when it restarts"
        )
    batches = [
        (NamespaceId(item[:NAMESPACE_ID_BYTES]), PackedKeys(item[NAMESPACE_ID_BYTES:]))
        for item in items
    ]
    gaps = []
    for report in sequences:
        if report.sequence_id.startswith(SGLANG_SEQUENCE):
            gaps.append("the request ran on SGLang, which does not name its keys")
        elif not report.finished or report.pending_blocks:
            gaps.append("the request is still running or saving")
        elif report.dumped_blocks and not report.saved_namespace_ids:
            gaps.append("the request ran on an older kvpool, which does not name its keys")
        hashes, width = report.dumped_blocks + report.partly_dumped_blocks, report.hash_bytes
        starts = range(0, len(hashes), width)
        for first in range(0, len(starts), MAX_BATCH_KEYS):
            some = starts[first : first + MAX_BATCH_KEYS]
            keys = pack_keys([hashes[at : at + width] + report.adapter_salt for at in some])
            batches += [(NamespaceId(id_), keys) for id_ in report.saved_namespace_ids]
    return RequestKeys(batches, [*dict.fromkeys(gaps)])


class JobResults:
    """The results of the table's latest jobs on tags."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._results: OrderedDict[int, JobCounts] = OrderedDict()

    def collect(self) -> None:
        for number, *counts in self._table.take_job_results():
            self._results[number] = JobCounts(*counts)
            if len(self._results) > _MAX_JOB_RESULTS:
                self._results.popitem(last=False)

    def get(self, number: int) -> JobCounts:
        """All zero unless the job has ended lately."""
        self.collect()
        return self._results.get(number, JobCounts())
