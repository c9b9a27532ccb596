"""Lists the pool's disks and segment folders, so that a purge can name absent ones."""

import json
import logging

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.registry import Registry
from kvpool_server.master.cluster.names import is_named, label_of, stable_identity
from kvpool_server.master.cluster.segments import SegmentRegistry

logger = logging.getLogger(__name__)


class DurableSegments:
    """The segments whose blocks outlast their nodes. Each is listed until drained or forgotten."""

    def __init__(self, registry: Registry, segments: SegmentRegistry) -> None:
        self._registry = registry
        self._segments = segments
        self._absent: list[pb.Node] = []
        self._absent_as_of = (-1, -1)  # The versions of the registry and of the segments.
        segments.on_drained = self._remove

    def absent(self) -> list[pb.Node]:
        versions = self._registry.version, self._segments.version
        if versions != self._absent_as_of:
            self._absent_as_of = versions
            live = [segment.description for segment in self._segments]
            present = {_key_of(node) for node in live if _is_durable(node)}
            self._absent = [
                fact.segment
                for fact in self._registry
                if fact.HasField("segment") and fact.key not in present
            ]
        return self._absent

    def on_joined(self, node: pb.Node) -> None:
        if not _is_durable(node):
            return
        kept = pb.Node(name=node.name, host=node.host, is_disk=node.is_disk)
        kept.disk_folder = node.disk_folder
        if self._registry.get(_key_of(node)).segment == kept:
            return
        self._registry.put(pb.Fact(key=_key_of(node), segment=kept))
        # A node of the first release names no folder, and has a new name after each restart.
        unnamed = [
            n for n in self.absent() if n.is_disk and not n.disk_folder and n.host == node.host
        ]
        if node.is_disk and unnamed:
            self._remove(unnamed[0])

    def forget(self, name: str) -> int:
        """Takes a node's absent segments off the list. Returns how many there were."""
        named = [node for node in self.absent() if is_named(node, name)]
        for node in named:
            logger.info("purges no longer wait for %s", label_of(node))
            self._remove(node)
        return len(named)

    def _remove(self, node: pb.Node) -> None:
        if self._registry.get(_key_of(node)).HasField("segment"):
            self._registry.put(pb.Fact(key=_key_of(node)))


def _is_durable(node: pb.Node) -> bool:
    return node.is_disk or node.is_durable


def _key_of(node: pb.Node) -> str:
    return f"segment {json.dumps(stable_identity(node), ensure_ascii=False)}"
