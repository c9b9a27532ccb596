"""Chooses a request's checkpoints: the positions at which its windows and states are saved.

A hit can end only at a checkpoint, so any other window or state block would never be read. The
checkpoint at the end of the answer is not known in advance: see answer_checkpoints.py.
"""

from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._scheduler.hit_rule import HitBounds, HitRule
from kvpool_client.vllm._scheduler.request_state import RequestState


class Checkpoints:
    """An engine's rule for checkpoints."""

    def __init__(self, rule: HitRule, retention_interval: int | None) -> None:
        """`retention_interval` is vLLM's: None for every possible position, or 0 for no extra."""
        self._rule = rule
        self.is_dense = retention_interval is None
        self.interval = rule.alignment if retention_interval is None else retention_interval

    def on_start(self, state: RequestState) -> None:
        """Adds the position that the request starts from, and the end of its prompt."""
        rule, request = self._rule, state.request
        stored_tokens = min(request.num_prompt_tokens, state.hashed_tokens(), state.savable_tokens)
        repeated_tokens = request.num_prompt_tokens - 1  # A hit leaves a token to compute.
        prompt_end = rule.last_hit_within(min(stored_tokens, repeated_tokens + rule.margin_tokens))
        start = request.num_computed_tokens
        state.checkpoints |= {prompt_end, request.shared_prefix_boundary}
        if rule.allows_tails or not start % rule.alignment:
            state.checkpoints.add(start)
        if rule.allows_tails:
            tail_margin = rule.hash_tokens if rule.margin_tokens else 0
            tail_end = min(stored_tokens - tail_margin, repeated_tokens)
            state.checkpoints.add(tail_end - tail_end % rule.hash_tokens)

    def on_junction(self, state: RequestState, tokens: int) -> None:
        """The pool has full attention's blocks for so many tokens, but no checkpoint there.

        So the prompt branches from another at that point, and later ones are likely to as well.
        """
        if tokens > state.savable_tokens:
            return
        state.checkpoints.add(tokens)
        # vLLM then ends a chunk of the prefill there, and hands the Mamba state over.
        request = state.request
        request.shared_prefix_boundary = max(request.shared_prefix_boundary, tokens)

    def includes(self, state: RequestState, tokens: int) -> bool:
        """Whether a Mamba state at this position is saved, even if the answer goes on after it."""
        is_periodic = self.interval > 0 and not tokens % self.interval
        is_in_prompt = tokens <= state.request.num_prompt_tokens  # vLLM keeps only useful ones.
        return is_periodic or is_in_prompt or tokens in state.checkpoints

    def window_blocks(self, state: RequestState, group: CacheGroup, blocks: range) -> set[int]:
        """Those of these blocks of a window that a hit at one of the checkpoints needs."""
        positions = [*state.checkpoints]
        if self.interval:
            first = blocks.start * group.block_tokens // self.interval * self.interval
            last = blocks.stop * group.block_tokens + group.window_tokens()
            # Windows that overlap are the same as fewer that touch.
            step = max(1, (group.window_tokens() - group.block_tokens) // self.interval)
            positions += range(first, last + 1, step * self.interval)
        needed: set[int] = set()
        for tokens in positions:
            each = self.blocks_at(state, group, tokens)
            needed.update(range(max(each.start, blocks.start), min(each.stop, blocks.stop)))
        return needed

    def blocks_at(self, state: RequestState, group: CacheGroup, tokens: int) -> range:
        """The blocks of a window that this request saves for a checkpoint at this position."""
        if tokens <= 0:
            return range(0)
        bounds = HitBounds(0, tokens)
        if group.reads_only_last_window and not self.is_dense:
            # A load leaves this group's earlier blocks unwritten, and vLLM may cache them. So no
            # block from its own cache is saved.
            bounds = HitBounds(state.local_tokens, tokens, state.request.num_prompt_tokens)
        return self._rule.blocks_to_find(group, bounds, tokens)
