"""Remembers what each namespace stands for."""

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.caps import Caps

MAX_DESCRIBED = 1024
_KEPT_APART_ON_PURPOSE = ("weights", "tenant_id", "cache_prefix", "cache_group")


class Namespaces:
    def __init__(self, table: Table, caps: Caps) -> None:
        self._table, self._caps = table, caps
        self.fields: dict[bytes, dict[str, str]] = {}  # The most recently introduced last.

    def describe(self, namespace: pb.Namespace) -> None:
        self.fields.pop(namespace.id, None)
        self.fields[namespace.id] = dict(sorted(namespace.fields.items()))
        self._table.set_cap(namespace.id, self._caps.of_namespace(namespace.fields))
        if len(self.fields) > MAX_DESCRIBED:
            del self.fields[oldest := next(iter(self.fields))]
            self._table.forget_cap(oldest)

    def warnings(self, namespace: pb.Namespace) -> list[str]:
        """Why a namespace shares nothing with the closest one that looks meant to share."""
        ours = dict(namespace.fields)
        differences = [
            [(name, value, theirs.get(name)) for name, value in sorted(ours.items())
             if theirs.get(name) != value]
            for id_, theirs in self.fields.items()
            if id_ != namespace.id
            and "weights" in ours
            and all(theirs.get(name) == ours.get(name) for name in _KEPT_APART_ON_PURPOSE)
        ]  # fmt: skip
        if not (closest := min(differences, key=len, default=None)):
            return []
        listed = "; ".join(f"{name} is {a!r} here and {b!r} there" for name, a, b in closest)
        hint = " Give both the same PYTHONHASHSEED and --prefix-caching-hash-algo."
        return [
            f"another engine serves the same weights, but cannot share blocks with this one: "
            f"{listed}.{hint if any(name == 'hash_root' for name, *_ in closest) else ''}"
        ]
