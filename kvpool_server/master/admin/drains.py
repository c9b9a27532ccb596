"""Moves the blocks off a node, pass by pass, until none is left or a pass gains nothing."""

import weakref

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.checks import NotFound
from kvpool_server.master._table import Purpose, Table
from kvpool_server.master.cluster.nodes import Member, Nodes


class Drains:
    def __init__(self, table: Table, nodes: Nodes) -> None:
        self._table, self._nodes = table, nodes
        self._blocks_before_pass = weakref.WeakKeyDictionary[Member, int]()

    def ask(self, request: pb.DrainRequest) -> pb.DrainReply:
        members = [m for m in self._nodes.members.values() if _is_named(m.node, request.node)]
        if not members:
            raise NotFound(f"no node is named {request.node[:100]!r}; 'kvpool status' lists them")
        draining = self._nodes.draining
        for member in members:  # All first, or blocks would move from one of them to another.
            member.is_draining = not request.undo
            (draining.discard if request.undo else draining.add)(member.node.segment_id)
            self._table.set_node_open(member.node.slot, member.is_open)
        settled = request.undo or all([self._go_on(member) for member in members])  # noqa: C419
        if settled:  # To ask again is to try again.
            for member in members:
                self._blocks_before_pass.pop(member, None)
        blocks_left = sum(self._table.usage(member.node.slot)[0] for member in members)
        return pb.DrainReply(blocks_left=blocks_left, settled=settled)

    def _go_on(self, member: Member) -> bool:
        """True if there is no more to do."""
        slot = member.node.slot
        blocks, _, unfinished = self._table.usage(slot)
        if member.is_reporting or self._table.is_emptying(slot):
            return False
        if blocks in (0, self._blocks_before_pass.get(member)):
            return not unfinished
        self._blocks_before_pass[member] = blocks
        self._table.empty_node(slot, Purpose.drain)
        return False


def _is_named(node: pb.Node, name: str) -> bool:
    return name in (node.name, node.name.rpartition(":")[0].strip("[]"))
