"""The transport pool's record of one segment."""

from dataclasses import dataclass

from kvpool_client._native import Link
from kvpool_client._proto import kvpool_pb2 as pb


@dataclass
class Route:
    """A segment, its link, and the transport that was chosen for it.

    The link queues transfers until it is opened.
    """

    node: pb.Node
    link: Link
    # A time.monotonic(). Transfers do not wait past it for a transport to be chosen.
    open_by: float
    path: str = "none"  # The transport: "shm", "disk" or a protocol, once one is chosen.
