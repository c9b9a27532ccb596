"""Pairs an engine's Admit with the locate of the same request.

An Admit has the prompt's length, and at most the keys that missed. The locate has all the keys, but
is repeated while the request waits, and is also made in a hybrid model's other cache groups.
"""

from collections import OrderedDict
from dataclasses import dataclass

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._proto import kvpool_pb2 as pb

_MAX_KEY_BYTES = 64 << 20
_MAX_PROMPTS = 1 << 16
_REFRESH_MS = 1400  # An engine does not repeat a locate sooner than this.

_Bucket = tuple[int, bytes, int]  # A client, a namespace, and a number of keys.


@dataclass(slots=True)
class _LocatedPrompt:
    """A prompt that waits to be admitted."""

    locate: pb.CapturedCall  # The latest.
    first_located_ms: int
    requests: int  # More than one if several have this prompt.


class WaitingPrompts:
    """The prompts that engines have located and not yet admitted. It forgets the oldest."""

    def __init__(self) -> None:
        self._by_bucket: dict[_Bucket, dict[bytes, _LocatedPrompt]] = {}  # Then by the last key.
        self._by_age: OrderedDict[tuple[_Bucket, bytes], None] = OrderedDict()
        self._key_bytes = 0

    def add(self, call: pb.CapturedCall) -> None:
        locate = pb.CapturedCall()
        locate.CopyFrom(call)  # Or it would keep its whole reply in memory.
        bucket = (call.client_id, call.namespace_id, len(call.keys) // KEY_BYTES)
        last_key = call.keys[-KEY_BYTES:]
        prompts = self._by_bucket.setdefault(bucket, {})
        if prompt := prompts.get(last_key):
            prompt.locate = locate
            prompt.requests += call.time_ms < prompt.first_located_ms + _REFRESH_MS
            self._by_age.move_to_end((bucket, last_key))
            return
        prompts[last_key] = _LocatedPrompt(locate, call.time_ms, 1)
        self._by_age[bucket, last_key] = None
        self._key_bytes += len(call.keys)
        while self._key_bytes > _MAX_KEY_BYTES or len(self._by_age) > _MAX_PROMPTS:
            self._remove(*next(iter(self._by_age)))

    def take(self, call: pb.CapturedCall) -> pb.CapturedCall | None:
        """The locate of an admitted request. None if it came before the capture began."""
        admit = call.admit
        counts = [max(0, admit.prompt_tokens - 1 - admit.barred_tokens) // admit.block_tokens]
        if not admit.barred_tokens:  # With a draft model, the last token's block is located too.
            counts.append(admit.prompt_tokens // admit.block_tokens)
        for count in counts:
            bucket = (call.client_id, call.namespace_id, count)
            prompts = self._by_bucket.get(bucket, {})
            if (last_key := _best_match(prompts, call.keys, count)) is not None:
                prompt = prompts[last_key]
                prompt.requests -= 1
                if not prompt.requests:
                    self._remove(bucket, last_key)
                return prompt.locate
        return None if counts[0] else pb.CapturedCall()

    def _remove(self, bucket: _Bucket, last_key: bytes) -> None:
        del self._by_age[bucket, last_key]
        self._key_bytes -= len(self._by_bucket[bucket].pop(last_key).locate.keys)
        if not self._by_bucket[bucket]:
            del self._by_bucket[bucket]


def _best_match(prompts: dict[bytes, _LocatedPrompt], missed: bytes, count: int) -> bytes | None:
    """The last key of the oldest prompt that fits an Admit. `missed` is empty if none did."""
    if missed in prompts:
        return missed
    if missed:
        return next((key for key, each in prompts.items() if missed in each.locate.keys), None)
    return min(prompts, key=lambda key: prompts[key].locate.found_keys < count, default=None)
