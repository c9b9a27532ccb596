"""The fields and model names of the namespaces that clients use."""

import heapq
from typing import NamedTuple

from kvpool_client._common.protocol.constants import MAX_DESCRIBED, MAX_MODEL_NAME_LENGTH
from kvpool_client._common.protocol.encoder_keys import ENCODER_GROUP
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import NamespaceUse, Table
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.admin.quotas import Quotas

MAX_SIMILAR = 32
_MAX_RULES = 1 << 18
_MAX_WARNED_GROUPS = 128  # Far more than a model has. Each costs a pass over all namespaces.
_MAX_COMPARED_FIELDS = 1 << 12  # Of other namespaces, in the search for one group's warning.
# Two namespaces that differ in one of these are not meant to share blocks.
_KEPT_APART_ON_PURPOSE = ("weights", "tenant_id", "cache_prefix", "cache_group")


class _Rule(NamedTuple):
    """What limits a namespace. It is kept for much longer than the namespace's fields."""

    cap_bytes: int
    tenant: str


class Namespaces:
    """The descriptions of the most recently described namespaces, by id.

    The index needs only ids. The fields choose a namespace's cap, and explain why two namespaces
    share nothing.
    """

    def __init__(self, table: Table, caps: Caps, quotas: Quotas) -> None:
        self._table, self._caps, self._quotas = table, caps, quotas
        self._rules: dict[NamespaceId, _Rule] = {}  # Those that differ from the default.
        quotas.on_numbered = self._on_tenant_numbered
        self.fields: dict[NamespaceId, dict[str, str]] = {}  # The most recently described is last.
        self.models: dict[NamespaceId, str] = {}  # The first name that an engine gave.
        self._similar_cache: dict[NamespaceId, bytes] = {}
        self.version = 0  # Rises with each new namespace.

    def describe(self, namespace: pb.Namespace) -> None:
        """Record a client's description and set the cap. An old one is forgotten if need be."""
        id_ = NamespaceId(namespace.id)
        old_fields = self.fields.pop(id_, None)
        if old_fields is None:
            self._similar_cache.clear()
            self.version += 1
        if namespace.model:
            self.models.setdefault(id_, namespace.model[-MAX_MODEL_NAME_LENGTH:])
        self.fields[id_] = dict(sorted(namespace.fields.items()))
        self._set_rule(namespace)
        self._table.set_namespace_use(id_, self._use_of(id_))
        if len(self.fields) > MAX_DESCRIBED:
            # An admin may yet name one that has blocks by its fields, so others go first.
            older, usage = [*self.fields][: MAX_DESCRIBED // 2], self._table.namespace_usage()
            forgotten = next((each for each in older if each not in usage), older[0])
            del self.fields[forgotten]
            self.models.pop(forgotten, None)
            self._table.set_namespace_use(forgotten, NamespaceUse.prompts)

    def restore(self, namespace: pb.Namespace) -> None:
        """Record a description that a segment kept from an earlier master, if there is room."""
        if namespace.id not in self.fields and len(self.fields) < MAX_DESCRIBED:
            self.describe(namespace)
        elif namespace.id not in self.fields:
            self._set_rule(namespace)

    def tenant_of(self, id_: NamespaceId) -> str:
        """Empty if it has none."""
        rule = self._rules.get(id_)
        return rule.tenant if rule else ""

    def message(self, id_: NamespaceId) -> pb.Namespace:
        return pb.Namespace(id=id_, fields=self.fields[id_], model=self.models.get(id_))

    def counts_misses_at_lookup(self, id_: NamespaceId) -> bool:
        """Whether its clients never send Admit, as is so for plain agents and the encoder cache."""
        if (fields := self.fields.get(id_)) is None:
            return False
        return id_ not in self.models or fields.get("cache_group") == ENCODER_GROUP

    def similar_ids(self, id_: NamespaceId) -> bytes:
        """The packed ids of namespaces where a key could mean the same block, closest first."""
        if not (ours := self.fields.get(id_)):
            return b""
        if id_ not in self._similar_cache:
            # The cache groups of one engine have the same keys, but for different blocks.
            distances = {
                other: len(ours.items() - theirs.items())
                for other, theirs in reversed(self.fields.items())
                if other != id_
                and theirs.get("cache_group") == ours.get("cache_group")
                and theirs.get("architecture") == ours.get("architecture")
            }
            closest = heapq.nsmallest(MAX_SIMILAR, distances, key=distances.__getitem__)
            self._similar_cache[id_] = b"".join(closest)
        return self._similar_cache[id_]

    def differences(
        self, id_: NamespaceId, other: NamespaceId
    ) -> dict[str, tuple[str | None, str | None]]:
        """The fields that differ, with both values. Empty if either namespace is forgotten."""
        ours, theirs = self.fields.get(id_), self.fields.get(other)
        if not ours or not theirs:
            return {}
        names = sorted({name for name, _ in ours.items() ^ theirs.items()})
        return {name: (ours.get(name), theirs.get(name)) for name in names}

    def warnings(self, *namespaces: pb.Namespace) -> list[str]:
        """Say why an engine's namespaces share nothing with the closest that look meant to share.

        A difference that several of its cache groups have is given only for the first.
        """
        warnings: list[str] = []
        reported: set[tuple[str, str | None, str | None]] = set()
        for namespace in namespaces[:_MAX_WARNED_GROUPS]:
            ours = dict(namespace.fields)
            if not (new := self._closest_differences(namespace.id, ours) - reported):
                continue
            reported |= new
            listed = "; ".join(f"{n} is {a!r} here and {b!r} there" for n, a, b in sorted(new))
            group = f" in cache group {ours.get('cache_group')!r}" if len(namespaces) > 1 else ""
            warning = (
                "another engine serves the same weights, but cannot share blocks with this "
                f"one{group}: {listed}."
            )
            if any(name == "hash_root" for name, _, _ in new):
                warning += " Give both the same PYTHONHASHSEED and --prefix-caching-hash-algo."
            warnings.append(warning)
        return warnings

    def _use_of(self, id_: NamespaceId) -> NamespaceUse:
        if self.fields[id_].get("cache_group", "").endswith((" window", " state")):
            return NamespaceUse.checkpoints
        return NamespaceUse.prompts if id_ in self.models else NamespaceUse.agent

    def _set_rule(self, namespace: pb.Namespace) -> None:
        id_, model = NamespaceId(namespace.id), namespace.model[-MAX_MODEL_NAME_LENGTH:]
        cap_bytes = self._caps.of_namespace(
            {"model": self.models.get(id_, model), **namespace.fields}
        )
        # A namespace's id is a digest of its fields, so no true description changes its tenant.
        tenant = self.tenant_of(id_) or namespace.fields.get("tenant_id", "")
        had_rule = self._rules.pop(id_, None)
        if not (had_rule or tenant or cap_bytes != self._caps.namespace_bytes):
            return
        self._rules[id_] = _Rule(cap_bytes, tenant)
        self._table.set_namespace(id_, cap_bytes, self._quotas.number_of(tenant))
        if len(self._rules) > _MAX_RULES:
            oldest = next(iter(self._rules))
            del self._rules[oldest]
            self._table.forget_namespace(oldest)

    def _on_tenant_numbered(self, tenant: str) -> None:
        for id_, rule in self._rules.items():
            if rule.tenant == tenant:
                self._table.set_namespace(id_, rule.cap_bytes, self._quotas.number_of(tenant))

    def _closest_differences(
        self, id_: bytes, ours: dict[str, str]
    ) -> set[tuple[str, str | None, str | None]]:
        """Each field that differs from the closest namespace with these weights, and its values."""
        if "weights" not in ours:
            return set()
        candidates = [
            theirs
            for other, theirs in self.fields.items()
            if other != id_
            and theirs.get("weights") == ours["weights"]
            and all(theirs.get(name) == ours.get(name) for name in _KEPT_APART_ON_PURPOSE)
        ]
        longest = max(map(len, [ours, *candidates]))
        differences = (
            {(n, ours.get(n), theirs.get(n)) for n, _ in ours.items() ^ theirs.items()}
            for theirs in candidates[-max(1, _MAX_COMPARED_FIELDS // longest) :]
        )
        return min(differences, key=len, default=set())
