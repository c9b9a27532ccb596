"""A layer's encoding: what decides the meaning of its cached bytes, beyond its tensors' types.

vLLM keeps Mamba states and fp8 values in tensors of plain bytes, and vllm-ascend can reorder a
tensor without changing its shape. Engines that differ in these ways must not share blocks. Nor may
those whose specs differ in a field that specs.py does not know.

An encoding is empty wherever the rest of the namespace already decides the format. Making one
non-empty, or rewording it, changes the namespace's id, and its stored blocks no longer hit.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec

from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig
from kvpool_client.vllm._namespace.specs import describe_spec

# The modes whose bytes may be in the platform's fp8 format. NONE is among them because the
# indexer of a sparse-attention model stores fp8 whatever the KV cache dtype is.
_PLATFORM_FP8_MODES = ("NONE", "FP8_PER_TENSOR", "FP8_PER_TOKEN_HEAD", "CUSTOM")
# These have fp8 kernels only for NVIDIA GPUs, and the backend's name is in the namespace.
_NVIDIA_FP8_BACKENDS = (
    *("FlashAttentionBackend", "FlashInferBackend"),
    *("CutlassMLABackend", "FlashInferMLABackend", "FlashMLABackend"),
)


def encoding_of(config: VllmConfig, spec: Any, module: Any, tensors: Sequence[Any]) -> str:
    """The encoding of one layer, as text.

    `module` is the model's layer, and `tensors` are shaped [blocks, kernel blocks, ...]. Call it on
    the rank that holds the layer, since that rank's platform and variables decide the encoding.
    """
    if isinstance(spec, MambaSpec):
        formats = [_state_encoding(spec, tensors), _state_replay(config)]
    else:
        formats = [_fp8_format(config, spec, module, tensors), _nz_order(module)]
    # Where kernels lay out plain bytes, ROCm's may do it their own way. Its indexer cache is tiled.
    if any(formats) and current_platform.is_rocm():
        formats.append("ROCm")
    return ", ".join(filter(None, [*formats, _shuffled_order(module), describe_spec(spec)]))


def _state_encoding(spec: Any, tensors: Sequence[Any]) -> str:
    states = [(dtype, list(shape)) for dtype, shape in zip(spec.dtypes, spec.shapes, strict=True)]
    # vllm-ascend gives each state as a tensor of its own dtype and shape. The shape also shows
    # the convolution state's layout, unless it is square.
    has_typed_tensors = states == [(tensor.dtype, list(tensor.shape[2:])) for tensor in tensors]
    if has_typed_tensors and not any(len(s) == 2 and s[0] == s[1] for _, s in states):
        return ""
    listed = " ".join(f"{_name(dtype)}{shape}" for dtype, shape in states)
    alignment = versions.state_alignment(spec)
    return f"states {listed}, conv layout {get_conv_state_layout()}, alignment {alignment}"


def _state_replay(config: VllmConfig) -> str:
    """These kernels keep recent inputs beside a state, and update the state itself less often."""
    cache = config.cache_config
    if cache.use_kda_recoverssm:
        return "RecoverSSM"
    return f"ReplaySSM {cache.replayssm_buffer_len}" if cache.use_replayssm else ""


def _fp8_format(config: VllmConfig, spec: Any, module: Any, tensors: Sequence[Any]) -> str:
    # Some models declare float8_e4m3fn on every platform, so that dtype proves nothing.
    if not any(tensor.dtype in (torch.uint8, torch.float8_e4m3fn) for tensor in tensors):
        return ""
    # ROCm calls its device "cuda" too. Every other kind of device has one fp8 format.
    is_gpu = config.device_config.device_type == "cuda"
    mode = getattr(spec, "kv_quant_mode", KVQuantMode.NONE).name
    if mode == "TURBOQUANT_K8V4" and is_gpu:  # Its kernels choose a format for the keys.
        return "float8_e4b15" if torch.cuda.get_device_capability() < (8, 9) else "float8_e4m3fn"
    if mode not in _PLATFORM_FP8_MODES:
        return ""
    is_nvidia = module is not None and module.get_attn_backend().__name__ in _NVIDIA_FP8_BACKENDS
    dtype = current_platform.fp8_dtype()
    # fp8_e5m2 is no exception: the Triton backend writes the platform's format for it as well.
    return _name(dtype) if (is_gpu and not is_nvidia) or dtype != torch.float8_e4m3fn else ""


def _nz_order(module: Any) -> str:
    """Only vllm-ascend's dense MLA layers have this setting, which reorders a block's bytes."""
    enabled = getattr(getattr(module, "impl", None), "enable_kv_nz", None)
    return "" if enabled is None else f"enable_kv_nz {'on' if enabled else 'off'}"


def _shuffled_order(module: Any) -> str:
    """The two backends in which VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT keeps a page's shape."""
    enabled = getattr(getattr(module, "impl", None), "_shuffle_kv_layout", None)
    if module is not None and module.get_attn_backend().__name__ == "MiniMaxM3SparseBackend":
        is_asked_for = envs.VLLM_ROCM_USE_AITER and envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
        enabled = is_asked_for and current_platform.is_rocm()
    return "" if enabled is None else f"shuffle {'on' if enabled else 'off'}"


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
