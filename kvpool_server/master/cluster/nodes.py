"""Which segments are lent, and which of them are answering."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.checks import BadRequest
from kvpool_server.master._table import Table

logger = logging.getLogger(__name__)

TICK_S = 0.25
DOWN_AFTER_S = 2.0
GONE_AFTER_S = 30.0
MAX_NODES = 4096


@dataclass(eq=False)
class Member:
    node: pb.Node
    # Counted in the master's own ticks, so that its own pause is not blamed on the nodes.
    silent_s: float = 0.0
    is_reporting: bool = False  # Its inventory is still to come, so its free space is not known.
    is_draining: bool = False
    is_leaving: bool = False

    @property
    def up(self) -> bool:
        return self.silent_s < DOWN_AFTER_S

    @property
    def is_open(self) -> bool:
        return not (self.is_reporting or self.is_draining or self.is_leaving)

    def __str__(self) -> str:
        return f"{'the disk of ' if self.node.is_disk else ''}node {self.node.name!r}"


class Nodes:
    def __init__(self, table: Table, first_version: int) -> None:
        self._table = table
        self.members: dict[int, Member] = {}  # By slot.
        self._slots: dict[int, int] = {}  # By segment id.
        self.draining: set[int] = set()  # Segment ids, so that it outlasts a stream.
        self.version = first_version

    def add(self, node: pb.Node) -> Member:
        if node.segment_id in self._slots:  # It is back before its old stream was seen to end.
            self.remove(self.members[self._slots[node.segment_id]])
        node.slot = next(slot for slot in itertools.count() if self._table.is_vacant(slot))
        if node.slot >= MAX_NODES:
            raise BadRequest(f"a master takes at most {MAX_NODES} segments; start another pool")
        self._table.add_node(node.slot, node.capacity_bytes, node.is_disk)
        for slot, other in self.members.items():
            if other.node.name == node.name and other.node.is_disk != node.is_disk:
                self._table.pair_nodes(node.slot, slot)
        member = self.members[node.slot] = Member(
            node, is_draining=node.segment_id in self.draining
        )
        self._slots[node.segment_id] = node.slot
        self.version += 1
        logger.info("%s joined with %d bytes", member, node.capacity_bytes)
        return member

    def has(self, member: Member) -> bool:
        return self.members.get(member.node.slot) is member

    def remove(self, member: Member) -> None:
        if self.has(member):
            del self.members[member.node.slot], self._slots[member.node.segment_id]
            self._table.remove_node(member.node.slot)
            self.version += 1
            logger.info("%s left", member)

    def heard_from(self, member: Member) -> None:
        self._set_silence(member, 0.0)

    def tick(self) -> None:
        for member in list(self.members.values()):
            self._set_silence(member, member.silent_s + TICK_S)
            if member.silent_s >= GONE_AFTER_S:
                self.remove(member)

    def slots_of(self, segment_ids: Iterable[int]) -> list[int]:
        return [self._slots[id_] for id_ in segment_ids if id_ in self._slots]

    def _set_silence(self, member: Member, silent_s: float) -> None:
        was_up, member.silent_s = member.up, silent_s
        if member.up != was_up:
            self._table.set_node_up(member.node.slot, member.up)
            logger.warning("%s is %s", member, "back" if member.up else "silent")
