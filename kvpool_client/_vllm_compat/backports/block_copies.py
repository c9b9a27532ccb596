"""Wraps `copy_kv_cache_blocks_inplace` in the model runners, so that it copies whole blocks.

Reason: a request that hits a partial tail in the engine's own cache gets a copy of that block. Up
to 0.33, vLLM copies only one of the tensors that start at the same address. If that is a Mamba
layer's, whose state is smaller than a page, the attention layer's copy lacks its end. The connector
would later save that block. This patch copies the tensors of each shape apart, as 0.34 does.

Retired by: vLLM 0.34, once it is the oldest supported version.
"""

import sys
from collections import defaultdict
from typing import Any

import torch

from kvpool_client._common.system.patching import WrappedCall, wrap

_MODULES = (
    "vllm.v1.worker.utils",  # A runner that is imported later takes the function from here.
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
)


def patch_block_copies() -> None:
    """Does nothing to a vLLM that does not have the fault, or that is patched already."""
    for module in map(sys.modules.get, _MODULES):
        if _copies_in_part(getattr(module, "copy_kv_cache_blocks_inplace", None)):
            wrap(module, "copy_kv_cache_blocks_inplace", _copy_each_shape)


def _copies_in_part(copy: Any) -> bool:
    """Tries the function on two blocks, which a narrow tensor and a wide one overlay."""
    if getattr(copy, "__module__", None) != _MODULES[0]:  # It is absent, or is a plugin's own.
        return False
    wide = torch.tensor([[1, 1], [0, 0], [0, 0]], dtype=torch.uint8, device="cpu")[:2]
    try:
        copy([wide[:, :1], wide], 2, [(0, 1)])
    except Exception:  # An untested vLLM may have changed its arguments.
        return False
    return bool(wide[1].tolist() == [1, 0])


def _copy_each_shape(call: WrappedCall) -> None:
    caches, *others = call.args
    by_shape = defaultdict(list)
    for cache in caches:
        by_shape[cache.shape, cache.stride(), cache.element_size()].append(cache)
    for alike in by_shape.values():
        call.func(alike, *others, **call.keywords)
