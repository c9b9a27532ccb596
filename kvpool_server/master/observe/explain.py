"""The answer to the Explain RPC: it finds a request by any of its ids, and adds its timelines."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master.observe.dump_reports import DumpReports
from kvpool_server.master.observe.misses import MissTracker

MAX_PARTS = 256  # Of a request that vLLM runs as several, such as a batch of embeddings.

# What each of vLLM's routes puts before the id that a client sends, and between that id and the
# number of a part. The Responses API puts nothing before it.
_ROUTES = {
    "": "_",
    "cmpl-": None,  # The connector has already taken its numbers off.
    "chatcmpl-": "_",
    "generate-tokens-": None,
    **dict.fromkeys(("embd-", "pooling-", "classify-", "score-"), "-"),
    **dict.fromkeys(("generative-scoring-", "decision-", "transcribe-", "translate-"), "-"),
}
# The connector takes this for the number of a sample, and leaves it out of a request's id.
_SAMPLE_NUMBER = re.compile(r"\A\d+_")
# What an engine adds to the id of a response. Its log and its spans show the longer id.
_ENGINE_SUFFIXES = [re.compile(each) for each in (r"(-\d+|-[0-9a-f]{8})\Z", r"-\d+-[0-9a-f]{8}\Z")]


def explain(
    request: pb.ExplainRequest, misses: MissTracker, dump_reports: DumpReports
) -> dict[str, Any]:
    """What `kvpool explain --json` prints."""
    if request.keys:
        return misses.explain(request, [])

    def is_known(request_id: str) -> bool:
        return misses.knows(request_id) or bool(dump_reports.get(request_id))

    given = request.request_id
    ids = _ids_for(given, is_known) or _ids_of_sequence(given, dump_reports) or [given]
    sequences, timelines, errors = [], [], []
    for request_id in ids:
        reports = dump_reports.get(request_id)
        timelines += [_timeline_of(report) for report in reports if report.timeline.spans]
        try:
            explained = misses.explain(pb.ExplainRequest(request_id=request_id), reports)
            sequences += explained["sequences"]
        except checks.NotFound as error:  # A request that the master missed still has a timeline.
            errors.append(error)
    if not (sequences or timelines):
        raise errors[0]
    return {"sequences": sequences, "timelines": timelines}


def _ids_for(given: str, is_known: Callable[[str], bool]) -> list[str]:
    """The ids that engines have reported for the id that a client saw, or else for one it sent."""
    if is_known(given):
        return [given]

    def under(whole: str, separator: str | None) -> Iterator[str]:
        if is_known(whole):
            yield whole
        elif separator:
            parts = (f"{whole}{separator}{number}" for number in range(MAX_PARTS))
            yield from itertools.takewhile(is_known, parts)

    seen = [
        id_
        for prefix, separator in _ROUTES.items()
        if given.startswith(prefix)
        for id_ in under(given, separator)
    ]
    sent = (
        id_
        for prefix, separator in _ROUTES.items()
        for id_ in under(_SAMPLE_NUMBER.sub("", prefix + given), separator)
    )
    return [*dict.fromkeys(seen or sent)]


def _ids_of_sequence(given: str, dump_reports: DumpReports) -> list[str]:
    """The id of the request that has a sequence of this name, if there is one."""
    for suffix in _ENGINE_SUFFIXES:
        request_id = suffix.sub("", _SAMPLE_NUMBER.sub("", given))
        names = (f"{report.sequence_id}-" for report in dump_reports.get(request_id))
        if any(name.startswith(f"{given}-") for name in names):
            return [request_id]
    return []


def _timeline_of(report: pb.DumpReport) -> dict[str, Any]:
    return {
        "sequence_id": report.sequence_id,
        "arrived_at_s": report.timeline.arrived_us / 1e6,
        "finished": report.finished and not report.pending_blocks,
        "spans": [
            {"name": span.name, **_times_of(span), "count": span.count, "failed": span.has_failed}
            | {"transfers": [*map(_transfer_of, span.transfers)]}
            for span in report.timeline.spans
        ],
    }


def _transfer_of(transfer: pb.NodeTransfer) -> dict[str, Any]:
    names = ("node", "path", "tier", "moved_bytes", "failed_blocks")
    return {name: getattr(transfer, name) for name in names} | _times_of(transfer)


def _times_of(row: pb.TimelineSpan | pb.NodeTransfer) -> dict[str, float]:
    return {"start_s": row.start_us / 1e6, "seconds": row.duration_us / 1e6}
