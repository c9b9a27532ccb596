"""The Score RPC, which tells a router how much of a prompt each of some hosts holds."""

from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_BATCH_KEYS, NAMESPACE_ID_BYTES
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.cluster.segments import SegmentRegistry
from kvpool_server.validation import BadRequest

MAX_ITEMS = 4096  # An item is the encoder output of one image or other medium in the prompt.
MAX_HOSTS = 1024
MAX_SEGMENTS = 16_384  # Of all the hosts together.


def score(
    table: Table,
    segments: SegmentRegistry,
    pauses: Pauses,
    request: pb.ScoreRequest,
    is_shed: bool = False,
) -> pb.ScoreReply:
    """A request that is shed finds nothing."""
    blocks = _checked("keys", request.namespace_id, request.keys, MAX_BATCH_KEYS)
    items = _checked("item_keys", request.item_namespace_id, request.item_keys, MAX_ITEMS)
    if len(request.hosts) > MAX_HOSTS or sum(len(h.segments) for h in request.hosts) > MAX_SEGMENTS:
        raise BadRequest(f"a score is for at most {MAX_HOSTS} hosts and {MAX_SEGMENTS} segments")
    if is_shed:
        nothing = pb.HostScore(items=bytes(len(request.item_keys) // KEY_BYTES))
        return pb.ScoreReply(scores=[nothing] * len(request.hosts))
    hosts = [segments.slots_of(set(host.segments)) for host in request.hosts]
    # `items_held` has a row of one byte for each item, for each host in turn.
    prefix_blocks, blocks_by_host, items_held = table.score(*blocks, *items, hosts)
    item_count = len(request.item_keys) // KEY_BYTES
    if pauses.is_paused("loads", NamespaceId(request.namespace_id)):
        prefix_blocks = 0
        blocks_by_host = [0] * len(hosts)
    if pauses.is_paused("loads", NamespaceId(request.item_namespace_id)):
        items_held = bytes(len(items_held))
    reply = pb.ScoreReply(prefix_blocks=prefix_blocks)
    for index, host_blocks in enumerate(blocks_by_host):
        row = items_held[index * item_count : (index + 1) * item_count]
        reply.scores.add(prefix_blocks=host_blocks, items=row)
    return reply


def _checked(
    name: str, namespace_id: bytes, keys: bytes, max_keys: int
) -> tuple[NamespaceId, PackedKeys]:
    """Check keys and their namespace id, and return both. Without keys, the id is ignored."""
    if len(keys) % KEY_BYTES or len(keys) > max_keys * KEY_BYTES:
        raise BadRequest(f"{name} must be at most {max_keys} keys of {KEY_BYTES} bytes")
    if not keys:
        return NamespaceId(bytes(NAMESPACE_ID_BYTES)), PackedKeys(keys)
    if len(namespace_id) != NAMESPACE_ID_BYTES:
        raise BadRequest(f"{name} need a namespace id of {NAMESPACE_ID_BYTES} bytes")
    return NamespaceId(namespace_id), PackedKeys(keys)
