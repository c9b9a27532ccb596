"""Reads a master's calls for a time, and writes their requests to a trace."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.capture.requests import RequestAssembler
from kvpool_server.capture.trace_file import TraceWriter

_POLL_S = 0.1
_MAX_LAST_READS = 40  # More than a master's whole log takes.


class Recorder:
    """One capture. It has begun once this is constructed, and `run` ends it."""

    def __init__(self, master: MasterClient, path: Path) -> None:
        self._master = master
        self._cursor = master.capture(pb.CaptureRequest()).cursor  # A refusal leaves no file.
        self._started_s = time.monotonic()
        self._writer = TraceWriter(path)
        self._assembler = RequestAssembler()
        self._clock_offset_ms: int | None = None  # From the master's clock to the trace's.
        self._has_missed_calls = False
        self._was_answered = True  # The last read.

    @property
    def has_gap(self) -> bool:
        return self._has_missed_calls or not self._was_answered

    @property
    def requests(self) -> int:
        return self._writer.requests

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Whatever ends it, the file has every request that was read."""
        with contextlib.closing(self._writer):
            try:
                while not should_stop():
                    if not self._read():
                        time.sleep(_POLL_S)
                if all(self._read() for _ in range(_MAX_LAST_READS)):
                    self._has_missed_calls = True
            finally:
                self._write(closes_all=True)

    def _read(self) -> bool:
        """Take the next calls. Returns whether the master has more."""
        try:
            reply = self._master.capture(pb.CaptureRequest(cursor=self._cursor))
        except PoolUnavailable:
            self._was_answered = False
            return False
        self._cursor = reply.cursor
        self._was_answered = True
        if reply.has_gap:
            self._has_missed_calls, self._clock_offset_ms = True, None
        for call in reply.calls:
            if self._clock_offset_ms is None:
                self._clock_offset_ms = int(1000 * self.elapsed_s) - call.time_ms
            call.time_ms += self._clock_offset_ms
            self._assembler.add(call)
        self._write()
        return reply.has_more

    def _write(self, closes_all: bool = False) -> None:
        for request in self._assembler.take_closed(closes_all):
            self._writer.write(request)
