"""vLLM's plugin entry points. They import the connectors only for an engine that uses one."""

import functools
import importlib.util
import logging
from typing import Any

SUPPORTED_VLLM = ("0.32", "0.35")
ASCEND_BACKENDS = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend"
_EC_CONNECTOR = "KVPoolECConnector"


def register() -> None:
    from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KVPoolConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KVPoolConnector", "kvpool_client.vllm", "KVPoolConnector"
        )
    if _EC_CONNECTOR not in ECConnectorFactory._registry:
        ECConnectorFactory.register_connector(_EC_CONNECTOR, "kvpool_client.vllm", _EC_CONNECTOR)
        _import_with_ec_config()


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


def _import_with_ec_config() -> None:
    """The front end must mark clients' UUIDs. It imports any KV connector, but no EC connector."""
    from vllm.config import VllmConfig

    post_init = VllmConfig.__post_init__

    @functools.wraps(post_init)
    def importing(config: Any) -> None:
        post_init(config)
        if (transfer := config.ec_transfer_config) and transfer.ec_connector == _EC_CONNECTOR:
            importlib.import_module("kvpool_client.vllm")

    VllmConfig.__post_init__ = importing
