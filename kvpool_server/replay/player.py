"""Plays prompts to a master's core as an engine would, with no network and no bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvpool_client._common.protocol import constants as contract
from kvpool_client._common.protocol.messages import commit_request, outcomes_of
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.core import Core
from kvpool_server.replay.trace import Prompt
from kvpool_server.sizes import LARGEST_BYTES, SMALLEST_BYTES

BLOCK_BYTES = SMALLEST_BYTES
MAX_CAPACITY_BLOCKS = LARGEST_BYTES // BLOCK_BYTES
_NAMESPACE_ID = bytes(contract.NAMESPACE_ID_BYTES)
_GAP_S = 3.0  # Longer than a lease: each request is over before the next begins.


@dataclass(frozen=True)
class Result:
    hit_rate: float
    eviction: str
    capacity_blocks: int
    requests: int
    prompt_blocks: int
    hit_blocks: int
    evictions: int


class Player:
    """A core with one node, and a clock that moves when `now_s` is set."""

    def __init__(self, capacity_blocks: int, eviction: str, seed: int = 0) -> None:
        self.now_s = 0.0
        self.core = Core(lambda: self.now_s, seed, eviction)
        self.core.nodes.add(pb.Node(name="replay", capacity_bytes=capacity_blocks * BLOCK_BYTES))

    def play(self, prompt: Prompt) -> int:
        """Run one request to its end. Returns its hit, in blocks."""
        self.now_s += _GAP_S
        keys = keys_of(prompt)
        hit = self.locate(keys)
        self.store(keys)
        return hit

    def locate(self, keys: bytes) -> int:
        """How many leading keys are present."""
        reply = self._ask(pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, locate=pb.Empty()))
        return (reply.outcomes + bytes([pb.ABSENT])).index(pb.ABSENT)

    def store(self, keys: bytes, parent: bytes = b"") -> None:
        sizes = BLOCK_BYTES.to_bytes(4, "little") * (len(keys) // contract.KEY_BYTES)
        reserve = pb.Reserve(parent=parent, sizes=sizes, lease_ms=1000)
        request = pb.Request(namespace_id=_NAMESPACE_ID, keys=keys, reserve=reserve)
        reply = self._ask(request)
        if (granted := outcomes_of(reply) == pb.GRANTED).any():
            self._ask(commit_request(request, reply, granted, granted))

    def _ask(self, request: pb.Request) -> pb.Reply:
        return self.core.exchange(pb.RequestBatch(requests=[request]), stream=1).replies[0]


def keys_of(prompt: Prompt) -> bytes:
    return prompt.repeat(contract.KEY_BYTES // prompt.itemsize).tobytes()


def replay(
    prompts: Sequence[Prompt],
    capacity_blocks: int,
    eviction: str,
    on_progress: Callable[[float], None] | None = None,
) -> Result:
    player, hit_blocks = Player(capacity_blocks, eviction), 0
    for done, prompt in enumerate(prompts, 1):
        hit_blocks += player.play(prompt)
        if on_progress:
            on_progress(done / len(prompts))
    prompt_blocks = sum(map(len, prompts))
    return Result(
        hit_rate=hit_blocks / (prompt_blocks or 1),
        eviction=eviction,
        capacity_blocks=capacity_blocks,
        requests=len(prompts),
        prompt_blocks=prompt_blocks,
        hit_blocks=hit_blocks,
        evictions=player.core.table.totals.evicted_blocks,
    )
