"""Refuses a malformed message before any of it takes effect."""

from collections.abc import Sequence

from kvpool_client._common.config.settings import PROTOCOLS
from kvpool_client._common.protocol import constants as contract
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.sizes import LARGEST_BYTES, SMALLEST_BYTES

MAX_NAMESPACE_BYTES = 16 << 10
# Room for the checksums of the largest block.
MAX_STORED_BYTES = contract.MAX_BLOCK_BYTES + (16 << 20)


class BadRequest(ValueError):
    pass


class NotFound(Exception):
    pass


class VersionMismatch(Exception):
    pass


def check_version(version: int) -> None:
    if version != contract.PROTOCOL_VERSION:
        raise VersionMismatch(
            f"the master speaks protocol version {contract.PROTOCOL_VERSION} and the caller speaks "
            f"{version}. Upgrade the older of the two."
        )


def check_batch(batch: pb.RequestBatch) -> None:
    if max(len(batch.requests), len(batch.dump_reports)) > contract.MAX_BATCH_REQUESTS:
        raise BadRequest(f"a batch holds at most {contract.MAX_BATCH_REQUESTS} requests or reports")
    if len(batch.local_segments) > 4096:
        raise BadRequest("local_segments holds at most 4096 ids")
    for request in batch.requests:
        _check_request(request)
    for report in batch.dump_reports:
        _check_dump_report(report)


def check_wait(wait_ms: int) -> None:
    if wait_ms > 1000 * contract.MAX_LEASE_S:
        raise BadRequest(f"a wait lasts at most {contract.MAX_LEASE_S} s")


def check_namespace(namespace: pb.Namespace) -> None:
    _check_length("a namespace id", namespace.id, contract.NAMESPACE_ID_BYTES)
    if namespace.ByteSize() > MAX_NAMESPACE_BYTES:
        raise BadRequest(f"a namespace takes at most {MAX_NAMESPACE_BYTES} bytes; shorten it")


def check_node(node: pb.Node) -> None:
    if not SMALLEST_BYTES <= node.capacity_bytes <= LARGEST_BYTES:
        raise BadRequest(f"capacity_bytes must be {SMALLEST_BYTES} to {LARGEST_BYTES}")
    if node.protocol not in PROTOCOLS:
        raise BadRequest(f"protocol must be one of {', '.join(PROTOCOLS)}")
    if not 0 < node.port < 65536 or node.engine_port >= 65536 or node.ByteSize() > 8192:
        raise BadRequest("a node needs ports below 65536 and a description under 8 KiB")


def check_term(term: int) -> None:
    if term >= 1 << 63:
        raise BadRequest("a term must be below 2^63")


def check_inventory(records: bytes) -> None:
    _count("inventory", records, contract.RECORD.itemsize, contract.MAX_INVENTORY_RECORDS)


def check_purge(purge: pb.PurgeRequest | pb.PurgeRecord) -> None:
    _check_length("namespace_id", purge.namespace_id, contract.NAMESPACE_ID_BYTES)
    _count("keys", purge.keys, contract.KEY_BYTES, contract.MAX_PURGE_KEYS)


def check_memory(message: pb.LendRequest | pb.Orders) -> None:
    """What a segment remembers beside its blocks."""
    if len(message.namespaces) > contract.MAX_DESCRIBED:
        raise BadRequest(f"a segment has at most {contract.MAX_DESCRIBED} namespaces on record")
    for namespace in message.namespaces:
        check_namespace(namespace)
    purges, pauses = message.purges, message.pauses
    if len(purges.records) > 4096:
        raise BadRequest("a segment has at most 4096 purges on record")
    if max(pauses.number, purges.forgotten_to, *(r.number for r in purges.records)) >= 1 << 63:
        raise BadRequest("the number of a purge or pause must be below 2^63")
    for record in purges.records:
        check_purge(record)
    for ids in (pauses.loads, pauses.saves):
        check_namespace_ids([id_ for id_ in ids if id_], contract.MAX_PAUSED)


def check_namespace_ids(ids: Sequence[bytes], most: int) -> None:
    if len(ids) > most or any(len(id_) != contract.NAMESPACE_ID_BYTES for id_ in ids):
        raise BadRequest(
            f"namespace_ids must be at most {most} ids of {contract.NAMESPACE_ID_BYTES} bytes"
        )


def check_explain(request: pb.ExplainRequest) -> None:
    if _count("keys", request.keys, contract.KEY_BYTES, contract.MAX_EXPLAIN_KEYS):
        _check_length("namespace_id", request.namespace_id, contract.NAMESPACE_ID_BYTES)


def check_traffic(traffic: pb.Traffic) -> None:
    if traffic.path not in ("shm", "disk", "none", *PROTOCOLS) or traffic.direction not in (
        "put",
        "get",
    ):
        raise BadRequest("traffic names an unknown path or direction")
    most = contract.MAX_DURATIONS
    if len(traffic.seconds) > most or not all(0 <= s < 1e6 for s in traffic.seconds):
        raise BadRequest(f"traffic takes at most {most} durations, each a plain number of seconds")


def _check_request(request: pb.Request) -> None:
    _check_length("namespace_id", request.namespace_id, contract.NAMESPACE_ID_BYTES)
    count = _count("keys", request.keys, contract.KEY_BYTES, contract.MAX_BATCH_KEYS)
    match request.WhichOneof("operation"):
        case "reserve":
            _check_reserve(request.reserve, count)
        case "commit":
            _check_length("write_ids", request.commit.write_ids, 8 * count)
            _check_length("written", request.commit.written, count)
        case "drop":
            _check_length("tickets", request.drop.tickets, contract.TICKET.itemsize * count)
        case "admit":
            _check_admit(request.admit)
        case None:
            raise BadRequest("a request names no operation that this master knows")


def _check_reserve(reserve: pb.Reserve, count: int) -> None:
    packed_sizes = reserve.sizes
    _check_length("sizes", packed_sizes, 4 * count)
    if reserve.parent:
        _check_length("parent", reserve.parent, contract.KEY_BYTES)
    is_uniform = packed_sizes == packed_sizes[:4] * count
    sizes = memoryview(packed_sizes[:4] if is_uniform else packed_sizes).cast("I")
    if count and not 0 < min(sizes) <= max(sizes) <= MAX_STORED_BYTES:
        raise BadRequest(f"each size must be 1 to {MAX_STORED_BYTES} bytes")
    if not 0 < reserve.lease_ms <= 1000 * contract.MAX_LEASE_S:
        raise BadRequest(f"lease_ms must be 1 to {1000 * contract.MAX_LEASE_S}")


def _check_admit(admit: pb.Admit) -> None:
    _check_ids(admit.request_id, admit.sequence_id)
    if admit.held_tokens + admit.hit_tokens > admit.prompt_tokens:
        raise BadRequest("held_tokens and hit_tokens must add up to prompt_tokens or less")
    if admit.stranded_blocks > contract.MAX_BATCH_KEYS:
        raise BadRequest(f"stranded_blocks must be at most {contract.MAX_BATCH_KEYS}")
    if admit.stranded_blocks:
        _check_length("wanted_namespace_id", admit.wanted_namespace_id, contract.NAMESPACE_ID_BYTES)
        _check_length("wanted_key", admit.wanted_key, contract.KEY_BYTES)


def _check_ids(*ids: str) -> None:
    if max(len(id_.encode()) for id_ in ids) > contract.MAX_REQUEST_ID_BYTES:
        raise BadRequest(f"a report's ids take at most {contract.MAX_REQUEST_ID_BYTES} bytes each")


def _check_dump_report(report: pb.DumpReport) -> None:
    _check_ids(report.request_id, report.sequence_id)
    if not 0 < report.hash_bytes <= 64 or len(report.dumped_blocks) % report.hash_bytes:
        raise BadRequest("dumped_blocks must hold whole hashes of hash_bytes, which is 1 to 64")


def _count(name: str, field: bytes, width: int, most: int) -> int:
    count, rest = divmod(len(field), width)
    if rest or count > most:
        raise BadRequest(f"{name} must be at most {most} elements of {width} bytes")
    return count


def _check_length(name: str, field: bytes, expected: int) -> None:
    if len(field) != expected:
        raise BadRequest(f"{name} must be {expected} bytes long, not {len(field)}")
