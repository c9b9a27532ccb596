"""vLLM's block hashes, worked out without vLLM. A mistake here can only cost a worse route."""

import functools
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cbor2
import xxhash

_DIGESTS: dict[str, Callable[[bytes], bytes]] = {
    "sha256": lambda data: hashlib.sha256(data).digest(),
    "xxhash": xxhash.xxh3_128_digest,
}
_ENCODINGS: dict[str, Callable[[Any], bytes]] = {
    "": functools.partial(pickle.dumps, protocol=5),
    "cbor": functools.partial(cbor2.dumps, canonical=True),
}


class Item(NamedTuple):
    """An image or other medium, and the tokens that stand for it."""

    start: int
    stop: int
    mm_hash: str


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    items: Sequence[Item] = ()  # In order.
    cache_salt: str | None = None


def block_hashes(fields: Mapping[str, str], tokens: Tokens) -> list[bytes]:
    """One for each whole block, as an engine whose namespace has these fields names it."""
    digest_name, _, encoding_name = fields["hash_algorithm"].partition("_")
    digest, encode = _DIGESTS[digest_name], _ENCODINGS[encoding_name]
    span, lookahead = map(int, fields["hash_span"].split("+"))
    ids, hashes = tokens.ids, [bytes.fromhex(fields["hash_root"])]
    for stop in range(span, len(ids) - lookahead + 1, span):
        start = stop - span
        extras: list[Any] = [
            ("mm", item.mm_hash, item.start - start)
            for item in tokens.items
            if item.start < stop + lookahead and start < item.stop
        ]
        if tokens.cache_salt and not start:
            extras.append(("cache_salt", tokens.cache_salt))
        extra = tuple(extras) or None
        if lookahead:
            extra = (extra, *ids[stop : stop + lookahead])
        hashes.append(digest(encode((hashes[-1], tuple(ids[start:stop]), extra))))
    step = int(fields["block_size"]) // span
    return hashes[step::step]
