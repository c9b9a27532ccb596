"""Overwrites ranges of a segment with zeros."""

from collections.abc import Callable, Iterator

import numpy as np

from kvpool_server.node.storage.segment import Ranges, Segment

_BATCH_BYTES = 64 << 20


def wipe(segment: Segment, ranges: Ranges, is_wanted: Callable[[], bool]) -> bool:
    """Returns whether all the zeros are stored. It stops once `is_wanted` returns False."""

    def fill(buffers: list[memoryview]) -> None:
        if not is_wanted():  # The ranges may belong to a block by now.
            raise TimeoutError
        for buffer in buffers:
            np.frombuffer(buffer, np.uint8).fill(0)

    try:
        for batch in _batches(segment.written_parts(ranges)):
            segment.write(batch, fill)
        segment.flush()
    except OSError:
        return False
    return True


def _batches(ranges: Ranges) -> Iterator[Ranges]:
    batch, room = [], _BATCH_BYTES
    for offset, size in ranges:
        while size:
            taken = min(size, room)
            batch.append((offset, taken))
            offset, size, room = offset + taken, size - taken, room - taken
            if not room:
                yield batch
                batch, room = [], _BATCH_BYTES
    if batch:
        yield batch
