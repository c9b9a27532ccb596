"""vLLM's plugin entry points. They only record names, so that they cost other users nothing."""

import importlib.util
import logging

SUPPORTED_VLLM = ("0.32", "0.35")
ASCEND_BACKENDS = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KVPoolConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KVPoolConnector", "kvpool_client.vllm", "KVPoolConnector"
        )


def register_ascend_backend() -> None:
    """vllm-ascend has no hook for a backend, only a table that it reads when one is needed."""
    if importlib.util.find_spec("vllm_ascend") is None:
        return
    try:
        backends = importlib.import_module(ASCEND_BACKENDS).backend_map
    except (ImportError, AttributeError) as error:
        logging.getLogger("vllm").warning("kvpool cannot add its vllm-ascend backend: %s", error)
        return
    backends["kvpool"] = {"name": "KVPoolBackend", "path": "kvpool_client.ascend"}
