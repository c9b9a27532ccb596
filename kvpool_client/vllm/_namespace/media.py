"""A request's multimodal items: their hashes, and which of them may be shared."""

import logging

from kvpool_client._vllm_compat.client_uuids import (
    CONTENT_HASH,
    WHY_UNMARKED,
    is_imported_in_front_end,
)
from kvpool_client._vllm_compat.interfaces import MultiModalFeatureSpec, Request, VllmConfig

logger = logging.getLogger(__name__)


def warn_if_none_is_trusted(config: VllmConfig, trust_uuids: bool) -> None:
    if config.model_config.is_multimodal_model and not (trust_uuids or is_imported_in_front_end()):
        logger.warning("kvpool shares a prompt only up to its first image: %s", WHY_UNMARKED)


def is_trusted(item: MultiModalFeatureSpec, config: VllmConfig, trust_uuids: bool) -> bool:
    """Whether an item's name stands for the same content on every engine."""
    media = config.model_config.multimodal_config
    # With both caches off, vLLM numbers the items instead of hashing them.
    is_numbered = (
        media is not None
        and media.mm_processor_cache_gb == 0
        and not config.cache_config.enable_prefix_caching
    )
    # Unless the front end marks clients' UUIDs, any name could be one.
    is_hashed = bool(CONTENT_HASH.fullmatch(_mm_hash(item))) and is_imported_in_front_end()
    return not is_numbered and (trust_uuids or is_hashed)


def first_untrusted_token(request: Request, config: VllmConfig, trust_uuids: bool) -> int | None:
    """Where the first item that is not trusted starts. No KV from there on may be shared."""
    items = (x for x in request.mm_features or () if not is_trusted(x, config, trust_uuids))
    return min((int(item.mm_position.offset) for item in items), default=None)


def mm_hashes(request: Request, tokens: range) -> list[str]:
    """The hashes of the items that overlap these tokens, in prompt order."""
    return [
        _mm_hash(item)
        for item in request.mm_features or ()
        if max(item.mm_position.offset, tokens.start)
        < min(item.mm_position.offset + item.mm_position.length, tokens.stop)
    ]


def _mm_hash(item: MultiModalFeatureSpec) -> str:
    return str(item.mm_hash or item.identifier)
