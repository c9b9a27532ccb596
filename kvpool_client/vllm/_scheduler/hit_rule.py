"""vLLM's rule for which blocks a hit needs from each cache group.

A hit ends where the blocks of every group end. With vLLM's `prefix_match_unit` it may also end
inside a block. That last block is then a partial tail, which is stored under the hash of its last
valid token.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._cache_groups import CacheGroup

Outcomes = Mapping[int, bytes]  # By cache group, a lookup's outcome for each key.


class HitBounds(NamedTuple):
    """The range in which one request's hit can end, in tokens."""

    local_tokens: int  # Those that the engine's own cache has.
    max_tokens: int
    # A group that reads only the last window needs the window before this token, or before the
    # hit's end if that is later.
    last_window_end: int = 0


class Hit(NamedTuple):
    """What the pool has of one prompt, in tokens from its start."""

    tokens: int  # The longest prefix for which it has what every group needs.
    # The longest that the groups of full attention alone would allow, or 0 if there are none. They
    # store every block, so this is where the prompt branches from those in the pool.
    junction: int


class HitRule:
    """Where an engine's hits can end, and which blocks they need."""

    def __init__(
        self, groups: Sequence[CacheGroup], *, drops_last_block: bool, allows_tails: bool
    ) -> None:
        """With `drops_last_block`, the block after a hit must be in the pool too.

        That shows that a draft model's KV, which depends on the next token, is for this prompt.
        """
        self.groups = groups
        self.full_groups = [group for group in groups if group.kind == "full"]
        self.alignment = math.lcm(*(group.block_tokens for group in groups))
        self.hash_tokens = groups[0].hash_tokens if groups else 1
        self.allows_tails = allows_tails
        self.groups_with_tails = [
            group for group in groups if allows_tails and group.block_tokens > group.hash_tokens
        ]
        attention = self.full_groups or [group for group in groups if group.kind != "state"]
        self._needs_next_block = {group.number for group in attention if drops_last_block}
        # How many tokens after its end a hit needs in the pool.
        self.margin_tokens = max(
            (group.block_tokens for group in attention if drops_last_block), default=0
        )

    def last_hit_within(self, stored_tokens: int) -> int:
        """The longest hit of whole blocks that is possible if so many tokens are stored."""
        return max(0, stored_tokens - self.margin_tokens) // self.alignment * self.alignment

    def blocks_to_load(self, group: CacheGroup, bounds: HitBounds, hit_tokens: int) -> range:
        """The whole blocks that a request must load to go on from `hit_tokens`."""
        window_end = bounds.last_window_end if group.reads_only_last_window else 0
        first_read = group.first_block_read(max(hit_tokens, window_end))
        end = hit_tokens // group.block_tokens
        return range(min(end, max(bounds.local_tokens // group.block_tokens, first_read)), end)

    def blocks_to_find(self, group: CacheGroup, bounds: HitBounds, hit_tokens: int) -> range:
        """The blocks that must be in the pool for a hit of whole blocks."""
        blocks = self.blocks_to_load(group, bounds, hit_tokens)
        return range(blocks.start, blocks.stop + (group.number in self._needs_next_block))

    def tail_end(self, group: CacheGroup, hit_tokens: int) -> int:
        """For a hit that ends inside a block, the number of tokens that its tail's hash covers."""
        return hit_tokens + self.hash_tokens * (group.number in self._needs_next_block)

    def longest_hit(self, outcomes: Outcomes, tails: Outcomes, bounds: HitBounds) -> Hit:
        """`tails` has an outcome for every hash of each group with tails."""
        tokens = shared = self._whole_blocks(self.full_groups, outcomes, bounds)
        if len(self.full_groups) < len(self.groups):
            tokens = self._whole_blocks(self.groups, outcomes, bounds._replace(max_tokens=shared))
        if self.allows_tails:
            tokens = self._with_tail(outcomes, tails, bounds, tokens)
        return Hit(tokens, shared if self.full_groups else 0)

    def _with_tail(self, outcomes: Outcomes, tails: Outcomes, bounds: HitBounds, hit: int) -> int:
        """The longest hit that may end inside a block, given the longest of whole blocks."""
        by_hash = {**outcomes, **tails}
        states = by_hash[next(group.number for group in self.groups if group.kind == "state")]
        end = bounds.max_tokens // self.hash_tokens
        while (end := states.rfind(pb.PRESENT, hit // self.hash_tokens, end)) >= 0:
            tokens = (end + 1) * self.hash_tokens
            if all(self._has_tail(g, outcomes, by_hash, bounds, tokens) for g in self.groups):
                return tokens
        return hit

    def _has_tail(
        self, group: CacheGroup, outcomes: Outcomes, by_hash: Outcomes, bounds: HitBounds, hit: int
    ) -> bool:
        blocks = self.blocks_to_load(group, bounds, hit)
        if first_absent(outcomes[group.number], blocks) is not None:
            return False
        end = self.tail_end(group, hit)
        if end == blocks.stop * group.block_tokens:  # This group's blocks end with the hit.
            return True
        row = end // self.hash_tokens - 1
        return first_absent(by_hash[group.number], range(row, row + 1)) is None

    def _whole_blocks(
        self, groups: Sequence[CacheGroup], outcomes: Outcomes, bounds: HitBounds
    ) -> int:
        """The longest prefix of whole blocks for which the pool has what these groups need."""
        hit = bounds.max_tokens
        while (hit := hit - hit % self.alignment) > bounds.local_tokens:
            for group in groups:
                gap = first_absent(outcomes[group.number], self.blocks_to_find(group, bounds, hit))
                if gap is not None:
                    hit = self._hit_before(group, outcomes[group.number], gap)
                    break
            else:
                return hit
        return bounds.local_tokens

    def _hit_before(self, group: CacheGroup, outcomes: bytes, gap: int) -> int:
        """The longest hit that is still possible, given that the block at `gap` is absent."""
        if group.kind in ("window", "state") and not group.reads_only_last_window:
            # Few of these blocks are stored, and a hit needs at least its last one.
            gap = outcomes.rfind(pb.PRESENT, 0, gap) + 1
        return (gap - (group.number in self._needs_next_block)) * group.block_tokens


def first_absent(outcomes: bytes, blocks: range) -> int | None:
    """The first of these blocks that a lookup did not find or did not ask for, if any."""
    position = outcomes.find(pb.ABSENT, blocks.start, blocks.stop)
    if position >= 0:
        return position
    return max(blocks.start, len(outcomes)) if blocks and blocks.stop > len(outcomes) else None
