"""Wraps `ProcessorInputs.get_mm_hashes` and `ECTransferConfig.is_encode_only`, in the front end.

Reason: a client can name an image by a UUID of its choice, so only a hash of the content may be
shared. vLLM can turn a UUID into text that looks like such a hash, and only the front end can tell
the two apart. The first patch marks those names there. The second makes sure that a front end with
only the encoder-cache connector imports the first.

Retired by: a field on each multimodal item that says whether its identifier is a content hash.
"""

import functools
import importlib
import re
from typing import Any

CONTENT_HASH = re.compile(r"(content:)?[0-9a-f]{64,128}")


def mark_client_uuids() -> None:
    """Prefixes "uuid:" to every client-chosen name that looks like a content hash."""
    from vllm.multimodal.processing.inputs import ProcessorInputs

    get_mm_hashes = ProcessorInputs.get_mm_hashes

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

    ProcessorInputs.get_mm_hashes = marked


def import_in_front_end(ec_connector: str, module: str) -> None:
    """Has a front end that is configured with this encoder-cache connector import its module.

    vLLM imports a KV connector in the front end, but an EC connector only if it logs statistics.
    VllmConfig does read `is_encode_only` from any ECTransferConfig that it is given, so the import
    goes there, and an engine without one never runs it. The constructor of ECTransferConfig would
    not do: a caller of `LLM(...)` runs it before plugins are loaded.
    """
    from vllm.config import ECTransferConfig

    original = ECTransferConfig.is_encode_only.fget
    if getattr(original, "imports_kvpool", False):  # Importing the connector registers again.
        return

    @functools.wraps(original)
    def is_encode_only(transfer_config: Any) -> Any:
        if transfer_config.ec_connector == ec_connector:
            importlib.import_module(module)
        return original(transfer_config)

    vars(is_encode_only)["imports_kvpool"] = True
    ECTransferConfig.is_encode_only = property(is_encode_only)
