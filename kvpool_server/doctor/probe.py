"""Times reads from one node, through the transport that an agent here would use.

A put cannot be steered to a node, and on a full one it would evict. So this reads the start of the
segment under a ticket of its own making, and the master hears nothing of it. Bytes that arrive fail
their checksum and are zeroed, which a transfer reports apart from bytes that do not arrive.
"""

import contextlib
import statistics
from typing import NamedTuple

import numpy as np

from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager
from kvpool_client._transfer.transports.route import Route

_SMALL_BYTES, _LARGE_BYTES = 1024, 4 << 20
_READS = 5


class Speed(NamedTuple):
    path: str
    round_trip_s: float
    bytes_per_s: float


def measure(transfers: TransferManager, node: pb.Node) -> Speed:
    """Raises OSError or ConfigError if the node cannot be read."""
    large_bytes = min(_LARGE_BYTES, node.capacity_bytes // 2)
    route = transfers.transports.open_now(node)
    with contextlib.closing(route.link):
        round_trip_s = _time_reads(transfers, route, _SMALL_BYTES)
        return Speed(
            route.path, round_trip_s, large_bytes / _time_reads(transfers, route, large_bytes)
        )


def _time_reads(transfers: TransferManager, route: Route, size_bytes: int) -> float:
    values = Batch([bytearray(size_bytes)], 1, writable=True).values
    ticket = np.array([(1, 0, values.stored_bytes, route.node.slot, 1)], TICKET).tobytes()
    request = pb.Request(keys=bytes(KEY_BYTES), locate=pb.Empty())
    reply = pb.Reply(tickets=ticket, nodes=[route.node])
    seconds = []
    for _ in range(_READS):
        read = transfers.start(request, reply, values)
        if read.results()[0] not in (Result.CORRUPT, Result.MOVED):
            raise ConnectionError(f"a read by {route.path} failed")
        seconds.append(read.seconds)
    return statistics.median(seconds)
