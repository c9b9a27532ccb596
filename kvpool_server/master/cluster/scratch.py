"""Lends a few free bytes of a segment, in which `kvpool doctor` tries a put and a get.

The bytes never get an entry. So nothing is logged, counted or left behind.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvpool_client._common.protocol.constants import CHECKSUM_BYTES, TICKET
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.segments import RegisteredSegment, SegmentRegistry

MAX_LOANS = 256
_USUAL_BYTES = 1024 + CHECKSUM_BYTES
_SMALLEST_BYTES = 64  # Every gap has this many.
_LOAN_S = 3.0  # The length of the table's quarantine, which is what frees the bytes.


class _Loan(NamedTuple):
    """Bytes that a client has not given back yet."""

    segment: RegisteredSegment
    offset: int
    ends_at_s: float


class ScratchSpace:
    """Answers the requests of kind `scratch`."""

    def __init__(
        self, table: Table, segments: SegmentRegistry, clock_s: Callable[[], float]
    ) -> None:
        self._table = table
        self._segments = segments
        self._clock_s = clock_s
        self._loans: dict[int, _Loan] = {}  # By write id.
        self._write_ids = itertools.count(1)

    def run(self, request: pb.Scratch, reply: pb.Reply) -> None:
        now_s = self._clock_s()
        self._loans = {id_: loan for id_, loan in self._loans.items() if now_s < loan.ends_at_s}
        segment = self._segments.by_id(request.segment_id)
        if not request.returned_write_id:
            reply.outcomes = bytes([self._lend(segment, request.may_evict, reply)])
        elif (loan := self._loans.get(request.returned_write_id)) and loan.segment is segment:
            del self._loans[request.returned_write_id]
            self._table.return_scratch(loan.segment.slot, loan.offset)

    def _lend(self, segment: RegisteredSegment | None, may_evict: bool, reply: pb.Reply) -> int:
        if not segment or segment.is_disk or not (segment.is_up and segment.is_open):
            return pb.NO_NODE
        if len(self._loans) >= MAX_LOANS:
            return pb.THROTTLED
        for size_bytes, evicts in ((_USUAL_BYTES, False), (_SMALLEST_BYTES, may_evict)):
            offset = self._table.lend_scratch(segment.slot, size_bytes, evicts)
            if offset is None:
                continue
            write_id = next(self._write_ids)
            self._loans[write_id] = _Loan(segment, offset, self._clock_s() + _LOAN_S)
            ticket = (write_id, offset, size_bytes, segment.slot, 1)
            reply.tickets = np.array([ticket], TICKET).tobytes()
            reply.nodes.append(segment.description)
            return pb.GRANTED
        return pb.NO_SPACE
