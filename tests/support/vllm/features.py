"""What the vLLM under test has, of the things that only some supported versions have."""

import importlib.util

from vllm.config import CacheConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector import utils
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

# Up to 0.33.
HAS_V1_RUNNER = bool(importlib.util.find_spec("vllm.v1.worker.kv_connector_model_runner_mixin"))

# From 0.33.
HAS_LOOKAHEAD_HASHES = hasattr(VllmConfig, "num_hash_lookahead_tokens")
HAS_SLEEP_HOOKS = hasattr(KVConnectorBase_V1, "unregister_kv_caches")

# From 0.34.
HAS_EXTENSIBLE_CACHE = hasattr(CacheConfig, "enable_extensible_kv_cache")
HAS_LOOKAHEAD_FOR_CONNECTORS = hasattr(KVConnectorBase_V1, "supports_lookahead_block_hashes")

# From 0.35. With layer configs, a layer names its manager. Before, the class of its spec does.
HAS_LAYER_CONFIGS = hasattr(SingleTypeKVCacheManager, "layer_config")
HAS_CACHE_READY_HOOK = hasattr(KVConnectorBase_V1, "on_kv_cache_ready")
HAS_POSITION_SHIFTS = hasattr(utils, "MROPE_POSITION_DELTA_KEY")
HAS_TRANSFER_POLLING = hasattr(KVConnectorBase_V1, "supports_transfer_polling")
