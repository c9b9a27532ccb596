"""Wraps `ProcessorInputs.get_mm_hashes`, and one member of each transfer config, in the front end.

Reason: a client can name an image by a UUID of its choice, so only a hash of the content may be
shared. vLLM can turn a UUID into text that looks like such a hash, and only the front end can tell
the two apart. The first patch marks those names there. The others make sure that every front end
with one of kvpool's connectors applies the first.

Retired by: a field on each multimodal item that says whether its identifier is a content hash.
"""

import functools
import importlib
import re
from typing import Any

# No digest ends in 48 zeros. Dynamo's names for images do, and its router must find them unchanged
# in the KV events. They count as a client's names without being marked.
CONTENT_HASH = re.compile(r"(content:)?[0-9a-f]{64,128}(?<!0{48})")
WHY_UNMARKED = (
    "it cannot tell a client's UUID from a content hash, since its plugin has not patched vLLM's "
    "front end. If VLLM_PLUGINS is set, add kvpool to it. On an untested vLLM, set "
    "KVPOOL_TRY_UNTESTED_VLLM=true."
)


def mark_client_uuids() -> None:
    """Prefixes "uuid:" to every client-chosen name that looks like a content hash.

    It raises if this vLLM names items in another way. A second call does nothing.
    """
    from vllm.multimodal.processing.inputs import ProcessorInputs

    get_mm_hashes = ProcessorInputs.get_mm_hashes
    if getattr(get_mm_hashes, "marks_uuids", False):
        return
    if not hasattr(ProcessorInputs, "mm_uuid_items"):
        raise AttributeError("ProcessorInputs has no mm_uuid_items")

    @functools.wraps(get_mm_hashes)
    def marked(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        hashes = get_mm_hashes(inputs, *args, **kwargs)
        for modality, uuids in (inputs.mm_uuid_items or {}).items():
            if modality in hashes and uuids:
                hashes[modality] = [
                    f"uuid:{name}" if uuid is not None and CONTENT_HASH.fullmatch(name) else name
                    for name, uuid in zip(hashes[modality], uuids, strict=False)
                ]
        return hashes

    vars(marked)["marks_uuids"] = True
    ProcessorInputs.get_mm_hashes = marked


def import_in_front_end(module: str, kv_connector: str, ec_connector: str) -> None:
    """Has a front end that is configured with one of these connectors import their module.

    Whether vLLM itself imports a connector there depends on unrelated flags, such as the one for
    statistics. VllmConfig does use these two members of any transfer config that it is given, so
    the import goes there, and an engine without such a config never runs it. The configs'
    constructors would not do: a caller of `LLM(...)` runs them before plugins are loaded.
    """
    from vllm.config import ECTransferConfig, KVTransferConfig

    if is_imported_in_front_end():  # vLLM may run a plugin more than once.
        return
    has_connector = KVTransferConfig.has_connector
    is_encode_only = ECTransferConfig.is_encode_only.fget

    @functools.wraps(has_connector)
    def kv_hook(transfer_config: Any, *args: Any, **kwargs: Any) -> Any:
        if has_connector(transfer_config, kv_connector):
            importlib.import_module(module)
        return has_connector(transfer_config, *args, **kwargs)

    @functools.wraps(is_encode_only)
    def ec_hook(transfer_config: Any) -> Any:
        if transfer_config.ec_connector == ec_connector:
            importlib.import_module(module)
        return is_encode_only(transfer_config)

    vars(kv_hook)["imports_kvpool"] = True
    KVTransferConfig.has_connector = kv_hook
    ECTransferConfig.is_encode_only = property(ec_hook)


def is_imported_in_front_end() -> bool:
    """Whether the plugin has run `import_in_front_end` here, as it then has in the front end."""
    from vllm.config import KVTransferConfig

    return hasattr(getattr(KVTransferConfig, "has_connector", None), "imports_kvpool")
