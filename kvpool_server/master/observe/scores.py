"""Scores hosts by how much of a prompt they hold."""

from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_BATCH_KEYS, NAMESPACE_ID_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.checks import BadRequest
from kvpool_server.master._table import Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.cluster.nodes import Nodes

MAX_ITEMS, MAX_HOSTS, MAX_SEGMENTS = 4096, 1024, 16_384


def score(table: Table, nodes: Nodes, pauses: Pauses, request: pb.ScoreRequest) -> pb.ScoreReply:
    blocks = _checked("keys", request.namespace_id, request.keys, MAX_BATCH_KEYS)
    items = _checked("item_keys", request.item_namespace_id, request.item_keys, MAX_ITEMS)
    if len(request.hosts) > MAX_HOSTS or sum(len(h.segments) for h in request.hosts) > MAX_SEGMENTS:
        raise BadRequest(f"a score is for at most {MAX_HOSTS} hosts and {MAX_SEGMENTS} segments")
    hosts = [nodes.slots_of(set(host.segments)) for host in request.hosts]
    length, counts, held = table.score(*blocks, *items, hosts)
    width = len(request.item_keys) // KEY_BYTES
    if pauses.covers("loads", request.namespace_id):
        length, counts = 0, [0] * len(hosts)
    if pauses.covers("loads", request.item_namespace_id):
        held = bytes(len(held))
    reply = pb.ScoreReply(prefix_blocks=length)
    for number, count in enumerate(counts):
        reply.scores.add(prefix_blocks=count, items=held[number * width : (number + 1) * width])
    return reply


def _checked(name: str, namespace_id: bytes, keys: bytes, most: int) -> tuple[bytes, bytes]:
    if len(keys) % KEY_BYTES or len(keys) > most * KEY_BYTES:
        raise BadRequest(f"{name} must be at most {most} keys of {KEY_BYTES} bytes")
    if not keys:
        return bytes(NAMESPACE_ID_BYTES), keys
    if len(namespace_id) != NAMESPACE_ID_BYTES:
        raise BadRequest(f"{name} need a namespace id of {NAMESPACE_ID_BYTES} bytes")
    return namespace_id, keys
