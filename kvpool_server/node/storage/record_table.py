"""The records of a ledger in memory, at little more than their own size."""

import collections
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import RECORD

# Records are kept as rows of uint64, which numpy moves several times faster than named fields.
_Rows = npt.NDArray[np.uint64]
_WORDS_PER_RECORD = RECORD.itemsize // 8
_CHUNK_RECORDS = 1 << 13
# The backlog is merged once it passes this share of the table. A smaller share takes less memory,
# and more time for each record.
_BACKLOG_SHARE = 1 / 12


class RecordTable:
    """The last record of each offset, unless that is a free, in the order of their arrival.

    New records are appended to a backlog. The rest lie in chunks that never change, and a merge
    replaces one chunk at a time, so it never holds two copies of the table.
    """

    def __init__(self, min_backlog_records: int) -> None:
        self._min_backlog_records = min_backlog_records
        self._chunks = collections.deque[_Rows]()
        self._backlog = bytearray()
        self._prefixes: set[bytes] | None = None  # The result of `namespace_prefixes`.
        self.num_merged = 0  # The records in the chunks.

    def add(self, records: bytes) -> None:
        self._backlog += records[: len(records) - len(records) % RECORD.itemsize]
        limit = max(self.num_merged * _BACKLOG_SHARE, self._min_backlog_records)
        if len(self._backlog) // RECORD.itemsize > limit:
            self._merge()

    def snapshot(self) -> Iterator[bytes]:
        """Return the records as they are now, in chunks that split no block."""
        self._merge()
        return _whole_blocks(self._chunks.copy())

    def namespace_prefixes(self) -> set[bytes]:
        """The first 8 bytes of the id of each namespace that has a record."""
        self._merge()
        if self._prefixes is None:
            words = (word for chunk in self._chunks for word in np.unique(chunk[:, 0]))
            self._prefixes = {word.tobytes() for word in words}
        return self._prefixes

    def _merge(self) -> None:
        if not self._backlog:
            return
        backlog = np.frombuffer(self._backlog, np.uint64).reshape(-1, _WORDS_PER_RECORD)
        self._backlog = bytearray()
        # np.unique finds each offset's first index, so search from the end to get its last.
        offsets, from_end = np.unique(_field(backlog, "offset")[::-1], return_index=True)
        last = np.sort(len(backlog) - 1 - from_end)
        commits = last[_field(backlog, "write_id")[last] != 0]  # A free has the write id 0.
        old_chunks, self._chunks = self._chunks, collections.deque()
        while old_chunks:
            chunk = old_chunks.popleft()
            old_offsets = _field(chunk, "offset")
            is_kept = offsets.take(offsets.searchsorted(old_offsets), mode="clip") != old_offsets
            self._append(chunk if is_kept.all() else chunk.compress(is_kept, axis=0))
        for start in range(0, len(commits), _CHUNK_RECORDS):
            self._append(backlog.take(commits[start : start + _CHUNK_RECORDS], axis=0))
        self.num_merged = sum(map(len, self._chunks))
        self._prefixes = None

    def _append(self, chunk: _Rows) -> None:
        """Add a chunk at the end, or join it to the last one if both are small."""
        if self._chunks and len(self._chunks[-1]) + len(chunk) <= _CHUNK_RECORDS:
            chunk = np.concatenate([self._chunks.pop(), chunk])
        if len(chunk):
            self._chunks.append(chunk)


def _field(rows: _Rows, name: str) -> _Rows:
    values: _Rows = rows.reshape(-1).view(RECORD)[name]
    return values


def _whole_blocks(chunks: collections.deque[_Rows]) -> Iterator[bytes]:
    """Yield the chunks, and let go of each. A block at the end of one waits for the next."""
    rest = np.empty((0, _WORDS_PER_RECORD), np.uint64)
    while chunks:
        rows = np.concatenate([rest, chunks.popleft()])
        end = len(rows)
        if chunks:  # A block has a record for each extent, numbered from 0.
            end -= 1 + int(_field(rows, "extent")[::-1][:_CHUNK_RECORDS].argmin())
        rest = rows[end:]
        if end:
            yield rows[:end].tobytes()
