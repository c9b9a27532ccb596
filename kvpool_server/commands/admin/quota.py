"""The command `kvpool quota`, which sets and lists what each tenant may hold."""

import argparse
import json
import math
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._common.errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect, read_status
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.selectors import report_problems
from kvpool_server.commands.support.terminal import printable, table
from kvpool_server.sizes import format_size, parse_size


def add_to(commands: Commands) -> None:
    text = "Set or list the tenants' quotas."
    parser = commands.add_parser("quota", help=text, description=text)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    text = "Change a tenant's quota. What you leave out stays as it is, and 0 means none."
    setter = actions.add_parser("set", help=text, description=text)
    setter.add_argument("tenant", metavar="tenant_id=TENANT")
    setter.add_argument("size", metavar="SIZE", nargs="?", help="its most bytes in memory")
    setter.add_argument("--disk-size", metavar="SIZE", help="its most on disk (as in memory)")
    setter.add_argument("--default-ttl", metavar="SECONDS", help="for requests that give no ttl_s")
    add_client_flags(setter)
    setter.set_defaults(run=_set)

    text = "List each quota, with what its tenant holds."
    lister = actions.add_parser("list", help=text, description=text)
    lister.add_argument("--json", action="store_true", help="print them for a program")
    add_client_flags(lister)
    lister.set_defaults(run=_list)


def _set(options: argparse.Namespace) -> int:
    field, equals, typed = options.tenant.partition("=")
    if (
        field.strip() != "tenant_id"
        or not equals
        or not (tenant := kinds.TENANT.read(field, typed))
    ):
        raise ConfigError(
            f"{options.tenant[:100]!r} names no tenant. Write tenant_id=NAME, with the name that "
            "its agents or engines have in that setting."
        )
    quota = pb.Quota()
    if options.size is not None:
        quota.memory_bytes = parse_size("SIZE", options.size)
    if options.disk_size is not None:
        quota.disk_bytes = parse_size("--disk-size", options.disk_size)
    if options.default_ttl is not None:
        quota.ttl_ms = math.ceil(1000 * kinds.LIFETIME.read("--default-ttl", options.default_ttl))
    if not quota.ListFields():
        raise ConfigError("give a SIZE, --disk-size or --default-ttl.")
    with connect(options) as master:
        master.set_quota(pb.SetQuotaRequest(tenant=tenant, quota=quota))
        status = read_status(master)
    rows = [row for row in status["quotas"] if row["tenant"] == tenant]
    print(_describe(rows) if rows else f"{printable(tenant)} has no quota.")
    is_kept = any(row["up"] for row in status["nodes"])
    return report_problems([] if is_kept else ["no node is there to keep it for the next master"])


def _list(options: argparse.Namespace) -> int:
    with connect(options) as master:
        rows = read_status(master).get("quotas", [])  # An older master has none.
    print(
        json.dumps({"quotas": rows})
        if options.json
        else _describe(rows) or "No tenant has a quota."
    )
    return 0


def _describe(rows: list[dict[str, Any]]) -> str:
    def cells_of(row: dict[str, Any]) -> tuple[str, ...]:
        memory, disk = (
            format_size(row[k]) if row[k] else "-" for k in ("quota_bytes", "disk_quota_bytes")
        )
        used, retained, on_disk = (
            format_size(row[key]) for key in ("used_bytes", "retained_bytes", "disk_used_bytes")
        )
        ttl = f"{row['default_ttl_s']:,.10g} s" if row["default_ttl_s"] else "-"
        return row["tenant"], memory, used, retained, disk, on_disk, ttl

    header = ("Tenant", "Quota", "Used", "Retained", "Disk quota", "On disk", "Default TTL")
    return "\n".join(table(header, [*map(cells_of, rows)])).strip()
