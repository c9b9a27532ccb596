"""Where encoder outputs are in the pool. It needs neither torch nor vLLM."""

from collections.abc import Iterable, Mapping

from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._proto import kvpool_pb2 as pb

ENCODER_GROUP = "encoder"
# A KV namespace has these too, but they say nothing of an encoder.
_ONLY_ABOUT_KV = (
    *("attention_backend", "block_format", "block_size", "draft_model", "hash_algorithm"),
    *("hash_root", "hash_span", "kv_cache_dtype", "layout"),
)


def encoder_keys(fields: Mapping[str, str], mm_hashes: Iterable[str]) -> tuple[pb.Namespace, bytes]:
    """The namespace and packed keys of these items, given any namespace's fields of an engine."""
    kept = {name: value for name, value in fields.items() if name not in _ONLY_ABOUT_KV}
    keys = pack_keys([name.encode(errors="surrogatepass") for name in mm_hashes])
    return make_namespace({**kept, "cache_group": ENCODER_GROUP}), keys
