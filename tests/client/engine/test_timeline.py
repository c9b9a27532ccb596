"""A request's timeline, on a clock that the test moves."""

import pytest

from kvpool_client._engine.jobs import JobResult
from kvpool_client._engine.timing.timeline import RequestTimeline
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import SegmentShare
from kvpool_server.master import checks


def result(started_wall_s=0.0, **seconds_by_node):
    shares = [SegmentShare(name, "tcp", False, s, 100, 0) for name, s in seconds_by_node.items()]
    return JobResult(1, [], max(seconds_by_node.values()), started_wall_s, shares)


def message_of(timeline):
    report = pb.DumpReport(hash_bytes=1)
    timeline.write_to(report.timeline)
    checks.check_batch(pb.RequestBatch(dump_reports=[report]))
    return report.timeline


def times(row):
    return row.start_us / 1e6, row.duration_us / 1e6


@pytest.mark.parametrize(("rank_clock_s", "start_s"), [(0, 1), (1e10, 2)], ids=["behind", "ahead"])
def test_ranks_share_a_row_for_each_node_inside_their_load(rank_clock_s, start_s):
    timeline = RequestTimeline(iter([0, 1, 5, 5, 7]).__next__)
    timeline.enter("load")
    timeline.enter("queue", results=[result(rank_clock_s, near=1, far=3)] * 2)
    for phase in ("prefill", None, "queue"):
        timeline.enter(phase)
    spans = message_of(timeline).spans
    assert [(s.name, *times(s)) for s in spans] == [
        ("queue", 0, 1),
        ("load", 1, 4),
        ("prefill", 5, 2),
    ]
    rows = [(row.node, *times(row), row.moved_bytes) for row in spans[1].transfers]
    assert rows == [("far", start_s, 3, 200), ("near", start_s, 1, 200)]


def test_saves_share_a_span_that_leaves_out_the_time_between_them():
    timeline = RequestTimeline(lambda: 0)
    for start_s, end_s in ((2, 3), (1, 4), (10, 11)):
        timeline.add("save", start_s, end_s)
    [span] = message_of(timeline).spans
    assert (*times(span), span.count) == (1, 4, 3)


def test_many_preemptions_and_nodes_stay_within_the_masters_limits():
    timeline = RequestTimeline(iter(range(0, 10**6, 100)).__next__)
    nodes = {f"{number} {'😀' * 2000}": number for number in range(50)}
    for _ in range(100):
        timeline.enter("load")
        timeline.add("lookup", 0, 1)
        timeline.enter("prefill", results=[result(**nodes)])
        timeline.add("save", 0, 100, results=[result(**nodes)])
        timeline.enter("decode")
        timeline.enter("queue")
    loads = [span for span in message_of(timeline).spans if span.name == "load"]
    assert sum(span.count for span in loads) == 100
    assert sum(row.moved_bytes for span in loads for row in span.transfers) == 100 * 50 * 100
    assert (
        loads[0].transfers[0].node.startswith("49 ") and loads[0].transfers[-1].node == "(others)"
    )
