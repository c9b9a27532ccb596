"""Decides from clients' reports whether a segment is slow or unreachable for the whole pool.

A client avoids a segment on its own word. The master takes that word as one vote, since the fault
may be the client's. Votes are counted by host, since the ranks of one host share a network.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.segments import TICK_S, RegisteredSegment, SegmentRegistry

_VOTING_S = 1.5  # After the first complaint, other clients have this long to disagree.
_COMPLAINT_S = 5.0  # A complaint counts for this long. Its client repeats it twice a second.
_APPROVAL_S = 60.0  # A client that finds the segment healthy says so only when it uses it.
_LONE_VERDICT_S = 600.0  # How long the word of one host is shown once its clients have gone.
_MIN_HOSTS_TO_AVOID = 2
_MAX_VOTES = 1024  # For one segment.
_MAX_COMPLAINTS_PER_REPORT = 64  # A client with more has a fault of its own.


class _Vote(NamedTuple):
    """One client's last word on one segment."""

    trouble: str | None
    address: str
    local_segment_id: int  # One of those on its host, or 0 if it knows of none.
    ends_at_s: float


@dataclass
class _Doubt:
    """The votes on one segment, since a client first complained of it."""

    began_at_s: float
    shown_until_s: float = 0.0  # If every vote lapses.
    votes: dict[int, _Vote] = field(default_factory=dict)  # By client id.


class Doubts:
    """The segments that clients have complained of. It sets their trouble in the registry.

    A segment is shown as troubled while more hosts complain than approve. It stays so when the
    complaints lapse, until some client approves. Every client is steered away from it only while
    at least two hosts complain.
    """

    def __init__(self, segments: SegmentRegistry) -> None:
        self._segments = segments
        self._doubts: dict[int, _Doubt] = {}  # By segment id.
        self._now_s = 0.0  # It is counted in ticks, so that no vote lapses while the master stalls.

    def on_report(self, report: pb.ReportRequest, address: str) -> None:
        """Count the votes of a report that came from this address."""
        complaints = dict.fromkeys(report.troubles.slow, "slow")
        complaints |= dict.fromkeys(report.troubles.unreachable, "unreachable")
        if not (complaints or self._doubts):
            return
        host = address, min(report.local_segments, default=0)
        approval = _Vote(None, *host, self._now_s + _APPROVAL_S)
        for segment_id in self._doubts.keys() & report.healthy_segments:
            self._add_vote(segment_id, report.client_id, approval)
        # Trouble with a segment on the client's own host says nothing of the network.
        remote_ids = complaints.keys() - report.local_segments
        segments = [*filter(None, map(self._segments.by_id, remote_ids))]
        if self._is_credible(segments, report):
            for segment in segments:
                segment.is_in_doubt = True
                segment_id = segment.description.segment_id
                self._doubts.setdefault(segment_id, _Doubt(self._now_s))
                complaint = _Vote(complaints[segment_id], *host, self._now_s + _COMPLAINT_S)
                self._add_vote(segment_id, report.client_id, complaint)

    def forget(self, segment: RegisteredSegment) -> bool:
        """Discard the votes on a segment. Returns whether there were any."""
        segment.is_in_doubt, segment.troubled_clients = False, 0
        self._segments.set_trouble(segment, None, is_avoided=False)
        return self._doubts.pop(segment.description.segment_id, None) is not None

    def tick(self) -> None:
        self._now_s += TICK_S
        for segment_id, doubt in [*self._doubts.items()]:
            doubt.votes = {c: v for c, v in doubt.votes.items() if v.ends_at_s > self._now_s}
            if not (segment := self._segments.by_id(segment_id)):
                del self._doubts[segment_id]
            elif self._now_s >= doubt.began_at_s + _VOTING_S:
                self._decide(segment, doubt)

    def _is_credible(self, segments: list[RegisteredSegment], report: pb.ReportRequest) -> bool:
        """False for a client that has trouble with several nodes, and with most remote ones."""
        names = {segment.description.name for segment in segments}
        if len(names) < 2:
            return True
        local_ids = set(report.local_segments)
        remote_count = sum(
            not (segment.is_disk or segment.description.segment_id in local_ids)
            for segment in self._segments
        )
        return 2 * len(names) <= remote_count and len(segments) <= _MAX_COMPLAINTS_PER_REPORT

    def _add_vote(self, segment_id: int, client_id: int, vote: _Vote) -> None:
        votes = self._doubts[segment_id].votes
        if client_id in votes or len(votes) < _MAX_VOTES:
            votes[client_id] = vote

    def _decide(self, segment: RegisteredSegment, doubt: _Doubt) -> None:
        votes = doubt.votes.values()
        complaining_hosts = _count_hosts([vote for vote in votes if vote.trouble])
        approving_hosts = _count_hosts([vote for vote in votes if not vote.trouble])
        troubles = Counter(vote.trouble for vote in votes if vote.trouble)
        segment.troubled_clients = troubles.total()
        if complaining_hosts > approving_hosts:
            is_avoided = complaining_hosts >= _MIN_HOSTS_TO_AVOID
            shown_s = math.inf if is_avoided else _LONE_VERDICT_S
            doubt.shown_until_s = max(doubt.shown_until_s, self._now_s + shown_s)
            self._segments.set_trouble(segment, troubles.most_common(1)[0][0], is_avoided)
        elif complaining_hosts:
            self._segments.set_trouble(segment, None, is_avoided=False)
        elif approving_hosts or not segment.trouble or self._now_s > doubt.shown_until_s:
            self.forget(segment)
        else:  # No client is left to probe it, so new ones must be let to try.
            self._segments.set_trouble(segment, segment.trouble, is_avoided=False)


def _count_hosts(votes: list[_Vote]) -> int:
    """Clients that share a local segment are on one host, even in pods with addresses of their own.

    One that knows of no local segment is on the host of any other client with its address.
    """
    placed = [vote for vote in votes if vote.local_segment_id]
    other_addresses = {vote.address for vote in votes} - {vote.address for vote in placed}
    return len({vote.local_segment_id for vote in placed}) + len(other_addresses)
