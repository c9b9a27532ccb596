"""Rebuilds the pool's contents from an engine's KV events, as a router does."""

from typing import NamedTuple

import msgspec
import zmq
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from support.pool import wait_until


class Block(NamedTuple):
    parent: int | None
    tokens: list
    extra_keys: tuple | None
    mm_hashes: list | None


class Subscriber:
    """Give `config` to the engine. `blocks` is the pool's by (group, hash), and `local` vLLM's."""

    def __init__(self):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe("")
        port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self.config = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://127.0.0.1:{port}",
            "topic": "kv@127.0.0.1:8000@model",
        }
        self.blocks, self.local, self.stored = {}, {}, []
        self._sequence = None

    def close(self):
        self._socket.close(linger=0)

    def read(self):
        while self._socket.poll(0):
            _, sequence, payload = self._socket.recv_multipart()
            sequence = int.from_bytes(sequence, "big")
            assert self._sequence in (None, sequence - 1)
            self._sequence = sequence
            events = msgspec.msgpack.decode(payload, type=KVEventBatch).events
            for event, plain in zip(events, msgspec.msgpack.decode(payload)[1], strict=True):
                self._apply(event, plain.get("mm_hashes"))
        return self

    @property
    def has_heard(self):
        return self.read()._sequence is not None

    def hashes(self, group=0):
        return {block_hash for number, block_hash in self.read().blocks if number == group}

    def wait_for(self, hashes, group=0):
        expected = set(map(external, hashes))
        wait_until(lambda: self.hashes(group) == expected)

    def path(self, tokens):
        """The blocks of a prompt's longest prefix, found by tokens and parents alone."""
        children = {(b.parent, *b.tokens): (h, b) for (_, h), b in self.read().blocks.items()}
        if not self.blocks:
            return []
        size = len(next(iter(self.blocks.values())).tokens)
        path, parent = [], None
        while found := children.get((parent, *tokens[len(path) * size :][:size])):
            parent = found[0]
            path.append(found[1])
        return path

    def _apply(self, event, mm_hashes):
        if isinstance(event, AllBlocksCleared):
            self.blocks, self.local = {}, {}
            return
        blocks = {"CPU": self.blocks, "GPU": self.local}[event.medium]
        if not isinstance(event, BlockStored):
            for block_hash in event.block_hashes:
                blocks.pop((event.group_idx, block_hash), None)
            return
        if event.medium == "CPU":
            self.stored.append(event)
            assert len(event.token_ids) == event.block_size * len(event.block_hashes)
            assert len(mm_hashes) == len(event.extra_keys) == len(event.block_hashes)
        parents = [event.parent_block_hash, *event.block_hashes]
        for row, block_hash in enumerate(event.block_hashes):
            tokens = event.token_ids[row * event.block_size :][: event.block_size]
            extras = (event.extra_keys[row], mm_hashes and mm_hashes[row])
            blocks[event.group_idx, block_hash] = Block(parents[row], tokens, *extras)


def external(block_hash):
    return maybe_convert_block_hash(block_hash)


def ask_master(pool, call):
    master = MasterClient(Settings(pool.address, 10))
    try:
        return call(master)
    finally:
        master.close()


def held(pool, namespace_id, hashes):
    """Those of these blocks that the master says it has."""
    request = pb.Request(namespace_id=namespace_id, keys=pack_keys(hashes), lookup=pb.Empty())
    (reply,) = ask_master(pool, lambda master: master.exchange([request]))
    return [h for h, outcome in zip(hashes, reply.outcomes, strict=True) if outcome]


def purge(pool, namespace_id, hashes=()):
    request = pb.PurgeRequest(namespace_id=namespace_id, keys=pack_keys(hashes))
    ask_master(pool, lambda master: master.purge(request))
