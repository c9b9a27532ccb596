"""Wraps the cache coordinator and `BlockPool.cache_full_blocks`, to keep wrong Mamba states out.

Reason: some layers take a checkpoint in the middle of a step. With those, a step that starts inside
a block, as it does after a partial tail, need not stop at that block's end. The block then keeps
the state from the step's start. Before 0.35, vLLM still caches it as the state at the block's end,
and hands it to connectors as that. This patch leaves such a block uncached, as 0.35 does.

Retired by: vLLM 0.35, once it is the oldest supported version.
"""

import weakref
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, first_argument, wrap
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import KVCacheManager


def patch_mid_block_states(cache_manager: KVCacheManager) -> None:
    """Does nothing to an engine that does not have the fault."""
    if managers := versions.managers_that_mislabel_states(cache_manager):
        coordinator, states = cache_manager.coordinator, _MidBlockStates(managers)
        wrap(coordinator, "get_num_blocks_to_allocate", states.on_allocation)
        wrap(coordinator, "cache_blocks", states.on_cache_blocks)
        wrap(cache_manager.block_pool, "cache_full_blocks", states.on_cache_full_blocks)


class _MidBlockStates:
    """The blocks of each request that hold a state other than the one at their end."""

    def __init__(self, managers: list[Any]) -> None:
        self._managers = managers
        self._latest_allocation: dict[str, Any] | None = None  # The call's arguments.
        # By request, pairs of a cache group and a position in blocks.
        self._blocks = weakref.WeakKeyDictionary[Any, set[tuple[int, int]]]()

    def on_allocation(self, call: WrappedCall) -> Any:
        # With an admission cap, the call only asks whether the whole request would fit.
        if not call.keywords.get("apply_admission_cap"):
            self._latest_allocation = call.keywords
        return call()

    def on_cache_blocks(self, call: WrappedCall) -> None:
        """vLLM caches the blocks of a request's next step right after it has allocated them."""
        request, allocation = first_argument(call), self._latest_allocation
        self._latest_allocation = None
        if allocation and allocation["request_id"] == request.request_id:
            start, end = allocation["total_computed_tokens"], allocation["num_tokens_main_model"]
            if start + 1 < max(request.num_prompt_tokens, request.num_tokens - 1):
                self._record_prefill(request, start, end)
            else:  # A decoding step takes no checkpoint, however many drafts it has.
                for manager in self._managers:
                    manager._checkpoints.pop(request.request_id, None)
        call()

    def on_cache_full_blocks(self, call: WrappedCall) -> None:
        arguments = call.keywords
        if not (left_out := self._blocks.get(arguments["request"])):
            call()
            return
        group = arguments["kv_cache_group_id"]
        positions = range(arguments["num_cached_blocks"], arguments["num_full_blocks"])
        mask = arguments["block_mask"] or [True] * len(positions)
        pairs = zip(positions, mask, strict=True)
        call(block_mask=[is_kept and (group, at) not in left_out for at, is_kept in pairs])

    def _record_prefill(self, request: Any, start: int, end: int) -> None:
        left_out = self._blocks.setdefault(request, set())
        for manager in self._managers:
            group, size = manager.kv_cache_group_id, manager.block_size
            # After a preemption, a request computes its blocks again.
            left_out -= {(group, at) for _, at in left_out if at >= start // size}
            if start % size and start // size < (end - 1) // size:
                left_out.add((group, start // size))
            if checkpoint := manager._checkpoints.get(request.request_id):
                tokens, at = checkpoint
                if tokens == (at + 1) * size:
                    left_out.discard((group, at))
                else:
                    left_out.add((group, at))
