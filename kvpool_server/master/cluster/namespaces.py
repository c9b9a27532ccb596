"""Remembers what each namespace stands for."""

import heapq

from kvpool_client._common.protocol.constants import MAX_DESCRIBED, MAX_MODEL_NAME_LENGTH
from kvpool_client._common.protocol.encoder_keys import ENCODER_GROUP
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.admin.caps import Caps

MAX_NEIGHBOURS = 32
_KEPT_APART_ON_PURPOSE = ("weights", "tenant_id", "cache_prefix", "cache_group")


class Namespaces:
    def __init__(self, table: Table, caps: Caps) -> None:
        self._table, self._caps = table, caps
        self.fields: dict[bytes, dict[str, str]] = {}  # The most recently introduced last.
        self.models: dict[bytes, str] = {}  # The first name that an engine gave.
        self._neighbours: dict[bytes, bytes] = {}
        self.version = 0  # Rises with each new one.

    def describe(self, namespace: pb.Namespace) -> None:
        if self.fields.pop(namespace.id, None) is None:
            self._neighbours.clear()
            self.version += 1
        if namespace.model:
            self.models.setdefault(namespace.id, namespace.model[-MAX_MODEL_NAME_LENGTH:])
        self.fields[namespace.id] = dict(sorted(namespace.fields.items()))
        named = {"model": self.models.get(namespace.id, ""), **namespace.fields}
        self._table.set_cap(namespace.id, self._caps.of_namespace(named))
        if len(self.fields) > MAX_DESCRIBED:
            del self.fields[oldest := next(iter(self.fields))]
            self._table.forget_cap(oldest)
            self.models.pop(oldest, None)

    def recall(self, namespace: pb.Namespace) -> None:
        """From a node, which has it from an earlier master."""
        if namespace.id not in self.fields and len(self.fields) < MAX_DESCRIBED:
            self.describe(namespace)

    def message(self, id_: bytes) -> pb.Namespace:
        return pb.Namespace(id=id_, fields=self.fields[id_], model=self.models.get(id_))

    def is_agents(self, id_: bytes) -> bool:
        """Whether its clients ask key by key, and admit no requests. The encoder cache does too."""
        if (fields := self.fields.get(id_)) is None:
            return False
        return id_ not in self.models or fields.get("cache_group") == ENCODER_GROUP

    def neighbours(self, id_: bytes) -> bytes:
        """The packed ids of those where the same key could mean the same block, closest first."""
        if not (ours := self.fields.get(id_)):
            return b""
        if id_ not in self._neighbours:
            # The cache groups of one engine have the same keys.
            distances = {
                other: len(ours.items() - theirs.items())
                for other, theirs in reversed(self.fields.items())
                if other != id_
                and theirs.get("cache_group") == ours.get("cache_group")
                and theirs.get("architecture") == ours.get("architecture")
            }
            closest = heapq.nsmallest(MAX_NEIGHBOURS, distances, distances.__getitem__)
            self._neighbours[id_] = b"".join(closest)
        return self._neighbours[id_]

    def differences(self, id_: bytes, other: bytes) -> dict[str, tuple[str | None, str | None]]:
        """Empty if either has been forgotten."""
        if not (ours := self.fields.get(id_)) or not (theirs := self.fields.get(other)):
            return {}
        names = sorted({name for name, _ in ours.items() ^ theirs.items()})
        return {name: (ours.get(name), theirs.get(name)) for name in names}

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
