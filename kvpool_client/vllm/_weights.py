"""Names the weights that an engine holds now, as they are updated."""

import hashlib
import secrets
from collections.abc import Sequence

from kvpool_client.vllm._messages import Description

_UNNAMED_VERSION = "default"


class Weights:
    def __init__(self, weights_id: str) -> None:
        self._weights_id = weights_id
        self._names: dict[object, str] = {}  # By the ranks' digests.
        self._used_versions = {_UNNAMED_VERSION}
        self._digests: object = None
        self._private = _private_name()
        self._may_have_changed = False
        # Whether the engine's own prefix cache holds KV: at all, from before the last call that
        # could change weights, and from weights that did change.
        self._cache_used = self._cache_older = self._cache_stale = False

    def note_computing(self) -> None:
        self._cache_used = True

    def note_worker_call(self) -> None:
        self._may_have_changed = True
        self._cache_older = self._cache_used

    def note_cache_reset(self) -> None:
        self._cache_used = self._cache_older = self._cache_stale = False

    def name(self, ranks: Sequence[Description], version: str | None) -> str:
        """The namespace's `weights` field. It starts with "private" if no other engine has it."""
        origin = f"id {self._weights_id}" if self._weights_id else ranks[0].checkpoint
        if self._digests is None:
            self._digests = tuple(
                rank.initial_weights and rank.initial_weights.digest for rank in ranks
            )
            if origin:
                self._names[self._digests] = origin
        readable = [rank.weights for rank in ranks if rank.weights]
        if len(readable) == len(ranks):
            digests: object = tuple(weights.digest for weights in readable)
        else:
            digests = secrets.token_hex() if self._may_have_changed else self._digests
        if digests != self._digests:
            self._digests, self._private = digests, _private_name()
            self._cache_stale |= self._cache_older
        self._may_have_changed = self._cache_older = False

        # A version names only the first weights seen under it.
        if digests not in self._names and version and version not in self._used_versions:
            self._used_versions.add(version)
            # The norms keep apart two training runs that happen to use one name.
            norms = sorted({norm for weights in readable for norm in weights.norms.items()})
            check = hashlib.sha256(repr((version, norms)).encode()).hexdigest()[:16]
            self._names[digests] = f"{origin or 'unknown'}, version {version[:200]}, {check}"
        # New KV that attends to stale KV is right for no weights at all.
        return self._private if self._cache_stale else self._names.get(digests, self._private)


def _private_name() -> str:
    return f"private {secrets.token_hex(16)}"
