"""The router works out block hashes without vLLM, and must get vLLM's."""

import random

import pytest
from support.vllm.features import HAS_LOOKAHEAD_HASHES
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvpool_server.route.hashes import MediaItem, TokenizedPrompt, block_hashes


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_the_router_names_blocks_as_the_engine_does(algorithm, monkeypatch):
    rng, function = random.Random(algorithm), get_hash_fn_by_name(algorithm)
    monkeypatch.setattr(kv_cache_utils, "NONE_HASH", root := function("seed"), raising=False)
    for _ in range(50):
        ids = [rng.randrange(100_000) for _ in range(rng.randrange(40, 200))]
        edges = sorted(rng.sample(range(len(ids)), 2 * rng.randrange(4)))
        items = [
            MediaItem(*edges[i : i + 2], rng.randbytes(32).hex()) for i in range(0, len(edges), 2)
        ]
        features = [
            MultiModalFeatureSpec(None, "image", name, PlaceholderRange(start, stop - start))
            for start, stop, name in items
        ]
        salt, step = rng.choice([None, "salt"]), rng.choice([1, 2])
        lookahead = [rng.randrange(3)] if HAS_LOOKAHEAD_HASHES else []
        hasher = kv_cache_utils.get_request_block_hasher(16, function, *lookahead)
        options = {"mm_features": features, "cache_salt": salt, "block_hasher": hasher}
        theirs = Request("r", ids, SamplingParams(), None, **options).block_hashes
        fields = {"hash_algorithm": algorithm, "hash_root": root.hex()}
        fields |= {"block_size": str(16 * step), "hash_span": f"16+{sum(lookahead)}"}
        assert (
            block_hashes(fields, TokenizedPrompt(ids, items, salt))
            == theirs[step - 1 :: step]
            != []
        )
