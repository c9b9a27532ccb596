"""Builds requests that load a master alone: blocks are reserved and committed, but not written."""

import numpy as np

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._common.protocol.identifiers import PackedKeys
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._common.protocol.messages import commit_request, outcomes_of, unsettled
from kvpool_client._proto import kvpool_pb2 as pb

NAMESPACE = "benchmark"
_NAMESPACE_ID = make_namespace({"name": NAMESPACE}).id


def chain(seed: int, count: int) -> PackedKeys:
    """Returns the keys of a random prompt of `count` blocks."""
    return PackedKeys(np.random.SFC64(seed).random_raw(4 * count).tobytes())


def split(keys: PackedKeys) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


def locate(keys: bytes) -> pb.Request:
    return pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, locate=pb.Empty())


def reserve(keys: bytes, block_bytes: int, parent: bytes = b"") -> pb.Request:
    sizes = block_bytes.to_bytes(4, "little") * (len(keys) // KEY_BYTES)
    reservation = pb.Reserve(parent=parent, sizes=sizes, lease_ms=60_000)
    return pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, reserve=reservation)


def commit(request: pb.Request, reply: pb.Reply) -> pb.Request | None:
    """Returns the request that commits a reservation, or None if it reserved nothing."""
    rows = unsettled(outcomes_of(reply))
    return commit_request(request, reply, rows, rows) if rows.any() else None
