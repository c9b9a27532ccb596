"""How often an agent reports to the master."""

from unittest import mock

import pytest

from kvpool_client._agent import upkeep
from kvpool_client._common.config.settings import Settings
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.troubles import TroubleLog


@pytest.fixture
def reports_of(monkeypatch):
    """Returns an agent's reports. In interval n it has traffic with the segment whose id is n."""
    monkeypatch.setattr(upkeep, "_INTERVAL_S", 1000)  # So its own thread does nothing.

    def run(segment_count, troubles=None, intervals=40, later_segment_count=0):
        master = mock.Mock(segment_count=segment_count, local_nodes=[], parse_sizes=lambda _: {})
        master.list_nodes.return_value = [pb.Node()] * later_segment_count
        transfers = mock.Mock(troubles=troubles or TroubleLog())
        transfers.traffic.drain.return_value = [pb.Traffic()]
        subject = upkeep.Upkeep(Settings("127.0.0.1:1"), master, transfers)
        master.segment_count = 0  # As after the restart of a master.
        for number in range(1, intervals + 1):
            transfers.troubles.on_success(pb.Node(segment_id=number))
            subject._report_if_due()
        reports = [call.args[0] for call in master.report.call_args_list]
        subject.close()
        return reports

    return run


def approvals(reports):
    return [report.healthy_segments for report in reports]


@pytest.mark.parametrize("segment_count, every", [(1, 1), (15, 1), (64, 8), (2560, 20)])
def test_reports_are_rarer_in_a_larger_pool_and_vouch_only_for_the_last_interval(
    reports_of, segment_count, every
):
    assert approvals(reports_of(segment_count)) == [[n] for n in range(every, 41, every)]


def test_reports_become_rarer_as_the_pool_grows(reports_of):
    reports = reports_of(1, intervals=640, later_segment_count=2560)
    assert approvals(reports[598:]) == [[599], [600], [620], [640]]


def test_a_trouble_is_reported_in_every_interval_however_large_the_pool(reports_of):
    troubles = TroubleLog()
    troubles.on_failure(pb.Node(segment_id=1000))
    assert [report.troubles.unreachable for report in reports_of(2560, troubles)] == [[1000]] * 40


def test_a_success_with_a_segment_in_doubt_is_reported_at_once(reports_of):
    troubles = TroubleLog()
    troubles.on_doubt(pb.Node(segment_id=7))
    assert approvals(reports_of(2560, troubles)) == [[7], [27]]
