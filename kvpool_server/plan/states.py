"""The caches of models that mix GQA with Mamba, linear attention or convolutions."""

from kvpool_server.plan.model_cache import (
    ModelCache,
    ValueBytes,
    attention_token_bytes,
    with_states,
)
from kvpool_server.plan.model_config import ModelSettings

_STATE_VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_ATTENTION = ("attention", "full_attention")
_MAMBA = ("mamba", "linear_attention")


def qwen3_next(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    return _gated_delta_net(settings, sizes, sizes.activation)


def qwen3_5(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    return _gated_delta_net(settings, sizes, _value_bytes(settings, "mamba_ssm_dtype", sizes))


def jamba(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    period = settings.count("attn_layer_period")
    full_layers = len(range(settings.count("attn_layer_offset", least=0), settings.layers, period))
    channels = settings.count("mamba_expand") * settings.count("hidden_size")
    values = channels * (settings.count("mamba_d_conv") - 1 + settings.count("mamba_d_state"))
    return _either(settings, sizes, full_layers, values * sizes.activation)


def lfm2(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    types = settings.layer_types(["full_attention", "conv"])
    full_layers = types.count("full_attention") if types else len(settings.counts("full_attn_idxs"))
    values = settings.count("conv_dim", "hidden_size") * (settings.count("conv_L_cache") - 1)
    return _either(settings, sizes, full_layers, values * sizes.activation)


def granite_hybrid(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    if not (types := settings.layer_types(_ATTENTION + _MAMBA)):
        raise ValueError("it lacks layer_types")
    channels = settings.count("mamba_expand") * settings.count("hidden_size")
    full_layers = sum(each in _ATTENTION for each in types)
    return _either(settings, sizes, full_layers, _mamba2_bytes(settings, sizes, channels))


def falcon_h1(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """Each layer has both attention and a state."""
    channels = settings.count("mamba_d_ssm", default=0)
    channels = channels or settings.count("mamba_expand") * settings.count("hidden_size")
    state_bytes, layers = _mamba2_bytes(settings, sizes, channels), settings.layers
    return with_states(attention_token_bytes(settings, sizes), layers, state_bytes, layers)


def nemotron_h(settings: ModelSettings, sizes: ValueBytes) -> ModelCache:
    """Its MLPs are layers of their own, with no cache."""
    types = settings.layer_types([*"M*-E"], "hybrid_override_pattern") or settings.layer_types(
        [*_ATTENTION, *_MAMBA, "mlp", "moe"], "layers_block_type"
    )
    if not types:
        raise ValueError("it lacks hybrid_override_pattern")
    channels = settings.count("mamba_num_heads") * settings.count("mamba_head_dim")
    state_bytes = _mamba2_bytes(
        settings, sizes, channels, _value_bytes(settings, "mamba_ssm_cache_dtype", sizes)
    )
    return with_states(
        attention_token_bytes(settings, sizes),
        sum(each in ("*", *_ATTENTION) for each in types),
        state_bytes,
        sum(each in ("M", *_MAMBA) for each in types),
    )


def _gated_delta_net(settings: ModelSettings, sizes: ValueBytes, value_bytes: int) -> ModelCache:
    if types := settings.layer_types(["full_attention", "linear_attention"]):
        full_layers = types.count("full_attention")
    else:
        full_layers = settings.layers // settings.count("full_attention_interval", default=4)
    key_size = settings.count("linear_key_head_dim")
    keys = settings.count("linear_num_key_heads") * key_size
    values = settings.count("linear_num_value_heads") * settings.count("linear_value_head_dim")
    convolution = (2 * keys + values) * (settings.count("linear_conv_kernel_dim") - 1)
    state_bytes = convolution * sizes.activation + values * key_size * value_bytes
    return _either(settings, sizes, full_layers, state_bytes)


def _mamba2_bytes(
    settings: ModelSettings, sizes: ValueBytes, channels: int, value_bytes: int | None = None
) -> int:
    state_size = settings.count("mamba_d_state", "ssm_state_size")
    width = channels + 2 * settings.count("mamba_n_groups", "n_groups") * state_size
    convolution = width * (settings.count("mamba_d_conv", "conv_kernel") - 1)
    state_bytes = channels * state_size * (value_bytes or sizes.activation)
    return convolution * sizes.activation + state_bytes


def _either(
    settings: ModelSettings, sizes: ValueBytes, full_layers: int, state_bytes: int
) -> ModelCache:
    """A model in which every layer without attention has a state."""
    token_bytes, state_layers = (
        attention_token_bytes(settings, sizes),
        settings.layers - full_layers,
    )
    if state_layers < 0 or not state_bytes:
        raise ValueError("its settings for the layers with a state contradict each other")
    return with_states(token_bytes, full_layers, state_bytes, state_layers)


def _value_bytes(settings: ModelSettings, name: str, sizes: ValueBytes) -> int:
    if (dtype := settings.get(name)) in (None, "auto"):
        return sizes.activation
    if str(dtype) not in _STATE_VALUE_BYTES:
        raise ValueError(f"its {name} is {dtype!r}, which is an unknown dtype")
    return _STATE_VALUE_BYTES[dtype]
