"""Wraps `sleep`, `discard` and `wake_up` of each worker.

Reason: these unmap the KV cache's memory and map it again. Transfers must stop first, and a NIC
must let go of the pages. vLLM 0.32 has no hook for that.

Retired by: `unregister_kv_caches` and `restore_kv_caches`, which 0.33 added, once every supported
version calls them whenever it unmaps and maps the cache.
"""

from collections.abc import Callable
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, wrap
from kvpool_client._vllm_compat.interfaces import Worker


def patch_sleep(
    worker: Worker, before_unmap: Callable[[], None], after_map: Callable[[], None]
) -> None:
    def sleep(call: WrappedCall) -> Any:
        before_unmap()
        return call()

    def discard(call: WrappedCall) -> Any:
        if _covers_kv_cache(call):
            before_unmap()
        return call()

    def wake_up(call: WrappedCall) -> Any:
        result = call()
        if _covers_kv_cache(call):
            after_map()
        return result

    for method, around in {"sleep": sleep, "discard": discard, "wake_up": wake_up}.items():
        if hasattr(worker, method):
            wrap(worker, method, around)


def _covers_kv_cache(call: WrappedCall) -> bool:
    """For a worker's method that takes memory tags. None stands for all of them."""
    tags = call.args[0] if call.args else call.keywords.get("tags")
    return tags is None or "kv_cache" in tags
