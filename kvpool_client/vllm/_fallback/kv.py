"""The fallback for KVPoolConnector."""

from typing import Any

from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig
from kvpool_client.vllm._fallback.choice import Choice, choose, import_real, log_choice
from kvpool_client.vllm._fallback.classes import connector_class

_NAME = "KVPoolConnector"


class _InactiveKVHooks:
    """The hooks of a KV connector that loads nothing and saves nothing.

    vLLM calls the class methods with no instance, so each of them makes the choice itself.
    """

    requires_kv_delivery = False

    def __new__(
        cls, vllm_config: VllmConfig, role: Any, kv_cache_config: Any = None, **kwargs: Any
    ) -> Any:
        choice = _choose(vllm_config.kv_transfer_config)
        if role.name == "SCHEDULER":
            log_choice(_NAME, choice)
        if choice.real:
            return choice.real(vllm_config, role, kv_cache_config, **kwargs)
        return object.__new__(cls)

    @classmethod
    def _answering(cls, transfer_config: Any) -> Any:
        """The real class if this engine gets it, or else vLLM's defaults."""
        return _choose(transfer_config).real or super()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> Any:
        owner = cls._answering(vllm_config.kv_transfer_config)
        return owner.get_required_kvcache_layout(vllm_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return cls._answering(kv_transfer_config).kv_cache_access(kv_transfer_config)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True  # With the pool or without it.

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True  # With the pool or without it.

    @classmethod
    def build_prom_metrics(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        owner = cls._answering(vllm_config.kv_transfer_config)
        return owner.build_prom_metrics(vllm_config, *args, **kwargs)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Any:
        """There is no config to choose by, but only the real connector reports any data."""
        real = import_real(_NAME).real
        return real.build_kv_connector_stats(data) if real else None

    def get_num_new_matched_tokens(self, *args: Any, **kwargs: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *args: Any, **kwargs: Any) -> Any:
        return _METADATA()

    def request_finished_all_groups(self, *args: Any, **kwargs: Any) -> tuple[bool, None]:
        return False, None


def _choose(transfer_config: Any) -> Choice:
    return choose(_NAME, transfer_config.kv_connector_extra_config)


_BASES, _METADATA = versions.kv_connector_types()
FALLBACK = connector_class(_NAME, _InactiveKVHooks, _BASES)
