"""Prefers the segments whose memory is nearest to the calling thread."""

import ctypes
from collections.abc import Callable, Sequence

from kvpool_client._proto import kvpool_pb2 as pb

_libc = ctypes.PyDLL(None)  # It keeps the GIL, which a busy engine would be slow to give back.


def current_numa_node() -> int | None:
    node = ctypes.c_uint()
    getcpu = getattr(_libc, "getcpu", None)  # Since glibc 2.29.
    return node.value if getcpu and getcpu(None, ctypes.byref(node)) == 0 else None


def nearest_first(nodes: Sequence[pb.Node]) -> Callable[[], list[int]]:
    """Gives a batch's local_segments, in which a segment that is named twice ranks higher."""
    ids = [node.segment_id for node in nodes]
    bound = [(node.numa_node, node.segment_id) for node in nodes if node.HasField("numa_node")]

    def segments() -> list[int]:
        here = current_numa_node() if bound and len(ids) > 1 else None
        return ids + [id_ for numa_node, id_ in bound if numa_node == here]

    return segments
