"""The quotas and default lifetimes that admins have given tenants."""

import logging
from collections.abc import Callable

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import validation
from kvpool_server.master._table import Table
from kvpool_server.master.admin.registry import Registry

logger = logging.getLogger(__name__)

MAX_QUOTAS = 4096
_KEY_PREFIX = "quota "


class Quotas:
    """Each tenant's quota. They are facts of the registry, so the segments keep them."""

    def __init__(self, table: Table, registry: Registry) -> None:
        self._table = table
        self._registry = registry
        self.by_tenant: dict[str, pb.Quota] = {}
        self._numbers: dict[str, int] = {}  # The table's, of each tenant that has ever had one.
        self.on_numbered: Callable[[str], None] = lambda _: None
        registry.on_change = self._on_fact

    def number_of(self, tenant: str) -> int:
        return self._numbers.get(tenant, 0)

    def apply(self, request: pb.SetQuotaRequest) -> pb.Quota:
        """Changes the figures that the request has. Returns them all."""
        quota = pb.Quota()
        quota.CopyFrom(self.by_tenant.get(request.tenant, quota))
        quota.MergeFrom(request.quota)
        fact = pb.Fact(key=_KEY_PREFIX + request.tenant, quota=quota)
        validation.check_fact(fact)
        if not request.tenant:
            raise validation.BadRequest("a quota needs a tenant_id")
        if not (quota.memory_bytes or quota.disk_bytes or quota.ttl_ms):
            fact.ClearField("quota")
        elif request.tenant not in self.by_tenant and len(self.by_tenant) >= MAX_QUOTAS:
            raise validation.BadRequest(f"at most {MAX_QUOTAS} tenants can have a quota")
        logger.info("the quota of tenant %r is changed", request.tenant)
        self._registry.put(fact)
        return quota

    def _on_fact(self, fact: pb.Fact) -> None:
        if not fact.key.startswith(_KEY_PREFIX):
            return
        tenant, quota = fact.key.removeprefix(_KEY_PREFIX), fact.quota
        if fact.HasField("quota"):
            self.by_tenant[tenant] = quota
        elif self.by_tenant.pop(tenant, None) is None:
            return
        is_new = tenant not in self._numbers
        number = self._numbers.setdefault(tenant, len(self._numbers) + 1)
        self._table.set_tenant(number, quota.memory_bytes, disk_bytes_of(quota), quota.ttl_ms)
        if is_new:
            self.on_numbered(tenant)


def disk_bytes_of(quota: pb.Quota) -> int:
    """A tenant with no quota of its own for disks has the same there as in memory."""
    return quota.disk_bytes if quota.HasField("disk_bytes") else quota.memory_bytes
