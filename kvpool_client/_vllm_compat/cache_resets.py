"""Wraps `KVCacheManager.reset_prefix_cache` and `EngineCore.reset_encoder_cache`.

Reason: after a weight update, an engine may share again only once both of its own caches have been
reset. vLLM tells a connector of a reset only if the caller asks it to. It also refuses to reset
while any block is held, and saves hold blocks.

Retired by: connector hooks that vLLM calls before and after every reset of either cache.
"""

from collections.abc import Callable

from kvpool_client._common.system.patching import WrappedCall, wrap
from kvpool_client._vllm_compat.interfaces import EngineCore, KVCacheManager


def patch_prefix_cache_reset(
    cache_manager: KVCacheManager, around: Callable[[Callable[[], bool]], bool]
) -> None:
    """`around` gets a function that resets the cache, and that returns whether it did."""
    wrap(cache_manager, "reset_prefix_cache", around)


def patch_encoder_cache_reset(engine: EngineCore, on_reset: Callable[[], None]) -> None:
    def reset(call: WrappedCall) -> None:
        call()
        on_reset()

    wrap(engine, "reset_encoder_cache", reset)
