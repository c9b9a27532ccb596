"""A rank with vLLM's real cache specs, tensors and connector glue, and a made-up model.

The model's KV is a function of the weights, the prefix, the layer and the head, and each forward
pass checks all the KV that it would attend to. So any wrong byte that an engine uses shows.

From vLLM 0.34 on, the cache is the real ExtensibleKVCache, as it is by default on a GPU.
"""

import copy
import pickle
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

from support.vllm import features
from support.vllm.noise import bytes_for

torch.set_num_threads(1)  # The tensors are tiny.

BLOCK, HEAD_SIZE, WINDOW, HIDDEN = 16, 32, 48, 256
# Of an extensible cache, reserved and never committed. In any layer they exceed a 2 MiB granule.
SPARE_BLOCKS = 4096

if features.HAS_EXTENSIBLE_CACHE:
    from support.vllm.extensible_cache import ExtensibleCache


@dataclass
class Shape:
    layers: tuple = ("full",) * 4  # Or "window", "chunked", "mla", "indexer", "mamba".
    kv_heads: int = 2
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    layout: str = "LBHNC"
    kernel_block: int | None = None
    weights: float = 1.0
    states: tuple | None = None  # The shape and dtype of each state of a Mamba layer.
    device: str = "cpu"  # What the rank says that it runs on. Its tensors are on the CPU anyway.
    backend: str | None = None  # The class name of the attention backend.
    impl: dict | None = None  # The attributes of that backend's implementation.


@dataclass
class Span:
    """The tokens of one request that a step computes."""

    prefixes: list  # A number for each token, which stands for everything up to it.
    start: int
    end: int
    tables: tuple
    good_end: int = 0  # Tokens from here on are wrong drafts.


class Worker:
    def __init__(self, config, shape, rank):
        self.config, self.shape, self.rank = copy.copy(config), shape, rank
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank += rank
        self.model = self.model_runner = torch.nn.LayerNorm(HIDDEN)
        self.set_weights(shape.weights)
        self.tp_rank, stage = rank % shape.tp, rank // shape.tp
        self.kinds = {
            f"model.layers.{i}.attn": kind
            for i, kind in enumerate(shape.layers)
            if i * shape.pp // len(shape.layers) == stage
        }
        self.wrong, self.dumped = [], []
        self.extensible, self.has_cache_memory = None, True
        self.config.device_config = copy.copy(config.device_config)
        self.config.device_config.device_type = shape.device
        if shape.backend:
            layer = SimpleNamespace(
                get_attn_backend=lambda: type(shape.backend, (), {}),
                impl=SimpleNamespace(**shape.impl or {}),
            )
            config.compilation_config.static_forward_context |= dict.fromkeys(self.kinds, layer)

    def get_model(self):
        return self.model

    def set_weights(self, value):
        self.model.weight.data.fill_(value)

    def _succeed(self, *arguments):
        return True

    reload_weights = has_incomplete_weight_update = add_lora = remove_lora = _succeed

    def get_kv_cache_spec(self):
        return {name: self._spec(kind) for name, kind in self.kinds.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return [self.shape.layout]

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, cache_configs):
        cache_config = self.cache_config = cache_configs[self.rank]
        groups = cache_config.kv_cache_groups
        self.groups = {name: i for i, group in enumerate(groups) for name in group.layer_names}
        kernel_blocks = self.shape.kernel_block and [self.shape.kernel_block] * len(groups)
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        if features.HAS_EXTENSIBLE_CACHE and self.config.cache_config.enable_extensible_kv_cache:
            self.extensible = ExtensibleCache(self.config, cache_config, layout, kernel_blocks)
        else:
            cpu = torch.device("cpu")
            self._connect(cache_config, allocate_kv_cache(cache_config, cpu, layout, kernel_blocks))

    def compile_or_warm_up_model(self):
        if not self.extensible:
            return CompilationTimes(0, 0)
        return CompilationTimes(0, 0, self.cache_config.num_blocks - SPARE_BLOCKS)

    def extend_kv_cache(self, block_count):
        self._connect(*self.extensible.extend(block_count))

    def notify_kv_cache_ready(self):
        self.connector.on_kv_cache_ready()

    def _connect(self, cache_config, caches):
        self.cache_config, self.caches = cache_config, caches
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, cache_config
        )
        wait_for_save = self.connector.wait_for_save
        self.connector.wait_for_save = lambda: self.dumped.extend(filter(None, [wait_for_save()]))
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        self.glue = ActiveKVConnector(self.config, self.caches)
        kv_transfer_state._KV_CONNECTOR_AGENT = None

    def sleep(self, level):
        self._release_cache()

    def discard(self, tags):
        if "kv_cache" in tags:
            self._release_cache()

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            if self.extensible:
                self.extensible.recommit()
            self.has_cache_memory = True
            if features.HAS_SLEEP_HOOKS:
                self.connector.restore_kv_caches()

    def _release_cache(self):
        if features.HAS_SLEEP_HOOKS:
            self.connector.unregister_kv_caches()
        if self.extensible:
            self.extensible.release()
        else:
            for cache in self.caches.values():
                cache.zero_()
        self.has_cache_memory = False

    def shutdown(self):
        if hasattr(self, "connector"):
            self.connector.shutdown()
        if self.extensible:
            self.extensible.release()

    def execute(self, output, spans):
        output = copy.copy(output)
        output.kv_connector_metadata = pickle.loads(pickle.dumps(output.kv_connector_metadata))
        self.glue.pre_forward(output)
        for request_id, span in spans.items():
            for name, kind in self.kinds.items():
                forward = self._recur if kind == "mamba" else self._attend
                if not forward(name, kind, span, np.array(span.tables[self.groups[name]])):
                    self.wrong.append((request_id, name))
        result = SimpleNamespace(
            kv_connector_output=self.glue.post_forward(output.finished_req_ids)
        )
        if features.HAS_TRANSFER_POLLING and (take := self.glue.transfer_results_taker()):
            take(result)
        return pickle.loads(pickle.dumps(result.kv_connector_output))

    def _values(self, name, prefixes, shards, width):
        """[tokens, shards, width] bytes."""
        seed = zlib.crc32(f"{name} {self.model.weight[0].item()}".encode())
        return bytes_for(np.array(prefixes)[:, None] + seed + 977 * np.array(shards), width)

    def _attend(self, name, kind, span, table):
        shape, cache = self.shape, self.caches[name].view(torch.uint8).numpy()
        heads = cache.shape[1]
        first_head = 0 if kind in ("mla", "indexer") else self.tp_rank * shape.kv_heads // shape.tp
        first = {"window": span.start - WINDOW + 1, "chunked": span.start // WINDOW * WINDOW}
        positions = np.arange(max(0, first.get(kind, 0)), span.end)
        positions = positions[positions % shape.dcp == self.tp_rank % shape.dcp]
        if not len(positions):
            return True
        block, local = self.config.cache_config.block_size, positions // shape.dcp
        rows, columns = np.divmod(table[local // block] * block + local % block, cache.shape[2])
        prefixes = np.where(positions < span.good_end, np.array(span.prefixes)[positions], 0)
        values = self._values(name, prefixes, range(first_head, first_head + heads), cache.shape[3])
        new = positions >= span.start
        cache[rows[new], :, columns[new]] = values[new]
        return np.array_equal(cache[rows, :, columns], values)

    def _recur(self, name, kind, span, table):
        cache = self.caches[name].view(torch.uint8).flatten(1).numpy()
        ends = [span.prefixes[span.start - 1], span.prefixes[span.end - 1]]
        before, after = self._values(name, ends, [self.tp_rank], cache.shape[1])[:, 0]
        is_right = not span.start or np.array_equal(cache[table[(span.start - 1) // BLOCK]], before)
        cache[table[(span.end - 1) // BLOCK]] = after
        return is_right

    def _spec(self, kind):
        config, shape = self.config, self.shape
        dtype = config.model_config.dtype
        if config.cache_config.cache_dtype != "auto":
            dtype = torch.uint8
        common = {"block_size": config.cache_config.block_size, "dtype": dtype}
        common["kv_quant_mode"] = specs.get_kv_quant_mode(config.cache_config.cache_dtype)
        heads = 1 if "mla" in shape.layers else max(1, shape.kv_heads // shape.tp)
        plain = {**common, "num_kv_heads": heads, "head_size": HEAD_SIZE}
        mla = {**common, "num_kv_heads": 1, "head_size": 2 * HEAD_SIZE, "max_tp_shards": 1}
        indexer = {**mla, "dtype": torch.uint8, "kv_quant_mode": specs.KVQuantMode.NONE}
        shapes, dtypes = zip(*shape.states or [((heads, BLOCK, 2 * HEAD_SIZE), dtype)], strict=True)
        state = {"block_size": BLOCK, "shapes": shapes, "dtypes": dtypes}
        caching = config.cache_config.enable_prefix_caching
        if not features.HAS_LAYER_CONFIGS:
            return {
                "full": specs.FullAttentionSpec(**plain),
                "window": specs.SlidingWindowSpec(**plain, sliding_window=WINDOW),
                "chunked": specs.ChunkedLocalAttentionSpec(**plain, attention_chunk_size=WINDOW),
                "mla": specs.MLAAttentionSpec(**mla),
                "indexer": specs.MLAAttentionSpec(**indexer),
                "mamba": specs.MambaSpec(**state, mamba_cache_mode="align" if caching else "none"),
            }[kind]
        plain = specs.AttentionSpec(**plain)
        manager, spec, parameters = {
            "full": (managers.FullAttentionManager, plain, {}),
            "window": (managers.SlidingWindowManager, plain, {"sliding_window": WINDOW}),
            "chunked": (
                managers.ChunkedLocalAttentionManager,
                plain,
                {"attention_chunk_size": WINDOW},
            ),
            "mla": (managers.FullAttentionManager, specs.MLAAttentionSpec(**mla), {}),
            "indexer": (managers.FullAttentionManager, specs.MLAAttentionSpec(**indexer), {}),
            "mamba": (
                managers.MambaManager,
                specs.MambaSpec(**state),
                {"enable_prefix_caching": caching},
            ),
        }[kind]
        return manager.layer_config(spec, **parameters)
