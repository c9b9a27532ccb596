"""Reads a rank's KV tensors as the parts of a block."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from kvpool_client._engine.block_format import BlockFormat, Layer, LayerShare, Unsupported
from kvpool_client._memory.paged import Paged, Share
from kvpool_client._memory.views import Span, View
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig
from kvpool_client.vllm._namespace.encoding import encoding_of
from kvpool_client.vllm._parallel import rank_of


class Pages:
    """Where each shard of each layer lies in one rank's KV cache.

    A page is vLLM's word for one layer's bytes of one block. The constructor raises Unsupported
    if the tensors do not match their specs.
    """

    def __init__(self, config: VllmConfig, cache_config: Any, caches: Mapping[str, Any]) -> None:
        self._config = config
        parallel = config.parallel_config
        self.rank = rank_of(config)
        self._tp = parallel.tensor_parallel_size
        self._cp = (parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size)
        self.layers: dict[int, list[LayerShare]] = {}
        self._views: dict[tuple[str, int], list[View]] = {}  # By layer name and shard.
        # The address ranges of the blocks in use. A storage may reserve far more addresses.
        self.spans: list[Span] = []
        if cache_config is None:  # The connector was built without one, so no specs are known.
            self._block_count = config.cache_config.num_gpu_blocks
            groups = {0: dict.fromkeys(caches)}
        else:
            self._block_count = cache_config.num_blocks
            groups = {  # vLLM rebuilds the other groups after a hit.
                number: versions.layer_specs(cache_config.kv_cache_groups[number])
                for number in cache_config.prefix_cacheable_group_ids
            }
        for number, specs in groups.items():
            self.layers[number] = []
            seen = set()
            for name, spec in specs.items():
                if name not in caches:
                    raise Unsupported(f"vLLM gave the connector no tensor for {name}")
                tensors = self._by_block(name, caches[name], spec)
                start = tensors[0].data_ptr()
                if start not in seen:  # Otherwise this layer shares an earlier layer's KV.
                    seen.add(start)
                    self.spans += [span for tensor in tensors for span in _spans(tensor)]
                    self.layers[number].append(self._divide(name, tensors, spec))

    def paged(self, group: int, block_format: BlockFormat, *, to_write: bool) -> Paged | None:
        """The parts that this rank reads, or those that it writes; None if there are none."""
        held = {(share.layer.name, shard) for share in self.layers[group] for shard in share.shards}
        parts = {
            layer_shard: part[:3]
            for layer_shard, part in block_format.parts.items()
            if layer_shard in held and (not to_write or part.writer == self.rank)
        }
        share = Share([*parts.values()], len(block_format.parts), block_format.payload_bytes)
        views = [view for layer_shard in parts for view in self._views[layer_shard]]
        return Paged(views, share) if parts else None

    def _by_block(self, name: str, cache: Any, spec: Any) -> list[Any]:
        """A layer's cache, as tensors shaped [engine blocks, kernel blocks in each, ...]."""
        # vllm-ascend gives K and V apart: as a tuple, or stacked on a first axis of two.
        if not isinstance(cache, tuple | list):
            cache = cache.unbind() if len(cache) == 2 and self._block_count > 2 else [cache]
        given = [tensor for tensor in cache if tensor is not None and tensor.numel()]
        tensors = []
        for tensor in given:
            count = self._block_count or len(tensor)
            split = len(tensor) // count
            if spec is not None:  # A tensor may have room for more blocks than are in use.
                split = min(split, spec.page_size_bytes // sum(t[0].nbytes for t in given))
            if not split:
                raise Unsupported(f"the tensor of {name} does not have blocks on its first axis")
            tensors.append(tensor[: count * split].unflatten(0, (count, split)))
        page_bytes = sum(tensor[0].nbytes for tensor in tensors)
        least = getattr(spec, "real_page_size_bytes", 1)
        if page_bytes < least or (spec is not None and page_bytes > spec.page_size_bytes):
            raise Unsupported(f"the tensor of {name} does not have the page size of its spec")
        module = self._config.compilation_config.static_forward_context.get(name)
        if spec is not None and _spreads_into_padding(module, tensors):
            return [_with_padding(tensors[0], spec.page_size_bytes)]
        return tensors

    def _divide(self, name: str, tensors: list[Any], spec: Any) -> LayerShare:
        """Splits a layer into shards, and records the views of those that this rank holds."""
        shard_count, shards, parallel_shape = self._shards(name, tensors, spec)
        for kv_head, shard in enumerate(shards):
            held = [tensors[0][:, :, kv_head]] if len(shards) > 1 else tensors
            self._views[name, shard] = [View.of(tensor) for tensor in held]
        # Axes of size one are left out, so that a lone head matches one head of several.
        shapes = [(str(_dtype_of(t, spec)), *(n for n in t.shape[1:] if n != 1)) for t in held]
        packing = repr((shapes, parallel_shape, int(getattr(spec, "kv_quant_mode", 0))))
        part_bytes = sum(tensor[0].nbytes for tensor in held)
        module = self._config.compilation_config.static_forward_context.get(name)
        if getattr(spec, "non_causal", False) or "PrefixLM" in type(module).__name__:
            raise Unsupported(f"the KV of {name} depends on later tokens")
        backend = module.get_attn_backend().__name__ if module is not None else "unknown"
        encoding = encoding_of(self._config, spec, module, tensors)
        return LayerShare(Layer(name, shard_count, part_bytes, packing, backend, encoding), shards)

    def _shards(self, name: str, tensors: list[Any], spec: Any) -> tuple[int, range, object]:
        """How many shards a layer has, which are here, and any parallel shape that they need."""
        if self._cp == (1, 1):
            if self._is_replicated(spec):
                return 1, range(1), None
            if _has_plain_heads(tensors, spec):
                here = spec.num_kv_heads
                total = here * self._tp if here > 1 else self._distinct_heads(name, spec)
                first = self.rank % self._tp * total // self._tp
                return total, range(first, first + here), None
        # Any other page is opaque: each rank stores its own, for engines of the same shape.
        stage_size = self._tp * self._cp[0]
        own = self.rank % stage_size
        interleave = self._config.parallel_config.cp_kv_cache_interleave_size
        return stage_size, range(own, own + 1), (self._tp, *self._cp, interleave)

    def _is_replicated(self, spec: Any) -> bool:
        if isinstance(spec, MambaSpec):
            return bool(spec.tp_replicated)
        limit = getattr(spec, "max_tp_shards", None)
        is_mla = isinstance(spec, MLAAttentionSpec) and self._config.model_config.use_mla
        return limit == 1 or (limit is None and is_mla)

    def _distinct_heads(self, name: str, spec: Any) -> int:
        """The number of different KV heads, where each rank has one. Too many is only wasteful."""
        model = self._config.model_config
        total = spec.max_tp_shards or model.get_total_num_kv_heads()
        settings = model.hf_text_config.to_dict()
        counts = {repr(v) for key, v in settings.items() if v and _HEAD_COUNT.search(key)}
        number = re.search(r"\d+", name)
        is_draft = self._config.speculative_config is not None and (
            "draft" in name or not number or int(number[0]) >= model.get_total_num_hidden_layers()
        )
        is_known = spec.max_tp_shards or (counts <= {repr(total)} and not is_draft)
        return int(total if is_known and total and self._tp % total == 0 else self._tp)


# Model settings that can give some layers another number of KV heads.
_HEAD_COUNT = re.compile(r"(kv|key_value)_heads?$|block_configs|per_layer_config|_other_setting")


def _dtype_of(tensor: Any, spec: Any) -> Any:
    """vLLM gives a page of Mamba states as int8, or as uint8 from an extensible cache.

    The bytes are the same, and the layer's encoding has the states' own dtypes.
    """
    is_raw = isinstance(spec, MambaSpec) and tensor.dtype not in spec.dtypes
    return torch.int8 if is_raw and tensor.dtype == torch.uint8 else tensor.dtype


def _spans(tensor: Any) -> list[Span]:
    """The tensor's memory, as a span for each run of blocks.

    Where heads are the outer axis, each head's blocks may be followed by unmapped addresses.
    """
    for axis in range(1, tensor.ndim):
        if tensor.shape[axis] > 1 and tensor.stride(axis) > tensor.stride(0):
            return [span for inner in tensor.unbind(axis) for span in _spans(inner)]
    return [View.of(tensor).span()]


def _spreads_into_padding(module: Any, tensors: list[Any]) -> bool:
    """Whether the layer's kernels use bytes of a page that the connector's tensor leaves out.

    vLLM may cut a padded page into kernel blocks for the layer alone, and give each a share of the
    padding. The last ones then lie beyond the unpadded page, which is all that the tensor shows.
    """
    own, (given, *others) = getattr(module, "kv_cache", None), tensors
    if others or given.shape[1] > 1 or not isinstance(own, torch.Tensor) or not own.numel():
        return False
    stride_bytes = own.stride(0) * own.element_size()
    return bool(own[0].nbytes < stride_bytes < given.stride(0) * given.element_size())


def _with_padding(tensor: Any, page_bytes: int) -> Any:
    """The same blocks, each as a whole page of bytes."""
    raw = tensor.view(torch.uint8)
    return raw.as_strided((len(raw), 1, page_bytes), (raw.stride(0), page_bytes, 1))


def _has_plain_heads(tensors: list[Any], spec: Any) -> bool:
    """Whether the layer is one tensor with an axis of KV heads, so it can be split by head."""
    return (
        isinstance(spec, AttentionSpec)
        and not isinstance(spec, MLAAttentionSpec)
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
        and len(tensors) == 1
        and tensors[0].ndim == 5
        and tensors[0].shape[2] == spec.num_kv_heads
        and tensors[0].shape[1] * tensors[0].shape[3] == spec.num_states
    )
