"""Notices the calls on an engine that can change its weights, adapters or own cache."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kvpool_client._vllm_compat.engine import wrap
from kvpool_client.vllm._namespace.adapters import Adapters
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._namespace.weights import Weights
from kvpool_client.vllm._scheduler.saves import Saves

# Readiness probes make some of these every few seconds.
_READ_ONLY = ("has_incomplete_weight_update", "compute_weight_checksums", "synchronize_device")
_UNMAP_CACHE = ("sleep", "discard")


def watch(
    engine: Any, cache: Any, identity: NamespaceTracker, adapters: Adapters, saves: Saves
) -> None:
    def reset_local_cache(call: "functools.partial[Any]") -> Any:
        if done := saves.unpinned(call):
            adapters.forget_local_cache()
            identity.weights.note_cache_reset()
            identity.doubt()
        return done

    def reset_encoder_cache(call: "functools.partial[Any]") -> None:
        call()
        identity.weights.note_encoder_cache_reset()
        identity.doubt()

    def call_workers(call: "functools.partial[Any]") -> Any:
        # Sent straight to the workers, these bypass the scheduler's reset. A save that started
        # after the wake-up would store the new memory's zeros.
        if _argument(call) in _UNMAP_CACHE:
            saves.revoke_all()
        return call()

    def has_encodings() -> bool:
        # An encoder-decoder model's manager keeps none.
        return bool(getattr(engine.scheduler.encoder_cache_manager, "cached", None))

    def add_lora(call: "functools.partial[Any]") -> Any:
        adapters.load(lora := _argument(call))
        try:
            return call()
        except Exception:
            adapters.unload(lora.lora_int_id)
            raise

    def remove_lora(call: "functools.partial[Any]") -> Any:
        adapters.unload(_argument(call))
        return call()

    wrap(cache, "reset_prefix_cache", reset_local_cache)
    if engine is not None:
        watch_weights(engine, identity.weights, identity.doubt, has_encodings)
        wrap(engine, "collective_rpc", call_workers)
        wrap(engine, "reset_encoder_cache", reset_encoder_cache)
        wrap(engine, "add_lora", add_lora)
        wrap(engine, "remove_lora", remove_lora)


def watch_weights(
    engine: Any,
    weights: Weights,
    doubt: Callable[[], None],
    has_encodings: Callable[[], bool] = lambda: False,
) -> None:
    def call_workers(call: "functools.partial[Any]") -> Any:
        if (method := _argument(call)) not in _READ_ONLY:  # Every weight update is such a call.
            weights.note_worker_call(method, has_encodings())
            doubt()
        return call()

    def doubt_first(call: "functools.partial[Any]") -> Any:
        doubt()
        return call()

    wrap(engine, "collective_rpc", call_workers)
    wrap(engine, "set_weight_version", doubt_first)
    wrap(engine, "wake_up", doubt_first)  # Sleep can discard the weights.


def _argument(call: "functools.partial[Any]") -> Any:
    """The first, however it was passed."""
    first = next(iter(inspect.signature(call.func).parameters))
    return call.args[0] if call.args else call.keywords[first]
