"""The fallback for KVPoolECConnector."""

from typing import Any

from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import Request, VllmConfig
from kvpool_client.vllm._fallback.choice import choose, log_choice
from kvpool_client.vllm._fallback.classes import connector_class

_NAME = "KVPoolECConnector"
_OPT_IN = (
    "To try it anyway, set KVPOOL_TRY_UNTESTED_VLLM=true. An extra config is not enough for "
    "this connector, since kvpool's plugin must see the setting to mark clients' UUIDs."
)


class _InactiveEncoderHooks:
    """The hooks of an encoder-cache connector that loads nothing and saves nothing."""

    def __new__(cls, vllm_config: VllmConfig, role: Any, *args: Any, **kwargs: Any) -> Any:
        choice = choose(_NAME, {}, _OPT_IN)
        if role.name == "SCHEDULER":
            log_choice(_NAME, choice)
        if choice.real:
            return choice.real(vllm_config, role, *args, **kwargs)
        return object.__new__(cls)

    def has_cache_item(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def has_caches(self, request: Request) -> list[bool]:
        """The first versions that had this kind of connector ask about a whole request."""
        return [False] * len(request.mm_features)

    def build_connector_meta(self, *args: Any, **kwargs: Any) -> Any:
        return _METADATA()


_BASES, _METADATA = versions.encoder_connector_types()
FALLBACK = connector_class(_NAME, _InactiveEncoderHooks, _BASES)
