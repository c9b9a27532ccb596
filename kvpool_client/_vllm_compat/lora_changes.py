"""Wraps `add_lora` and `remove_lora` of the engine core.

Reason: vLLM hashes only an adapter's name and path, so other weights can be loaded under the same
hashes. The connector must read an adapter's files at the moment that vLLM does.

Retired by: block hashes that cover an adapter's weights, or connector hooks for these two calls.
"""

from collections.abc import Callable
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, first_argument, wrap
from kvpool_client._vllm_compat.interfaces import EngineCore, LoRARequest


def patch_lora_changes(
    engine: EngineCore, on_load: Callable[[LoRARequest], object], on_unload: Callable[[int], None]
) -> None:
    """`on_unload` takes an adapter's id. It is also called if the adapter fails to load."""

    def add_lora(call: WrappedCall) -> Any:
        lora: LoRARequest = first_argument(call)
        on_load(lora)
        try:
            return call()
        except Exception:
            on_unload(lora.lora_int_id)
            raise

    def remove_lora(call: WrappedCall) -> Any:
        on_unload(first_argument(call))
        return call()

    wrap(engine, "add_lora", add_lora)
    wrap(engine, "remove_lora", remove_lora)
