"""The caches of models with multi-head latent attention (MLA), which all heads share."""

from dataclasses import replace
from fractions import Fraction

from kvpool_server.plan.model_cache import ModelCache, ValueBytes, round_up, with_states
from kvpool_server.plan.model_config import ModelSettings

_FLOAT32_BYTES = 4
_SCALED_VALUES = 128  # So many fp8 values share a float32 scale.
_COMPRESSED_ENTRY_BYTES = 584  # DeepSeek V4's: 448 fp8 values, 64 of 16 bits, and 8 for scales.
_SPARSE_BLOCK_TOKENS = 64


def latent(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """DeepSeek V2 and V3, and with a sparse indexer V3.2."""
    rank, rope = settings.count("kv_lora_rank"), settings.count("qk_rope_head_dim", least=0)
    if settings.get("index_topk") is None:
        return ModelCache(Fraction(settings.layers * (rank + rope) * sizes.cache))
    # In fp8, sparse attention keeps the rotary part at 16 bits.
    entry_bytes = _scaled(rank) + 2 * rope if sizes.cache == 1 else (rank + rope) * sizes.cache
    indexers = sum(_has_indexer(settings, layer) for layer in range(settings.layers))
    token_bytes = settings.layers * entry_bytes + indexers * _index_bytes(settings)
    return ModelCache(Fraction(token_bytes), block_tokens=_SPARSE_BLOCK_TOKENS)


def compressed(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """DeepSeek V4. Each layer has a window, and most keep one entry for every 4 or 128 tokens."""
    _need_fp8(sizes)
    window = round_up(settings.count("sliding_window"), _SPARSE_BLOCK_TOKENS)
    head_size = settings.count("head_dim")
    token_bytes, checkpoint_bytes = Fraction(0), settings.layers * window * _COMPRESSED_ENTRY_BYTES
    for ratio in _compress_ratios(settings):
        # A compressor keeps a value and a score for each of its last tokens.
        if ratio == 4:  # Its groups of tokens overlap, and its layer has an indexer.
            token_bytes += Fraction(_COMPRESSED_ENTRY_BYTES + _index_bytes(settings), ratio)
            values = 2 * (head_size + settings.count("index_head_dim"))
            checkpoint_bytes += 2 * ratio * 2 * values * _FLOAT32_BYTES
        elif ratio == 128:
            token_bytes += Fraction(_COMPRESSED_ENTRY_BYTES, ratio)
            checkpoint_bytes += ratio * 2 * head_size * _FLOAT32_BYTES
        elif ratio > 1:
            raise ValueError(f"its compress_ratios has {ratio}, which is an unknown kind of layer")
    return ModelCache(token_bytes, checkpoint_bytes, window, block_tokens=256)


def shared_compressed(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """DeepSeek V4.1. A few layers keep entries for all, and vLLM rebuilds the windows."""
    _need_fp8(sizes)
    ratios, sources = _compress_ratios(settings), set(settings.counts("kv_source_layer_ids"))
    entry_bytes = _COMPRESSED_ENTRY_BYTES + _index_bytes(settings)
    entries = [Fraction(1, ratio) for at, ratio in enumerate(ratios) if ratio and at in sources]
    return ModelCache(entry_bytes * sum(entries, Fraction(0)), block_tokens=_SPARSE_BLOCK_TOKENS)


def with_linear_attention(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """GLM-5.3 Flash. Most layers keep a state, and the others have MLA with a pooled indexer."""
    if sizes.cache == 1:
        raise ValueError("the size of its cache in fp8 is not known")
    types = settings.layer_types(["linear_attention", "full_attention", "indexed_attention"])
    layers = settings.layers
    state_layers = types.count("linear_attention") if types else layers - layers // 4
    nested = settings.get("linear_attn_config")
    linear = ModelSettings(nested if isinstance(nested, dict) else {})
    heads = linear.count("num_heads", default=settings.count("linear_num_heads"))
    head_size = linear.count("head_dim", default=settings.count("linear_head_dim"))
    kernel = settings.count("linear_conv_kernel_dim")
    kernel = linear.count("short_conv_kernel_size", default=kernel)
    convolution_bytes = 3 * (kernel - 1) * sizes.activation
    state_bytes = heads * head_size * (convolution_bytes + head_size * _FLOAT32_BYTES)
    values = settings.count("kv_lora_rank") + settings.count("qk_rope_head_dim", least=0)
    full_layers = layers - state_layers
    cache = with_states(values * sizes.cache, full_layers, state_bytes, state_layers, alignment=128)
    index_bytes = Fraction(full_layers * _index_bytes(settings), settings.count("index_kpool"))
    return replace(cache, token_bytes=cache.token_bytes + index_bytes)


def _scaled(values: int) -> int:
    return values + values // _SCALED_VALUES * _FLOAT32_BYTES


def _index_bytes(settings: ModelSettings) -> int:
    return _scaled(settings.count("index_head_dim"))


def _has_indexer(settings: ModelSettings, layer: int) -> bool:
    """A layer without one uses the tokens that an earlier layer chose."""
    if isinstance(pattern := settings.get("index_topk_pattern"), str | list):
        return layer >= len(pattern) or pattern[layer] != "S"
    offset = settings.count("index_skip_topk_offset", default=2, least=0)
    return max(layer - offset + 1, 0) % settings.count("index_topk_freq", default=1) == 0


def _compress_ratios(settings: ModelSettings) -> list[int]:
    if len(ratios := settings.counts("compress_ratios")) < settings.layers:
        raise ValueError("its compress_ratios does not list every layer")
    return ratios[: settings.layers]  # Any others are those of draft layers.


def _need_fp8(sizes: ValueBytes) -> None:
    if sizes.cache != 1:
        raise ValueError("the size of its cache is known only in fp8")
