"""Tokens, bytes and evictions by the name of the model, which a namespace's digest leaves out."""

from collections import Counter

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.namespaces import Namespaces

MAX_MODELS = 64
UNNAMED, OTHERS = "(none)", "(others)"
_FIGURES = ("lookup_tokens", "hit_tokens", "used_bytes", "evictions")


class Models:
    def __init__(self, table: Table, namespaces: Namespaces) -> None:
        self._table, self._namespaces = table, namespaces
        # A name is never dropped, since its counters must not fall.
        self._counts: dict[str, Counter[str]] = {}

    def admit(self, namespace_id: bytes, admit: pb.Admit) -> None:
        counts = self._counts[self._label(namespace_id)]
        counts["lookup_tokens"] += admit.prompt_tokens - admit.held_tokens
        counts["hit_tokens"] += admit.hit_tokens

    def tick(self) -> None:
        for namespace_id, count in self._table.take_evictions():
            self._counts[self._label(namespace_id)]["evictions"] += count

    def document(self) -> list[dict[str, str | int]]:
        self.tick()
        used: Counter[str] = Counter()
        for namespace_id, (_, used_bytes, _, _) in self._table.shares().items():
            used[self._label(namespace_id)] += used_bytes
        return [
            {"model": name, **{f: counts[f] for f in _FIGURES}, "used_bytes": used[name]}
            for name, counts in sorted(self._counts.items())
        ]

    def _label(self, namespace_id: bytes) -> str:
        name = self._namespaces.models.get(namespace_id, UNNAMED)
        if name not in self._counts:
            if name != UNNAMED and len(self._counts.keys() - {UNNAMED, OTHERS}) >= MAX_MODELS:
                name = OTHERS
            self._counts.setdefault(name, Counter())
        return name
