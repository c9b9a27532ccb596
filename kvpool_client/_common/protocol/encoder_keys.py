"""The namespace and keys under which the pool holds the outputs of multimodal encoders.

It needs neither torch nor vLLM, so the router can use it.
"""

from collections.abc import Iterable, Mapping

from kvpool_client._common.protocol.identifiers import PackedKeys
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._proto import kvpool_pb2 as pb

ENCODER_GROUP = "encoder"
# The fields of a KV namespace that do not affect an encoder's output.
_KV_ONLY_FIELDS = (
    "attention_backend",
    "block_format",
    "block_size",
    "draft_model",
    "hash_algorithm",
    "hash_root",
    "hash_span",
    "kv_cache_dtype",
    "layout",
)


def encoder_keys(
    fields: Mapping[str, str], mm_hashes: Iterable[str]
) -> tuple[pb.Namespace, PackedKeys]:
    """Return the namespace and the packed keys of some multimodal items.

    `fields` are those of any one of the engine's namespaces.
    """
    kept = {name: value for name, value in fields.items() if name not in _KV_ONLY_FIELDS}
    keys = pack_keys([name.encode(errors="surrogatepass") for name in mm_hashes])
    return make_namespace({**kept, "cache_group": ENCODER_GROUP}), keys
