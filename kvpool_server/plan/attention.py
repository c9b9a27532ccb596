"""The caches of models that have only MHA or GQA layers, with or without sliding windows."""

from fractions import Fraction

from kvpool_server.plan.model_cache import (
    ModelCache,
    ValueBytes,
    attention_token_bytes,
    with_windows,
)
from kvpool_server.plan.model_config import ModelSettings

_SLIDING = "sliding_attention"


def uniform(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """Unless the config lists its layers, all have a window or none has."""
    has_window = settings.get("sliding_window")
    return _with_window_layers(settings, sizes, settings.layers if has_window else 0)


def without_windows(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """Qwen's configs give a `sliding_window` that they do not use."""
    if settings.get("use_sliding_window"):
        raise ValueError("it sets use_sliding_window, which vLLM supports only in part")
    settings.layer_types(["full_attention"])
    return ModelCache(Fraction(settings.layers * attention_token_bytes(settings, sizes)))


def interleaved(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """Unless the config lists its layers, one in `sliding_window_pattern` has no window."""
    if settings.get("layer_types") or not settings.get("sliding_window"):
        return _with_window_layers(settings, sizes, 0)
    full_layers = settings.layers // settings.count("sliding_window_pattern")
    return _with_window_layers(settings, sizes, settings.layers - full_layers)


def chunked(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """The pool stores every block of chunked attention, as it does of full attention."""
    settings.layer_types(["full_attention", "chunked_attention"])
    return ModelCache(Fraction(settings.layers * attention_token_bytes(settings, sizes)))


def _with_window_layers(settings: ModelSettings, sizes: ValueBytes, unlisted: int) -> ModelCache:
    types = settings.layer_types(["full_attention", _SLIDING])
    layers = types.count(_SLIDING) if types else unlisted
    window = settings.count("sliding_window") if layers else 0
    if window >= settings.count("max_position_embeddings", default=window + 1):
        layers = 0  # No prompt is longer than the window.
    token_bytes = attention_token_bytes(settings, sizes)
    return with_windows(token_bytes, settings.layers - layers, layers, window)
