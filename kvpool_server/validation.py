"""Checks of the protocol's messages that both the master and the node need.

A node runs them on the ledger file that it reads, so that it never sends a master what every
master would refuse. The checks that only the master needs are in master/checks.py.
"""

from collections.abc import Sequence, Sized

from kvpool_client._common.protocol import constants
from kvpool_client._common.protocol.policy import DIGEST_BYTES, MAX_DURATION_S
from kvpool_client._proto import kvpool_pb2 as pb

MAX_NAMESPACE_BYTES = 16 << 10
MAX_FACTS = 1 << 14
MAX_SUMMARY_NAMESPACES = 4096
_MAX_PURGE_RECORDS = 4096
_MAX_FACT_BYTES = 16 << 10


class BadRequest(ValueError):
    """A message breaks a rule of kvpool.proto."""


def check_segment_metadata(message: pb.LendRequest | pb.Orders) -> None:
    """Check all that a segment keeps beside its blocks."""
    if len(message.namespaces) > constants.MAX_DESCRIBED:
        raise BadRequest(f"a segment has at most {constants.MAX_DESCRIBED} namespaces on record")
    for namespace in message.namespaces:
        check_namespace(namespace)
    purges, pauses = message.purges, message.pauses
    if len(purges.records) > _MAX_PURGE_RECORDS:
        raise BadRequest(f"a segment has at most {_MAX_PURGE_RECORDS} purges on record")
    if max(pauses.number, purges.forgotten_to, *(r.number for r in purges.records)) >= 1 << 63:
        raise BadRequest("the number of a purge or pause must be below 2^63")
    summary = purges.summary
    check_count("the purged namespaces", summary.namespaces, MAX_SUMMARY_NAMESPACES)
    for record in (*purges.records, *summary.namespaces):
        check_purge(record)
        if record.tag_digest:
            check_length("tag_digest", record.tag_digest, DIGEST_BYTES)
    check_count("the facts", message.registry.facts, MAX_FACTS)
    for fact in message.registry.facts:
        check_fact(fact)
    for ids in (pauses.loads, pauses.saves):
        check_count("the pauses", ids, constants.MAX_PAUSED + 1)
        # An empty id stands for the whole pool.
        check_namespace_ids([id_ for id_ in ids if id_], constants.MAX_PAUSED)


def check_fact(fact: pb.Fact) -> None:
    if fact.ByteSize() > _MAX_FACT_BYTES or fact.number >= 1 << 63:
        raise BadRequest(f"a fact takes at most {_MAX_FACT_BYTES} bytes, and a number below 2^63")
    check_duration(fact.quota.ttl_ms)


def check_duration(duration_ms: int) -> None:
    if duration_ms > 1000 * MAX_DURATION_S:
        raise BadRequest("a duration is at most 366 days")


def check_namespace(namespace: pb.Namespace) -> None:
    check_length("a namespace id", namespace.id, constants.NAMESPACE_ID_BYTES)
    if namespace.ByteSize() > MAX_NAMESPACE_BYTES:
        raise BadRequest(f"a namespace takes at most {MAX_NAMESPACE_BYTES} bytes; shorten it")


def check_namespace_ids(ids: Sequence[bytes], max_count: int) -> None:
    if len(ids) > max_count or any(len(id_) != constants.NAMESPACE_ID_BYTES for id_ in ids):
        raise BadRequest(
            f"namespace_ids must be at most {max_count} ids of {constants.NAMESPACE_ID_BYTES} bytes"
        )


def check_purge(purge: pb.PurgeRequest | pb.PurgeRecord) -> None:
    check_length("namespace_id", purge.namespace_id, constants.NAMESPACE_ID_BYTES)
    check_packed("keys", purge.keys, constants.KEY_BYTES, constants.MAX_PURGE_KEYS)


def check_count(name: str, field: Sized, max_count: int) -> None:
    """Check the length of a repeated field or a map."""
    if len(field) > max_count:
        raise BadRequest(f"{name} must hold at most {max_count} elements, not {len(field)}")


def check_packed(name: str, field: bytes, element_bytes: int, max_count: int) -> int:
    """Check a packed array of elements of one size, and return how many it holds."""
    count, remainder = divmod(len(field), element_bytes)
    if remainder or count > max_count:
        raise BadRequest(f"{name} must be at most {max_count} elements of {element_bytes} bytes")
    return count


def check_length(name: str, field: bytes, expected_bytes: int) -> None:
    if len(field) != expected_bytes:
        raise BadRequest(f"{name} must be {expected_bytes} bytes long, not {len(field)}")
