"""A request's multimodal items: their hashes, and which mean the same thing on every engine."""

import functools
import re
from typing import Any

from vllm.multimodal.processing.inputs import ProcessorInputs

_CONTENT_HASH = re.compile(r"(content:)?[0-9a-f]{64,128}")


def is_trusted(item: Any, config: Any, trust_uuids: bool) -> bool:
    """Whether an item is named by its content."""
    media = config.model_config.multimodal_config
    # With both caches off, vLLM numbers the items instead of hashing them.
    counted = (
        media is not None
        and media.mm_processor_cache_gb == 0
        and not config.cache_config.enable_prefix_caching
    )
    return not counted and (trust_uuids or bool(_CONTENT_HASH.fullmatch(_mm_hash(item))))


def first_untrusted_token(request: Any, config: Any, trust_uuids: bool) -> int | None:
    items = (x for x in request.mm_features or () if not is_trusted(x, config, trust_uuids))
    return min((int(item.mm_position.offset) for item in items), default=None)


def mm_hashes(request: Any, tokens: range) -> list[str]:
    """Those of the items that overlap these tokens, in prompt order."""
    return [
        _mm_hash(item)
        for item in request.mm_features or ()
        if max(item.mm_position.offset, tokens.start)
        < min(item.mm_position.offset + item.mm_position.length, tokens.stop)
    ]


def mark_client_uuids() -> None:
    """Keep a client's UUID from looking like a content hash, as it does once vLLM has hashed it
    with processor options. Only the front end can tell the two apart, and it imports us too."""
    get_mm_hashes = ProcessorInputs.get_mm_hashes

    @functools.wraps(get_mm_hashes)
    def marked(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        hashes = get_mm_hashes(inputs, *args, **kwargs)
        for modality, uuids in (inputs.mm_uuid_items or {}).items():
            if modality in hashes and uuids:
                hashes[modality] = [
                    f"uuid:{name}" if uuid is not None and _CONTENT_HASH.fullmatch(name) else name
                    for name, uuid in zip(hashes[modality], uuids, strict=False)
                ]
        return hashes

    ProcessorInputs.get_mm_hashes = marked


def _mm_hash(item: Any) -> str:
    return str(item.mm_hash or item.identifier)
