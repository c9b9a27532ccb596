"""Connects the scheduler side to the patches that report changes of weights, adapters or caches."""

from collections.abc import Callable

from kvpool_client._engine.saves import Saves
from kvpool_client._engine.weights import WeightsTracker
from kvpool_client._vllm_compat.cache_resets import (
    patch_encoder_cache_reset,
    patch_prefix_cache_reset,
)
from kvpool_client._vllm_compat.interfaces import EngineCore, KVCacheManager
from kvpool_client._vllm_compat.lora_changes import patch_lora_changes
from kvpool_client._vllm_compat.weight_updates import patch_weight_updates
from kvpool_client.vllm._namespace.adapters import Adapters
from kvpool_client.vllm._scheduler.answer_checkpoints import AnswerCheckpoints


def follow_engine_changes(
    engine: EngineCore | None,
    cache_manager: KVCacheManager,
    weights: WeightsTracker,
    adapters: Adapters,
    saves: Saves,
    answers: AnswerCheckpoints,
) -> None:
    def reset_prefix_cache(reset: Callable[[], bool]) -> bool:
        answers.release_all()  # vLLM refuses to reset while any block is pinned.
        was_reset = saves.run_unpinned(reset)
        if was_reset:
            adapters.on_cache_reset()
            weights.on_kv_cache_reset()
        return was_reset

    patch_prefix_cache_reset(cache_manager, reset_prefix_cache)
    if engine is None:
        return

    def on_worker_call(method: object) -> None:
        # An encoder-decoder model's manager keeps no outputs, and lacks this attribute.
        encoder_outputs = getattr(engine.scheduler.encoder_cache_manager, "cached", None)
        weights.on_worker_call(method, has_encoder_outputs=bool(encoder_outputs))

    patch_weight_updates(engine, on_worker_call, weights.invalidate)
    patch_encoder_cache_reset(engine, weights.on_encoder_cache_reset)
    patch_lora_changes(engine, adapters.load, adapters.unload)
