"""Replays prompts against a master's core as an engine would, with no network and no KV bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvpool_client._common.protocol import constants
from kvpool_client._common.protocol.identifiers import PackedKeys
from kvpool_client._common.protocol.messages import commit_request, outcomes_of
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.core import Core
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.sizes import LARGEST_BYTES, SMALLEST_BYTES

BLOCK_BYTES = SMALLEST_BYTES
MAX_CAPACITY_BLOCKS = LARGEST_BYTES // BLOCK_BYTES
_NAMESPACE_ID = bytes(constants.NAMESPACE_ID_BYTES)
_GAP_S = 3.0  # Longer than a lease: each request is over before the next begins.


@dataclass(frozen=True)
class ReplayResult:
    """The outcome of replaying one trace, at one capacity and with one eviction policy."""

    hit_rate: float
    eviction: str
    capacity_blocks: int
    requests: int
    prompt_blocks: int
    hit_blocks: int
    evictions: int


class Player:
    """A client of its own core, which has one segment. The clock moves when `now_s` is set."""

    def __init__(self, capacity_blocks: int, eviction: str, seed: int = 0) -> None:
        self.now_s = 0.0
        self.core = Core(lambda: self.now_s, seed, eviction)
        self.core.segments.add(pb.Node(name="replay", capacity_bytes=capacity_blocks * BLOCK_BYTES))

    def play(self, prompt: TracePrompt) -> int:
        """Locate a prompt's blocks, then store them. Returns how many leading blocks hit."""
        self.now_s += _GAP_S
        keys = keys_of(prompt)
        hit_blocks = self.locate(keys)
        self.store(keys)
        return hit_blocks

    def locate(self, keys: PackedKeys) -> int:
        """How many leading keys are present."""
        reply = self._send(pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, locate=pb.Empty()))
        return (reply.outcomes + bytes([pb.ABSENT])).index(pb.ABSENT)

    def store(self, keys: PackedKeys, parent: bytes = b"") -> None:
        """Reserve the missing keys and commit them. `parent` is the key before the first."""
        sizes = BLOCK_BYTES.to_bytes(4, "little") * (len(keys) // constants.KEY_BYTES)
        reserve = pb.Reserve(parent=parent, sizes=sizes, lease_ms=1000)
        request = pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, reserve=reserve)
        reply = self._send(request)
        granted = outcomes_of(reply) == pb.GRANTED
        if granted.any():
            self._send(commit_request(request, reply, granted, granted))

    def _send(self, request: pb.Request) -> pb.Reply:
        return self.core.exchange(pb.RequestBatch(requests=[request]), stream_id=1).replies[0]


def keys_of(prompt: TracePrompt) -> PackedKeys:
    """A key for each block, made by repeating the block's number."""
    return PackedKeys(prompt.repeat(constants.KEY_BYTES // prompt.itemsize).tobytes())


def replay(
    prompts: Sequence[TracePrompt],
    capacity_blocks: int,
    eviction: str,
    on_progress: Callable[[float], None] | None = None,
) -> ReplayResult:
    """Play the prompts in order on an empty pool. `on_progress` is given the fraction done."""
    player = Player(capacity_blocks, eviction)
    hit_blocks = 0
    for done, prompt in enumerate(prompts, 1):
        hit_blocks += player.play(prompt)
        if on_progress:
            on_progress(done / len(prompts))
    prompt_blocks = sum(map(len, prompts))
    return ReplayResult(
        hit_rate=hit_blocks / (prompt_blocks or 1),
        eviction=eviction,
        capacity_blocks=capacity_blocks,
        requests=len(prompts),
        prompt_blocks=prompt_blocks,
        hit_blocks=hit_blocks,
        evictions=player.core.table.totals.evicted_blocks,
    )
