"""Adds kvpool to vllm-ascend's `backend_map`.

Reason: vllm-ascend has no way to register a backend, only a table that it reads when it needs one.

Retired by: a registration function or an entry point for AscendStoreConnector's backends.
"""

import importlib
import importlib.util

ASCEND_BACKENDS = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend"


def add_ascend_backend() -> None:
    if importlib.util.find_spec("vllm_ascend") is not None:
        backends = importlib.import_module(ASCEND_BACKENDS).backend_map
        backends["kvpool"] = {"name": "KVPoolBackend", "path": "kvpool_client.ascend"}
