"""Computes vLLM's block hashes without vLLM. A mistake here can only cause a worse route."""

import functools
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cbor2
import xxhash

from kvpool_client._common.protocol.identifiers import BlockHash

_DIGESTS: dict[str, Callable[[bytes], bytes]] = {
    "sha256": lambda data: hashlib.sha256(data).digest(),
    "xxhash": xxhash.xxh3_128_digest,
}
_ENCODINGS: dict[str, Callable[[Any], bytes]] = {
    "": functools.partial(pickle.dumps, protocol=5),
    "cbor": functools.partial(cbor2.dumps, canonical=True),
}


class MediaItem(NamedTuple):
    """An image or other media input, and the range of the prompt's tokens that stands for it."""

    start: int
    stop: int
    mm_hash: str


@dataclass(frozen=True)
class TokenizedPrompt:
    """Everything in a request that its block hashes depend on."""

    token_ids: Sequence[int]
    media: Sequence[MediaItem] = ()  # In the prompt's order.
    cache_salt: str | None = None


def block_hashes(fields: Mapping[str, str], prompt: TokenizedPrompt) -> list[BlockHash]:
    """The hash of each whole block, as an engine whose namespace has these fields computes it."""
    digest_name, _, encoding_name = fields["hash_algorithm"].partition("_")
    digest = _DIGESTS[digest_name]
    encode = _ENCODINGS[encoding_name]
    # Each hash covers `span` more tokens, and also depends on the `lookahead` tokens after them.
    span, lookahead = map(int, fields["hash_span"].split("+"))
    token_ids = prompt.token_ids
    hashes = [BlockHash(bytes.fromhex(fields["hash_root"]))]
    for stop in range(span, len(token_ids) - lookahead + 1, span):
        start = stop - span
        extras: list[Any] = [
            ("mm", item.mm_hash, item.start - start)
            for item in prompt.media
            if item.start < stop + lookahead and start < item.stop
        ]
        if prompt.cache_salt and start == 0:
            extras.append(("cache_salt", prompt.cache_salt))
        extra_keys = tuple(extras) or None
        if lookahead:
            extra_keys = (extra_keys, *token_ids[stop : stop + lookahead])
        hashed = (hashes[-1], tuple(token_ids[start:stop]), extra_keys)
        hashes.append(BlockHash(digest(encode(hashed))))
    hashes_per_block = int(fields["block_size"]) // span
    return hashes[hashes_per_block::hashes_per_block]
