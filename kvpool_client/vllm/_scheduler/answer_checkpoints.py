"""Keeps the checkpoint at the end of a request's answer, from which a chat's next turn hits.

While a request decodes, vLLM frees the window and state blocks that it has passed. The answer can
end at any step. So the blocks of the latest checkpoint are pinned until a later one replaces them.
"""

from collections.abc import Callable, Iterable

from kvpool_client._common.system.backoff import Backoff
from kvpool_client._vllm_compat.interfaces import KVBlockPool, KVCacheBlock
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._scheduler.checkpoints import Checkpoints
from kvpool_client.vllm._scheduler.hit_rule import HitRule
from kvpool_client.vllm._scheduler.request_state import RequestState
from kvpool_client.vllm._scheduler.save_specs import holds_state, table_of

# vLLM can free blocks for this many tokens that do not count yet: drafts, and a hash's lookahead.
_SLACK_TOKENS = 32
# After the engine has run out of blocks, nothing is pinned for this long.
_BACKOFF_S = 5.0

CheckpointBlocks = dict[int, dict[int, KVCacheBlock]]  # By cache group, then by position.


class AnswerCheckpoints:
    """The pinned blocks of each decoding request's latest checkpoints."""

    def __init__(
        self,
        rule: HitRule,
        checkpoints: Checkpoints,
        block_pool: KVBlockPool,
        clock: Callable[[], float],
    ) -> None:
        self._rule = rule
        self._checkpoints = checkpoints
        self._block_pool = block_pool
        self._clock = clock
        self._windows = [group for group in rule.groups if group.kind == "window"]
        self._states = [group for group in rule.groups if group.kind == "state"]
        self.is_needed = bool(self._windows or self._states)
        # By request, then by the checkpoint's position in tokens.
        self._pinned: dict[RequestState, dict[int, CheckpointBlocks]] = {}
        self._backoff = Backoff(_BACKOFF_S)

    def on_start(self, state: RequestState) -> None:
        tokens = min(state.request.num_tokens - 1, state.hashed_tokens())
        state.next_checkpoint = self._rule.last_hit_within(tokens)

    def on_scheduled(self, state: RequestState, end_tokens: int) -> None:
        """This step computes the request's tokens up to `end_tokens`, drafts included."""
        request = state.request
        # In most steps of an answer, the state that was last asked for is still ahead.
        has_reached_boundary = end_tokens >= request.shared_prefix_boundary
        if self._states and has_reached_boundary and end_tokens >= request.num_tokens:
            self._ask_for_next_state(state)
        if end_tokens < state.next_checkpoint:
            return
        alignment = self._rule.alignment
        reached = self._rule.last_hit_within(min(state.settled_tokens(), state.savable_tokens))
        state.next_checkpoint = max(state.next_checkpoint, reached + alignment)
        for tokens in [tokens for tokens in self._pinned.get(state, ()) if tokens < reached]:
            self._unpin([self._pinned[state].pop(tokens)])
        last = min(end_tokens, state.savable_tokens)
        for tokens in range(state.next_checkpoint, last + 1, alignment):
            for group in self._windows:
                self._pin(state, tokens, group, self._blocks_freed_soon(state, group, tokens))

    def on_state(
        self, state: RequestState, group: CacheGroup, block: KVCacheBlock, tokens: int
    ) -> None:
        """vLLM has handed over the Mamba state at this position of the answer."""
        self._pin(state, tokens, group, {tokens // group.block_tokens - 1: block})

    def latest(self, state: RequestState) -> CheckpointBlocks:
        """The blocks still to save for the request's last checkpoint of which none is lost."""
        last = self._rule.last_hit_within(state.storable_tokens())
        earlier = (tokens for tokens in self._pinned.get(state, ()) if tokens < last)
        for tokens in (last, *sorted(earlier, reverse=True)):
            if (blocks := self._blocks_of(state, tokens)) is not None:
                return blocks
        return {}

    def release(self, state: RequestState) -> None:
        self._unpin(self._pinned.pop(state, {}).values())

    def release_all(self) -> None:
        for state in list(self._pinned):
            self.release(state)

    def make_room(self) -> bool:
        """Call it when the engine has run out of blocks. Returns whether any came free."""
        free_blocks = self._block_pool.get_num_free_blocks()
        self.release_all()
        self._backoff.start(self._clock())
        return self._block_pool.get_num_free_blocks() > free_blocks

    def _ask_for_next_state(self, state: RequestState) -> None:
        """Decoding changes a state in place, so only one that vLLM hands over can be saved."""
        request, alignment = state.request, self._rule.alignment
        prefilled_tokens = min(request.num_prompt_tokens, state.hashed_tokens())
        tokens = (max(state.settled_tokens(), prefilled_tokens) // alignment + 1) * alignment
        if tokens <= state.savable_tokens:
            request.shared_prefix_boundary = tokens

    def _blocks_freed_soon(
        self, state: RequestState, group: CacheGroup, tokens: int
    ) -> dict[int, KVCacheBlock]:
        """Those of a checkpoint's blocks that the window may pass before it has another."""
        replaced_at = tokens + self._rule.alignment + self._rule.margin_tokens + _SLACK_TOKENS
        needed, table = self._checkpoints.blocks_at(state, group, tokens), table_of(state, group)
        end = min(needed.stop, group.first_block_read(replaced_at), len(table))
        return {at: table[at] for at in range(needed.start, end) if not table[at].is_null}

    def _blocks_of(self, state: RequestState, tokens: int) -> CheckpointBlocks | None:
        """The checkpoint's blocks that are not submitted yet, or None if one of them is lost."""
        pinned, found = self._pinned.get(state, {}).get(tokens, {}), {}
        for group in (*self._windows, *self._states):
            table, kept = table_of(state, group), pinned.get(group.number, {})
            blocks = {
                at: kept.get(at) or table[at]
                for at in self._positions_to_save(state, group, tokens)
            }
            for block in blocks.values():
                is_state = group.kind == "state"
                if block.is_null or (is_state and not holds_state(state, block, tokens)):
                    return None
            found[group.number] = blocks
        return found

    def _positions_to_save(self, state: RequestState, group: CacheGroup, tokens: int) -> list[int]:
        if group.kind == "state":
            is_done = self._checkpoints.includes(state, tokens)
            return [] if is_done else [tokens // group.block_tokens - 1]
        needed = self._checkpoints.blocks_at(state, group, tokens)
        done = self._checkpoints.window_blocks(state, group, needed)
        return [at for at in needed if at not in done]

    def _pin(
        self, state: RequestState, tokens: int, group: CacheGroup, blocks: dict[int, KVCacheBlock]
    ) -> None:
        if not blocks or self._backoff.is_active(self._clock()):
            return
        pinned = self._pinned.setdefault(state, {}).setdefault(tokens, {})
        if group.number not in pinned:
            pinned[group.number] = blocks
            self._block_pool.touch([*blocks.values()])

    def _unpin(self, checkpoints: Iterable[CheckpointBlocks]) -> None:
        for by_group in checkpoints:
            for blocks in by_group.values():
                self._block_pool.free_blocks(reversed(blocks.values()))
