"""Usage figures by model name: tokens looked up and hit, bytes in use, and evictions."""

from collections import Counter

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.namespaces import Namespaces

MAX_MODELS = 64
UNNAMED = "(none)"
OTHERS = "(others)"
_FIGURES = ("lookup_tokens", "hit_tokens", "used_bytes", "evictions")


class ModelUsage:
    """Counters for each model name, summed over the namespaces that have that name.

    The name is no part of a namespace's id. The names after the first MAX_MODELS share one row.
    """

    def __init__(self, table: Table, namespaces: Namespaces) -> None:
        self._table, self._namespaces = table, namespaces
        # A name is never dropped, since its counters must not fall.
        self._counts: dict[str, Counter[str]] = {}

    def on_admit(self, namespace_id: NamespaceId, admit: pb.Admit) -> None:
        counts = self._counts[self.label(namespace_id)]
        counts["lookup_tokens"] += admit.prompt_tokens - admit.held_tokens
        counts["hit_tokens"] += admit.hit_tokens

    def count_evictions(self, namespace_id: NamespaceId, count: int) -> None:
        self._counts[self.label(namespace_id)]["evictions"] += count

    def document(self) -> list[dict[str, str | int]]:
        """The `models` part of the status document."""
        used: Counter[str] = Counter()
        for namespace_id, (_, used_bytes, *_) in self._table.namespace_usage().items():
            used[self.label(NamespaceId(namespace_id))] += used_bytes
        return [
            {"model": name, **{f: counts[f] for f in _FIGURES}, "used_bytes": used[name]}
            for name, counts in sorted(self._counts.items())
        ]

    def label(self, namespace_id: NamespaceId) -> str:
        """The name of the row that counts this namespace. The row is added if it is new."""
        name = self._namespaces.models.get(namespace_id, UNNAMED)
        if name not in self._counts:
            if name != UNNAMED and len(self._counts.keys() - {UNNAMED, OTHERS}) >= MAX_MODELS:
                name = OTHERS
            self._counts.setdefault(name, Counter())
        return name
