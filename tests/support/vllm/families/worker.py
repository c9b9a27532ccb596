"""A simulated rank for any blueprint, with the tensors and kernel blocks that a GPU rank has."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.worker import utils

from kvpool_client._vllm_compat.versions import layer_specs
from support.vllm import features, sim_worker
from support.vllm.families import layers


class FamilyWorker(sim_worker.Worker):
    """Has the layers of a blueprint in place of hand-written ones."""

    def __init__(self, config, blueprint, rank):
        shape = sim_worker.Shape(layers=(), tp=config.parallel_config.tensor_parallel_size)
        super().__init__(config, shape, rank)
        self.blueprint = blueprint
        self.model = self.model_runner = torch.nn.LayerNorm(config.model_config.get_hidden_size())
        self._modules = config.compilation_config.static_forward_context
        self._modules |= {name: _module_with(each) for name, each in blueprint.backends.items()}

    def get_kv_cache_spec(self):
        return dict(self.blueprint.layers)

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return self.blueprint.layouts

    def initialize_from_config(self, cache_configs):
        self.cache_config = cache_configs[self.rank]
        self._attention_groups = [
            [
                utils.AttentionGroup(self._modules[name].get_attn_backend(), [name], spec, number)
                for name, spec in layer_specs(group).items()
            ]
            for number, group in enumerate(self.cache_config.kv_cache_groups)
        ]
        sizes = utils.prepare_kernel_block_sizes(self.cache_config, self._attention_groups)
        self._kernel_block_sizes = sizes
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        if features.HAS_EXTENSIBLE_CACHE and self.config.cache_config.enable_extensible_kv_cache:
            cache = sim_worker.ExtensibleCache(self.config, self.cache_config, layout, sizes)
            self.extensible = cache
        else:
            caches = utils.allocate_kv_cache(self.cache_config, torch.device("cpu"), layout, sizes)
            self._connect(self.cache_config, caches)

    def _connect(self, cache_config, caches):
        self.layers, self.groups = {}, {}
        for number, attention_groups in enumerate(self._attention_groups):
            for attention_group in attention_groups:
                (name,) = attention_group.layer_names
                bound, apart = self._bind(attention_group, caches[name])
                self._modules[name].kv_cache = bound
                self.groups[name] = number
                self.layers[name] = self._make_layer(name, attention_group, bound, apart)
                self.layers[name].first_shard = self._first_shard(attention_group.kv_cache_spec)
        super()._connect(cache_config, caches)

    def _bind(self, group, cache):
        """A layer's kernels may see smaller blocks than the tensor that the connector gets has."""
        spec, size = group.kv_cache_spec, self._kernel_block_sizes[group.kv_cache_group_id]
        if isinstance(spec, AttentionSpec):
            size = utils.select_common_block_size(size, [group.backend], [spec])
        if size != spec.block_size:
            group.kernel_block_size = size
            cache = group.map_kv_cache_to_kernel_blocks(cache)
        return cache, group.kernel_block_stride or spec.block_size // size

    def _make_layer(self, name, attention_group, *cache):
        spec, number = attention_group.kv_cache_spec, attention_group.kv_cache_group_id
        group = self.cache_config.kv_cache_groups[number]
        # Before vLLM 0.35, the spec has its manager's parameters.
        policy = group.manager_config.params if features.HAS_LAYER_CONFIGS else spec
        is_restored = number in self.cache_config.prefix_cacheable_group_ids
        if isinstance(spec, MambaSpec):
            layer = layers.Recurrent(name, spec, *cache)
            layer.manager = lambda: self._managers()[number]
        elif not is_restored and not hasattr(policy, "sliding_window"):
            layer = layers.Ring(name, spec, *cache)
            ratios = [each.tokens_per_state for each in self.blueprint.specs.values()]
            layer.tokens_per_compressed_state = max(ratios)
        elif hasattr(policy, "rswa_window"):
            layer = layers.ReferenceWindowAttention(name, spec, *cache)
            layer.window = policy.rswa_window
        else:
            kind = (
                layers.LastWindowAttention if hasattr(policy, "tail_tokens") else layers.Attention
            )
            layer = kind(name, spec, *cache)
            layer.window, layer.is_restored = getattr(policy, "sliding_window", None), is_restored
            is_draft = name in self.blueprint.draft_layers
            layer.reads_next_token = is_draft and self.config.speculative_config.method == "mtp"
        return layer

    def _first_shard(self, spec):
        """Ranks split a Mamba state, and the KV heads if there are several. MLA has one."""
        if isinstance(spec, MambaSpec):
            return self.rank
        model = self.config.model_config
        return 0 if model.use_mla else self.rank * model.get_total_num_kv_heads() // self.shape.tp

    def _managers(self):
        return self.config.sim.scheduler.kv_cache_manager.coordinator.single_type_managers

    def execute(self, output, spans):
        """The forward pass comes first, so a load that starts in this step is not there yet."""
        self._zero_and_copy(output)
        scheduler = self.config.sim.scheduler
        for request_id, span in spans.items():
            request = scheduler.requests[request_id]
            first = request.replay_start
            replayed = range(first, first + scheduler.prefix_replay_tokens if first else 0)
            step = layers.Step(
                request_id,
                np.array(span.prefixes),
                span.start,
                span.end,
                span.good_end,
                request.num_prompt_tokens,
                replayed,
            )
            tables = [np.array(table, int) for table in span.tables]
            for name, layer in self.layers.items():
                if not layer.forward(step, tables[self.groups[name]]):
                    self.wrong.append((request_id, name))
        return super().execute(output, {})

    def _zero_and_copy(self, output):
        """Carries out the scheduler's orders, over whole pages."""
        count = self.cache_config.num_blocks
        zeroed, copies = output.new_block_ids_to_zero, output.kv_cache_block_copies
        for name, cache in self.caches.items() if zeroed else ():
            if isinstance(self.layers[name].spec, AttentionSpec):
                cache.view(torch.uint8).unflatten(0, (count, -1)).numpy()[zeroed] = 0
        if copies:
            utils.copy_kv_cache_blocks_inplace(self.caches.values(), count, copies)


def _module_with(backend):
    """Stands in for a layer's module, which stayed in the process that built the blueprint."""
    sizes = staticmethod(lambda *spec_and_layers: backend.kernel_block_sizes)
    members = {
        "get_name": staticmethod(lambda: backend.name),
        "get_supported_kernel_block_sizes": sizes,
        "get_supported_kernel_block_sizes_for_layers": sizes,
    }
    backend_class = type(backend.name, (), members)
    return SimpleNamespace(get_attn_backend=lambda: backend_class, impl=SimpleNamespace())
