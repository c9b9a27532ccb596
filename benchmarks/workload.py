"""The requests with which masters are loaded.

A request has 32,000 prompt tokens, prefilled in four chunks, and 512 generated ones. The model is
Llama-70B. Half of the requests continue a recent conversation.
"""

import itertools
import random
from collections import deque

from benchmarks import master_calls
from benchmarks.harness import KIB
from kvpool_client._common.protocol.constants import KEY_BYTES

SEGMENT_BYTES = 64 << 30  # For each engine.
SAVE_EVERY_S = 0.5
_TOKEN_BYTES = 320 * KIB
_PROMPT_TOKENS = 32_000
_SHARED_TOKENS = 28_800  # What a request takes over from the conversation that it continues.
_SAVED_TOKENS = (8000, 8000, 8000, 8000, 256, 256)  # In each of a request's saves.


class Workload:
    """Makes the packed keys of each request. It makes the same ones in every run."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._rng, self._recent = random.Random(0), deque[bytes](maxlen=500)
        self.block_bytes = block_tokens * _TOKEN_BYTES
        self.save_offsets = [*map(self._key_bytes, itertools.accumulate(_SAVED_TOKENS, initial=0))]
        self.request_count = 0

    def prompts_to_fill(self, engines: int) -> int:
        """How many calls of `new_keys` give as many blocks as the pool holds."""
        return engines * (SEGMENT_BYTES // self.block_bytes) * KEY_BYTES // self.save_offsets[-1]

    def new_keys(self, shared: bytes = b"") -> bytes:
        self.request_count += 1
        count = (self.save_offsets[-1] - len(shared)) // KEY_BYTES
        return shared + master_calls.chain(self.request_count, count)

    def next_keys(self) -> bytes:
        """Those of the next request's prompt and answer."""
        if not self._recent or self._rng.random() >= 0.5:
            return self.new_keys()
        return self.new_keys(self._rng.choice(self._recent)[: self._key_bytes(_SHARED_TOKENS)])

    def prompt_of(self, keys: bytes) -> bytes:
        return keys[: self._key_bytes(_PROMPT_TOKENS)]

    def on_finished(self, keys: bytes) -> None:
        self._recent.append(keys)

    def _key_bytes(self, tokens: int) -> int:
        return tokens // self._block_tokens * KEY_BYTES
