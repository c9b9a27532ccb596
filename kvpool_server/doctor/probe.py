"""Times reads from one node, through the transport that an agent here would use.

A put cannot be steered to a node, and on a full one it would evict. So this reads the start of the
segment under a ticket of its own making, and the master hears nothing of it. Bytes that arrive fail
their checksum and are zeroed, which a transfer reports apart from bytes that do not arrive.
"""

import contextlib
import statistics
from typing import NamedTuple

import numpy as np

from kvpool_client._contract import KEY_BYTES, TICKET
from kvpool_client._links import Links
from kvpool_client._move import Result
from kvpool_client._native import Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import Transport
from kvpool_client._values import Batch

_SMALL_BYTES, _LARGE_BYTES = 1024, 4 << 20
_READS = 5


class Speed(NamedTuple):
    path: str
    round_trip_s: float
    bytes_per_s: float


def measure(links: Links, node: pb.Node) -> Speed:
    """Raises OSError or ConfigError if the node cannot be read."""
    large_bytes = min(_LARGE_BYTES, node.capacity_bytes // 2)
    with contextlib.closing(links.open(node)) as transport:
        round_trip_s = _time_reads(transport, node, _SMALL_BYTES)
        large_s = _time_reads(transport, node, large_bytes)
        return Speed(transport.path, round_trip_s, large_bytes / large_s)


def _time_reads(transport: Transport, node: pb.Node, size_bytes: int) -> float:
    values = Batch([bytearray(size_bytes)], 1, writable=True).values
    stored_bytes = int.from_bytes(values.stored_sizes(), "little")
    ticket = np.array([(1, 0, stored_bytes, node.slot, 1)], TICKET).tobytes()
    seconds = []
    for _ in range(_READS):
        transfer = Transfer(False, 0, bytes(KEY_BYTES), ticket, b"", values)
        transport.submit(transfer, node.slot)
        transfer.seal()
        transfer.wait()
        if transfer.results()[0] not in (Result.CORRUPT, Result.MOVED):
            raise ConnectionError(f"a read by {transport.path} failed")
        seconds.append(transfer.seconds)
    return statistics.median(seconds)
