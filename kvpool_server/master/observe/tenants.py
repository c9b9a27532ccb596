"""Usage figures by tenant: bytes in use, keys looked up and hit, evictions, and quotas."""

from collections import Counter, defaultdict
from typing import Any

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_server.master._table import Table
from kvpool_server.master.admin.quotas import Quotas, disk_bytes_of
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.observe.models import OTHERS

MAX_TENANTS = 256
USAGE_FIGURES = ("blocks", "used_bytes", "disk_blocks", "disk_used_bytes", "retained_bytes")
_COUNTERS = ("lookups", "hits", "evictions")


class TenantUsage:
    """Figures for each tenant_id, summed over its namespaces. A namespace with none counts in none.

    The tenants after the first MAX_TENANTS share one row of the metrics.
    """

    def __init__(self, table: Table, namespaces: Namespaces, quotas: Quotas) -> None:
        self._table, self._namespaces, self._quotas = table, namespaces, quotas
        # A tenant is never dropped, since its counters must not fall.
        self._counts: dict[str, Counter[str]] = {}

    def count(self, namespace_id: NamespaceId, **counts: int) -> None:
        if tenant := self._namespaces.tenant_of(namespace_id):
            self._counts[self._label(tenant)].update(counts)

    def usage(self) -> dict[str, Counter[str]]:
        """The USAGE_FIGURES of every tenant that has blocks. "" stands for no tenant."""
        usage: dict[str, Counter[str]] = defaultdict(Counter)
        for id_, row in self._table.namespace_usage().items():
            figures = dict(zip(USAGE_FIGURES, row, strict=True))
            usage[self._namespaces.tenant_of(NamespaceId(id_))].update(figures)
        return usage

    def document(self) -> dict[str, list[dict[str, Any]]]:
        """The `tenants` and `quotas` parts of the status document."""
        usage, quotas = self.usage(), self._quotas.by_tenant
        by_label: dict[str, Counter[str]] = defaultdict(Counter)
        for tenant in filter(None, (*quotas, *usage.keys() - quotas.keys())):
            quota_bytes = quotas[tenant].memory_bytes if tenant in quotas else 0
            by_label[self._label(tenant)].update(usage[tenant], quota_bytes=quota_bytes)
        tenants = [
            {"tenant": label}
            | {name: by_label[label][name] for name in (*USAGE_FIGURES, "quota_bytes")}
            | {name: counts[name] for name in _COUNTERS}
            for label, counts in sorted(self._counts.items())
        ]
        rows = [
            {
                "tenant": tenant,
                "quota_bytes": quota.memory_bytes,
                "disk_quota_bytes": disk_bytes_of(quota),
                "default_ttl_s": quota.ttl_ms / 1000,
                **{name: usage[tenant][name] for name in USAGE_FIGURES},
            }
            for tenant, quota in sorted(quotas.items())
        ]
        return {"tenants": tenants, "quotas": rows}

    def _label(self, tenant: str) -> str:
        """The name of the row that counts this tenant. The row is added if it is new."""
        if tenant not in self._counts:
            tenant = tenant if len(self._counts) < MAX_TENANTS else OTHERS
            self._counts.setdefault(tenant, Counter())
        return tenant
