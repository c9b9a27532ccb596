"""Adds kvpool to vllm-ascend's `backend_map`, and finds the object that constructs the backend.

Reason: vllm-ascend has no way to register a backend, only a table that it reads when it needs one.
It tells a backend neither of the model's cache groups nor of a weight update.

Retired by: a registration function or an entry point for AscendStoreConnector's backends, a reset
for every backend, and a recompute after every failed get.
"""

import importlib
import importlib.util
from typing import Any

from kvpool_client._common.system.patching import callers

ASCEND_BACKENDS = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend"


def add_ascend_backend() -> None:
    if importlib.util.find_spec("vllm_ascend") is not None:
        backends = importlib.import_module(ASCEND_BACKENDS).backend_map
        backends["kvpool"] = {"name": "KVPoolBackend", "path": "kvpool_client.ascend"}


def find_backend_owner() -> Any:
    """The worker or scheduler of AscendStoreConnector that is constructing a backend, or None."""
    attributes = {"kv_cache_config", "load_async", "use_layerwise"}
    return next((caller for caller in callers() if attributes <= vars(caller).keys()), None)
