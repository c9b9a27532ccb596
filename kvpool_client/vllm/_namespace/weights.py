"""Names the weights that an engine holds now, as they are updated."""

import hashlib
import re
import secrets
from collections.abc import Sequence

from kvpool_client.vllm._metadata import RankInfo

_UNNAMED_VERSION = "default"
_UPDATE_METHOD = re.compile("(load|update|reset)_(weight|model|param)|weight_update")


class Weights:
    def __init__(self, weights_id: str) -> None:
        self._weights_id = weights_id
        self._names: dict[object, str] = {}  # By the ranks' digests.
        self._used_versions = {_UNNAMED_VERSION}
        self._digests: object = None
        self._private = _private_name()
        self._was_called = self._was_updated = False
        self._unseen_updates = 0  # Those that the digests could have missed.
        # Whether the engine's own prefix cache holds KV: at all, from before the last call that
        # could change weights, and from weights that did change.
        self._cache_used = self._cache_older = self._cache_stale = False
        self._encodings_older = self._encodings_stale = False  # The same for its encoder cache.

    def note_computing(self) -> None:
        self._cache_used = True
        self._cache_stale |= self._encodings_stale

    def note_worker_call(self, method: object, has_encodings: bool) -> None:
        self._was_called = True
        self._was_updated |= isinstance(method, str) and bool(_UPDATE_METHOD.search(method))
        self._cache_older, self._encodings_older = self._cache_used, has_encodings

    def note_foreign_kv(self) -> None:
        """The engine's own cache has KV that does not follow from its hashes."""
        self._cache_stale = True

    def note_cache_reset(self) -> None:
        self._cache_used = self._cache_older = self._cache_stale = False

    def note_encoder_cache_reset(self) -> None:
        self._encodings_older = self._encodings_stale = False

    def name(self, ranks: Sequence[RankInfo], version: str | None) -> str:
        """The namespace's `weights` field. It starts with "private" if no other engine has it."""
        origin = f"id {self._weights_id}" if self._weights_id else ranks[0].checkpoint
        if self._digests is None:
            self._digests = (0, *(r.initial_weights and r.initial_weights.digest for r in ranks))
            if origin:
                self._names[self._digests] = origin
        readable = [rank.weights for rank in ranks if rank.weights]
        if (self._was_called and len(readable) < len(ranks)) or (
            self._was_updated and not all(weights.is_whole for weights in readable)
        ):
            self._unseen_updates += 1
        digests = (self._unseen_updates, *(r.weights and r.weights.digest for r in ranks))
        if digests != self._digests:
            self._digests, self._private = digests, _private_name()
            self._cache_stale |= self._cache_older
            self._encodings_stale |= self._encodings_older
        self._was_called = self._was_updated = self._cache_older = self._encodings_older = False

        # A version names only the first weights seen under it.
        if digests not in self._names and version and version not in self._used_versions:
            self._used_versions.add(version)
            # The norms keep apart two training runs that happen to use one name.
            norms = sorted({norm for weights in readable for norm in weights.norms.items()})
            check = hashlib.sha256(repr((version, norms)).encode()).hexdigest()[:16]
            self._names[digests] = f"{origin or 'unknown'}, version {version[:200]}, {check}"
        # New KV that comes from stale KV or encoder outputs is right for no weights at all.
        is_stale = self._cache_stale or self._encodings_stale
        return self._private if is_stale else self._names.get(digests, self._private)


def _private_name() -> str:
    return f"private {secrets.token_hex(16)}"
