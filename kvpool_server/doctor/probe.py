"""Times reads from one node, through the transport that an agent on this host would use.

It only reads, and does not call the master.
"""

import contextlib
import statistics
from typing import NamedTuple

from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager
from kvpool_client._transfer.transports.route import Route

_SMALL_BYTES = 1024  # A read of this size measures the round trip.
_LARGE_BYTES = 4 << 20  # A read of this size measures the rate.
_READS = 5


class NodeSpeed(NamedTuple):
    """The latency and the rate of reads from one node."""

    path: str  # The transport's name, such as "shm".
    round_trip_s: float
    bytes_per_s: float


def measure_node(transfers: TransferManager, node: pb.Node) -> NodeSpeed:
    """Times small and large reads. Raises OSError or ConfigError if the node cannot be read."""
    large_bytes = min(_LARGE_BYTES, node.capacity_bytes // 2)
    route = transfers.transports.open_now(node)
    with contextlib.closing(route.link):
        round_trip_s = _time_reads(transfers, route, _SMALL_BYTES)
        bytes_per_s = large_bytes / _time_reads(transfers, route, large_bytes)
        return NodeSpeed(route.path, round_trip_s, bytes_per_s)


def _time_reads(transfers: TransferManager, route: Route, size_bytes: int) -> float:
    """Returns the median time, in seconds, of several reads of this size."""
    values = Batch([bytearray(size_bytes)], 1, writable=True).values
    seconds = []
    for _ in range(_READS):
        read = transfers.start_probe(route, values)
        read.wait()
        if read.results()[0] == Result.FAILED:
            raise ConnectionError(f"a read by {route.path} failed")
        seconds.append(read.seconds)
    return statistics.median(seconds)
