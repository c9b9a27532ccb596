"""SGLang's real device pools, host pools and cache controller, for engines that need a GPU.

The ranks of an engine are all in this process. Each has a stand-in for the scheduler, with a model
that computes nothing. So the tests write the host pools themselves, and check every byte.
"""

import json
import random
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from support.sglang import on_cpu  # noqa: F401

# isort: split
from safetensors.torch import save_file
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.hf_transformers.config import get_config
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.host_pool_config import prepare_host_pool_config
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.server_args import ServerArgs

LAYERS, HEAD_DIM, WINDOW_PAGES, DEVICE_PAGES = 3, 8, 2, 160
EXTRA_CONFIG = {
    "backend_name": "kvpool",
    "module_path": "kvpool_client.sglang",
    "class_name": "KVPoolStorage",
    "hicache_storage_pass_prefix_keys": True,
}


def write_model(folder, kv_heads=4, seed=0, **config):
    """Writes the config of a small Llama, and one tensor of weights."""
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 8 * HEAD_DIM,
        "intermediate_size": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": LAYERS,
        "vocab_size": 1000,
        "max_position_embeddings": 16384,
        **config,
    }
    (folder / "config.json").write_text(json.dumps(config))
    weight = torch.randn(8 * HEAD_DIM, generator=torch.Generator().manual_seed(seed))
    save_file({"norm.weight": weight}, folder / "model.safetensors")
    return folder


def prompt(engine, pages, seed=0):
    """Prompts with one seed have a common start."""
    rng = random.Random(seed)
    return array("q", (rng.randrange(1000) for _ in range(pages * engine.page)))


class Engine:
    """The ranks of one engine. `kind` is "mha", "asymmetric", "mla" or "dsa".

    `side` adds a pool of "mamba" states, "swa" pages or an MHA "draft". `flags` are SGLang's, and
    `settings` go in the extra config.
    """

    def __init__(self, model, master, kind="mha", tp=1, pp=1, side=None, flags=None, **settings):
        extra_config = {**EXTRA_CONFIG, "master": master, "lookup_timeout_s": 10, "timeout_s": 10}
        extra_config = {k: v for k, v in (extra_config | settings).items() if v is not None}
        self.page = 64 if kind == "dsa" else 4
        get_config.cache_clear()  # An engine has a process of its own, and reads the file anew.
        arguments = ServerArgs(model_path=str(model), device="cpu", page_size=self.page)
        arguments.resolve_once()
        runtime_context.publish(arguments, role="scheduler")
        runtime_context.get_context().override(
            "test",
            hicache_ratio=2,
            hicache_io_backend="direct",
            hicache_storage_backend_extra_config=json.dumps(extra_config),
            **{"hicache_mem_layout": "page_first", **(flags or {})},
        )
        model_config = ModelConfig.from_server_args(arguments)
        self.ranks = []
        try:
            for stage in range(pp):
                for number in range(tp):
                    with _as_rank(number, tp, stage, pp):
                        self.ranks.append(Rank(model_config, kind, side, self.page))
        except BaseException:
            close(self.ranks)
            raise

    def keys(self, tokens):
        return get_storage_hash_str(RadixKey(tokens), None, page_size=self.page)

    def save(self, tokens, contents, first_page=0):
        """Has each rank back up the prompt from `first_page` on, as one node of its tree."""
        for rank in self.ranks:
            rank.save(self.keys(tokens), contents, first_page)

    def load(self, tokens, contents):
        """Prefetches on every rank, checks every byte, and returns the pages that all have."""
        operations = [rank.look_up(tokens) for rank in self.ranks]
        pages = min(operation.storage_hit_count for operation in operations) // self.page
        loaded = [
            rank.load(operation, pages, contents) if pages else 0
            for rank, operation in zip(self.ranks, operations, strict=True)
        ]
        return min(loaded)


def close(ranks):
    """All at once, because a controller's threads take up to a second to stop."""
    with ThreadPoolExecutor(64) as threads:
        list(threads.map(lambda rank: rank.controller.detach_storage_backend(), ranks))


def _as_rank(number, tp, stage, pp):
    sizes = dict.fromkeys(("tp_size", "attn_tp_size", "moe_tp_size"), tp)
    numbers = dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_tp_rank"), number)
    group = SimpleNamespace(cpu_group=None, world_size=tp)
    others = {"pp_rank": stage, "pp_size": pp, "attn_dp_rank": 0, "attn_cp_rank": 0}
    return runtime_context.get_parallel().override(**sizes, **numbers, **others, tp_group=group)


class Tree:
    """Stands in for the radix cache, which makes the controller."""

    def __init__(self, page, allocator, group):
        self.tree_core, self.page_size = None, page
        text = runtime_context.get_memory().hicache_storage_backend_extra_config
        self.controller = HybridCacheController(
            allocator,
            group,
            page,
            None,
            threading.Event(),
            io_backend="direct",
            storage_backend="dynamic",
            prefetch_threshold=page,
            model_name="model",
            storage_backend_extra_config=HybridCacheController.parse_storage_backend_extra_config(
                text
            )[0],
        )

    def attach(self, extra_config):
        self.controller.attach_storage_backend("dynamic", 1, "model", extra_config)

    def on_release(self, req):
        pass


class Rank:
    """Stands in for one rank's scheduler. Its manager of weight updates is SGLang's own."""

    def __init__(self, model_config, kind, side, page):
        parallel = runtime_context.get_parallel()
        self.number, self.tp, self.stage = parallel.tp_rank, parallel.tp_size, parallel.pp_rank
        self.kind, self.side, self.page = kind, side, page
        self.kv_heads = model_config.get_total_num_kv_heads()
        self.model = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(model_config.hidden_size)})
        self.is_idle = True
        updater = SimpleNamespace(
            load_rejection=lambda operation: None,
            update_weights_from_disk=lambda *_, **__: self.on_update() or (True, ""),
            begin_weight_update=lambda: None,
            end_weight_update=lambda **_: None,
        )
        runner = SimpleNamespace(
            model=self.model,
            model_config=model_config,
            device="cpu",
            weight_updater=updater,
            layer_info=SimpleNamespace(
                start_layer=self.stage * LAYERS, end_layer=(self.stage + 1) * LAYERS
            ),
        )
        self.tp_worker = SimpleNamespace(
            model_runner=runner, weight_update_runners=lambda: [("target", runner)]
        )

        device_pool = self._device_pool(kind)
        allocator = PagedTokenToKVPoolAllocator(
            device_pool.size, page, device_pool.dtype, "cpu", device_pool, False
        )
        self.group = self._host_pools(device_pool)
        self.tree_cache = Tree(page, allocator, self.group)
        self.controller = self.tree_cache.controller
        self.backend = self.controller.storage_backend
        self.weight_updater = SchedulerWeightUpdaterManager(
            tp_worker=self.tp_worker,
            draft_worker=None,
            memory_saver_adapter=None,
            flush_cache=self.flush_cache,
            is_fully_idle=lambda **_: True,
            scheduler=self,
        )

    # The scheduler's methods.

    def attach(self, extra_config):
        with _as_rank(self.number, self.tp, 0, 1):
            self.tree_cache.attach(extra_config)

    def flush_cache(self, **_):
        return self.is_idle

    def record_weight_version_change(self, new_version):
        if new_version:
            runtime_context.get_context().override("test", weight_version=new_version)

    def _prefetch_kvcache(self, req):
        pass

    def run_batch(self, batch):
        pass

    def run(self):
        """Has the backend see a step that computes KV."""
        self.run_batch(SimpleNamespace(forward_mode=ForwardMode.DECODE))

    def wait_for_launched_forward(self):
        pass

    def on_update(self):
        """A test replaces this with what an update from disk does."""

    # Pools.

    def _device_pool(self, kind):
        dtype = {"auto": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn}.get(
            runtime_context.get_model().kv_cache_dtype, torch.float8_e5m2
        )
        common = {"size": DEVICE_PAGES * self.page, "page_size": self.page, "dtype": dtype}
        common |= {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}
        if kind == "mla":
            return memory_pool.MLATokenToKVPool(**common, kv_lora_rank=16, qk_rope_head_dim=8)
        if kind == "dsa":
            sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "kv_cache_dim": 24}
            return memory_pool.DSATokenToKVPool(**common, **sizes, index_head_dim=128)
        return memory_pool.MHATokenToKVPool(
            **common,
            head_num=max(1, self.kv_heads // self.tp),
            head_dim=HEAD_DIM,
            v_head_dim=HEAD_DIM // 2 if kind == "asymmetric" else None,
            enable_alt_stream=False,
        )

    def _host_pools(self, device_pool):
        config = prepare_host_pool_config(
            root=device_pool,
            full_layer_mapping={layer: layer for layer in range(LAYERS)},
            transfer_layer_id_max=LAYERS,
            transfer_page_size=self.page,
        )
        group = assembler.build_host_pool_group(config=config)
        if self.side == "mamba":
            states = MambaStateBufferInfo(
                temporal=torch.zeros(2, 16, 3, 5, 7),
                conv=tuple(torch.zeros(2, 16, width, 3, dtype=torch.bfloat16) for width in (6, 9)),
            )
            pool = MambaPoolHost(states, 2, 0, device_capacity=16, layout=group.layout)
        elif self.side:
            pool = assembler.build_kv_host_pool(
                kv_pool=self._device_pool("mha"), page_size=self.page
            )
        if self.side:
            group.add_entry(PoolEntry(self.side, pool, device_pool, lambda layer: layer))
        return group

    # Backups and prefetches, through the controller's own threads.

    def save(self, keys, contents, first_page):
        prefix_keys, keys = keys[:first_page], keys[first_page:]
        transfers = self._side_transfers(keys)
        indices = self._allocate(len(keys), transfers)
        for name, its_keys, its_indices in self._pages(keys, indices, transfers):
            contents.write(self, name, its_keys, its_indices)
        self.controller.write_storage(indices, [], keys, prefix_keys, transfers or None)
        operation = self.controller.ack_backup_queue.get(timeout=60)
        self.group.clear()
        return operation.completed_tokens // self.page

    def look_up(self, tokens):
        transfers = self._side_transfers(["placeholder"] * WINDOW_PAGES)
        handle = CacheRequestHandle("request", 0)
        self.controller.prefetch(handle, RadixKey(tokens), None, [], transfers or None)
        return self.controller.prefetch_hit_queue.get(timeout=60)

    def load(self, operation, page_count, contents):
        keys = operation.hash_value = operation.hash_value[:page_count]
        transfers = operation.pool_transfers or []
        operation.host_indices = self._allocate(page_count, transfers)
        for entry in self.group.entries:
            for buffer in entry.host_pool.get_hybrid_pool_buffer():
                buffer.view(torch.uint8).fill_(0xA5)
        self.controller.prefetch_buffer.put(operation)
        loaded, side_hits = 0, {}
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            loaded = loaded if ack.completed_tokens is None else ack.completed_tokens // self.page
            side_hits = ack.pool_hits or side_hits
        if any(side_hits.get(x.name) != len(x.keys) for x in transfers if not x.indices_from_pool):
            loaded = 0  # SGLang cannot go on from a prefix without its window or state.

        for name, its_keys, indices in self._pages(keys, operation.host_indices, transfers):
            count = loaded if len(its_keys) == page_count else len(its_keys) * bool(loaded)
            contents.check(self, name, its_keys, indices, count)
        self.group.clear()
        return loaded

    def _side_transfers(self, keys):
        transfers = []
        for name in self.group.entry_map.keys() - {"kv"}:
            if count := {"mamba": 1, "swa": WINDOW_PAGES}.get(name):
                policy = PoolHitPolicy.TRAILING_PAGES
                transfers.append(PoolTransfer(name, keys=keys[-count:], hit_policy=policy))
            else:
                transfers.append(PoolTransfer(name, indices_from_pool="kv"))
        return transfers

    def _allocate(self, page_count, transfers):
        """Takes pages in a random order, as a pool that has long been in use would give them."""

        def pages_of(name, count):
            pool = self.group.get_pool(name)
            pages = torch.randperm(pool.size // pool.page_size)[:count]
            return (pages[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()

        for transfer in transfers:
            if not transfer.indices_from_pool:
                transfer.host_indices = pages_of(transfer.name, min(len(transfer.keys), page_count))
        return pages_of("kv", page_count)

    def _pages(self, keys, indices, transfers):
        yield "kv", keys, indices
        for each in transfers:
            is_derived = each.indices_from_pool
            yield (
                (each.name, keys, indices)
                if is_derived
                else (each.name, each.keys, each.host_indices)
            )
