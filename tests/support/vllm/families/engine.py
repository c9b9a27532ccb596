"""vLLM's real engine core, started from a blueprint."""

import math
from unittest import mock

from vllm.config import KVTransferConfig

from support.vllm import features, sim
from support.vllm.families.worker import FamilyWorker
from support.vllm.sim_worker import SPARE_BLOCKS

_EXTRA_BLOCKS = 64  # For the blocks that saves pin.


class FamilySim(sim.Sim):
    """A simulated engine with a real model's config and cache specs."""

    def __init__(self, folder, transfer, blueprint, **cache_settings):
        config = blueprint.config
        config.kv_transfer_config = KVTransferConfig(**transfer)
        for name, value in cache_settings.items():
            assert hasattr(config.cache_config, name)
            setattr(config.cache_config, name, value)
        blocks = _block_count(blueprint)
        if features.HAS_EXTENSIBLE_CACHE and config.cache_config.enable_extensible_kv_cache:
            blocks += SPARE_BLOCKS
        config.cache_config.num_gpu_blocks_override = blocks
        with (
            mock.patch.object(sim, "make_config", lambda *_: config),
            mock.patch.object(sim, "SimExecutor", _executor_for(blueprint)),
        ):
            super().__init__(folder, transfer)
        self.worker = self.workers[0]


def _executor_for(blueprint):
    class FamilyExecutor(sim.SimExecutor):
        def _init_executor(self):
            self.sim, self._drafts = self.vllm_config.sim, {}
            ranks = range(self.parallel_config.world_size)
            self.workers = [FamilyWorker(self.vllm_config, blueprint, rank) for rank in ranks]

    return FamilyExecutor


def _block_count(blueprint):
    """Enough for the longest request, even if each layer is a cache group of its own."""
    config = blueprint.config
    needs = (
        math.ceil(layer.max_memory_usage_bytes(config) / blueprint.specs[name].page_size_bytes)
        for name, layer in blueprint.layers.items()
    )
    return sum(needs) + _EXTRA_BLOCKS
