"""Keeps values for a limited time in temporary files, with only their keys in memory."""

import logging
import os
import tempfile
from collections import deque
from dataclasses import dataclass, field
from typing import IO

from kvpool_client._common.system.backoff import Backoff

logger = logging.getLogger(__name__)

_FILE_S = 60.0
_FILE_BYTES = 1 << 30
_RETRY_S = 60.0


@dataclass
class _SpillFile:
    """The values of about one minute. The file has no name, so it ends with the process."""

    file: IO[bytes]
    opened_at_s: float
    size_bytes: int = 0
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # By key: size and offset.


class Spill:
    """Values that have left a cache in memory. Past a limit, the oldest minute goes early."""

    def __init__(self, kept_s: float, max_bytes: int, max_values: int) -> None:
        self._kept_s = kept_s
        self._max_bytes = max_bytes
        self._max_values = max_values
        self._files: deque[_SpillFile] = deque()
        self._now_s = 0.0
        self._failure = Backoff(_RETRY_S)

    def put(self, key: str, value: bytes) -> None:
        if self._failure.is_active(self._now_s):
            return
        try:
            last = self._file_to_write()
            if os.pwrite(last.file.fileno(), value, last.size_bytes) == len(value):
                last.ranges[key] = len(value), last.size_bytes
                last.size_bytes += len(value)
        except OSError as error:
            self._failure.start(self._now_s)
            logger.warning("dump reports are forgotten early: %s. Give TMPDIR more room.", error)

    def get(self, key: str) -> bytes:
        """The last value that was put under the key. Empty if there is none."""
        holder = next((each for each in reversed(self._files) if key in each.ranges), None)
        try:
            return os.pread(holder.file.fileno(), *holder.ranges[key]) if holder else b""
        except OSError as error:
            logger.warning("cannot read a dump report back: %s", error)
            return b""

    def advance(self, now_s: float) -> None:
        self._now_s = now_s
        files = self._files
        while files and (
            files[0].opened_at_s + _FILE_S + self._kept_s < now_s
            or sum(each.size_bytes for each in files) > self._max_bytes
            or sum(len(each.ranges) for each in files) > self._max_values
        ):
            files.popleft().file.close()

    def _file_to_write(self) -> _SpillFile:
        last = self._files[-1] if self._files else None
        if not last or last.opened_at_s + _FILE_S < self._now_s or last.size_bytes > _FILE_BYTES:
            last = _SpillFile(tempfile.TemporaryFile(buffering=0), self._now_s)  # noqa: SIM115
            self._files.append(last)
        return last
