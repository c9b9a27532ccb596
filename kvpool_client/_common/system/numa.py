"""Ranks a host's segments so that those on the calling thread's NUMA node come first."""

import ctypes
from collections.abc import Callable, Sequence

from kvpool_client._proto import kvpool_pb2 as pb

# PyDLL keeps the GIL during a call. A busy engine thread would be slow to give it back.
_libc = ctypes.PyDLL(None)


def current_numa_node() -> int | None:
    """The NUMA node on which this thread is running, or None if that is unknown."""
    numa_node = ctypes.c_uint()
    getcpu = getattr(_libc, "getcpu", None)  # Since glibc 2.29.
    if getcpu is None or getcpu(None, ctypes.byref(numa_node)) != 0:
        return None
    return numa_node.value


def nearest_first(segments: Sequence[pb.Node]) -> Callable[[], list[int]]:
    """Return a function that gives `RequestBatch.local_segments` for the thread that calls it.

    The master prefers a segment that is listed twice, so those on that thread's NUMA node are.
    """
    all_ids = [segment.segment_id for segment in segments]
    ids_by_numa_node: dict[int | None, list[int]] = {}
    for segment in segments:
        if segment.HasField("numa_node"):
            ids_by_numa_node.setdefault(segment.numa_node, []).append(segment.segment_id)
    has_choice = bool(ids_by_numa_node) and len(all_ids) > 1

    def local_segments() -> list[int]:
        numa_node = current_numa_node() if has_choice else None
        return all_ids + ids_by_numa_node.get(numa_node, [])

    return local_segments
