"""vLLM's plugin entry point. It only records names, so that it costs other users nothing."""


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KVPoolConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KVPoolConnector", "kvpool_client.vllm", "KVPoolConnector"
        )
