"""Writes a small block to each node and reads it back, in bytes that the master lends for that."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvpool_client._agent.agent import Agent, PutOutcome
from kvpool_client._common.config.settings import AgentNamespace, Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.protocol.constants import CHECKSUM_BYTES, KEY_BYTES, TICKET
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager
from kvpool_server.doctor.finding import Finding
from kvpool_server.sizes import format_size

_CHECK = "put and get"
_FIX = "Mend what is named above, then see the nodes' logs."
_NAMESPACE = "kvpool-doctor"
_NAMESPACE_ID = make_namespace(AgentNamespace(namespace=_NAMESPACE).fields()).id
_BLOCK_BYTES = 1024
_MIN_FREE_BYTES = 1 << 20  # With an older master, the block is put only if so much is free.


class _BlockLost(Exception):
    """A test block did not come back. The text says why."""


def check_put_and_get(
    master: MasterClient,
    transfers: TransferManager,
    nodes: Sequence[pb.Node],
    status: dict[str, Any],
    settings: Settings,
) -> Finding:
    """Tries each of these memory segments. `status` is the master's status document."""
    own_id = _NAMESPACE_ID.hex()
    paused = [name for name, ids in status["paused"].items() if "*" in ids or own_id in ids]
    if paused:
        operation = "both" if len(paused) > 1 else paused[0]
        fix = f"'kvpool pause {operation} --undo' resumes them."
        return Finding("warn", _CHECK, f"not tried: {' and '.join(paused)} are paused", fix)
    try:
        if master.lends_scratch():
            return Finding("ok", _CHECK, _try_nodes(master, transfers, nodes))
        return Finding("ok", _CHECK, _try_as_an_agent(status, settings))
    except _BlockLost as error:
        return Finding("fail", _CHECK, str(error), _FIX)
    except (ConfigError, PoolUnavailable) as error:
        return Finding("fail", _CHECK, "it could not be tried", str(error))


def _try_nodes(master: MasterClient, transfers: TransferManager, nodes: Sequence[pb.Node]) -> str:
    results = [_try_node(master, transfers, node, may_evict=False) for node in nodes]
    if tried := sum(outcome == pb.STORED for outcome in results):
        return f"a block came back intact from {tried} node{'s' * (tried > 1)}"
    for node, outcome in zip(nodes, results, strict=True):
        if outcome == pb.NO_SPACE and _try_node(master, transfers, node, True) == pb.STORED:
            return "a block came back intact, after one eviction, since no node had a free byte"
    raise _BlockLost(f"a put ended as {pb.Outcome.Name(max(results, default=pb.NO_NODE))}")


def _try_node(
    master: MasterClient, transfers: TransferManager, node: pb.Node, may_evict: bool
) -> int:
    """Returns STORED if the block came back, or else the Outcome with which the master refused."""

    def ask(**fields: Any) -> pb.Reply:
        scratch = pb.Scratch(segment_id=node.segment_id, **fields)
        return master.exchange([pb.Request(namespace_id=_NAMESPACE_ID, scratch=scratch)])[0]

    put_failed = _BlockLost(f"a put to {node.name} ended as {PutOutcome.TRANSFER_FAILED.name}")
    try:
        route = transfers.transports.open_now(node)  # It can take longer than the loan lasts.
    except OSError:
        raise put_failed from None
    with contextlib.closing(route.link):
        reply = ask(may_evict=may_evict)
        if reply.outcomes[0] != pb.GRANTED:
            return reply.outcomes[0]
        (ticket,) = np.frombuffer(reply.tickets, TICKET)
        block = secrets.token_bytes(int(ticket["size"]) - CHECKSUM_BYTES)
        into = bytearray(len(block))
        request = pb.Request(namespace_id=_NAMESPACE_ID, keys=secrets.token_bytes(KEY_BYTES))

        request.reserve.SetInParent()
        put = transfers.start(request, reply, Batch([block], 1, writable=False).values)
        if put.results()[0] != Result.MOVED:
            raise put_failed  # The bytes are not given back, since the write may yet arrive.
        request.locate.SetInParent()
        get = transfers.start(request, reply, Batch([into], 1, writable=True).values)
        is_intact = get.results()[0] == Result.MOVED and into == block
        ask(returned_write_id=int(ticket["write_id"]))
    if not is_intact:
        raise _BlockLost(f"a block that was just put to {node.name} did not come back intact")
    return pb.STORED


def _try_as_an_agent(status: dict[str, Any], settings: Settings) -> str:
    """For a master that lends no bytes. It stores a real block, unless that would evict another."""
    writable = [row for row in status["nodes"] if row["up"] and not row["draining"]]
    free_bytes = [row["capacity_bytes"] - row["used_bytes"] for row in writable]
    if free_bytes and max(free_bytes) < _MIN_FREE_BYTES:
        return "not tried: the pool is full, and its master is too old to try without evicting"
    arguments: dict[str, Any] = vars(settings) | {"global_segment_size": 0, "config": ""}
    keys = [secrets.token_bytes(KEY_BYTES)]
    block = secrets.token_bytes(_BLOCK_BYTES)
    into = bytearray(_BLOCK_BYTES)
    with Agent(namespace=_NAMESPACE, tenant_id="", cache_prefix="", **arguments) as agent:
        (outcome,) = agent.put(keys, [block])
        if outcome is not PutOutcome.STORED:
            raise _BlockLost(f"a put ended as {outcome.name}")
        if not agent.get(keys, [into])[0] or into != block:
            raise _BlockLost("a block that was just stored is missing")
    return f"a block of {format_size(_BLOCK_BYTES)} came back intact"
