"""Checks of the messages that the master receives.

Each refuses a malformed message before any of it takes effect. Those that a node needs too are in
kvpool_server/validation.py.
"""

from collections.abc import Sized

from kvpool_client._common.config.settings import PROTOCOLS
from kvpool_client._common.protocol import constants, policy
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.sizes import LARGEST_BYTES, SMALLEST_BYTES
from kvpool_server.validation import (
    BadRequest,
    check_count,
    check_duration,
    check_length,
    check_namespace,
    check_namespace_ids,
    check_packed,
)

# The largest block, with room for its checksums.
MAX_STORED_BYTES = constants.MAX_BLOCK_BYTES + (16 << 20)
MAX_LOST_SEGMENTS = 1024
_MAX_SIZES = 64
_MAX_ITEM_KEYS = 4096
_MAX_TRAFFIC_ROWS = 64
_MAX_SPANS = 32
_MAX_SPAN_TRANSFERS = 16
_MAX_TIMELINE_BYTES = 64 << 10
_MAX_RESULTS = 1 << 16  # Of purges or copies, in one message of a segment.


class NotFound(Exception):
    """A request names a node or a request id that the master does not know."""


class VersionMismatch(Exception):
    """The caller speaks another version of the protocol."""


def check_version(version: int) -> None:
    if version != constants.PROTOCOL_VERSION:
        raise VersionMismatch(
            f"the master speaks protocol version {constants.PROTOCOL_VERSION} and the caller "
            f"speaks {version}. Upgrade the older of the two."
        )


def check_hello(request: pb.HelloRequest) -> None:
    check_version(request.protocol_version)
    check_count("sizes", request.sizes, _MAX_SIZES)
    check_count("namespaces", request.namespaces, constants.MAX_DESCRIBED)
    for namespace in request.namespaces:
        check_namespace(namespace)


def check_batch(batch: pb.RequestBatch) -> None:
    if max(len(batch.requests), len(batch.dump_reports)) > constants.MAX_BATCH_REQUESTS:
        raise BadRequest(
            f"a batch holds at most {constants.MAX_BATCH_REQUESTS} requests or reports"
        )
    check_count("local_segments", batch.local_segments, constants.MAX_SEGMENTS)
    if batch.HasField("troubles"):
        _check_troubles(batch.troubles)
    if batch.renewals:
        check_count("renewals", batch.renewals, constants.MAX_BATCH_REQUESTS)
        for renewal in batch.renewals:
            _check_renewal(renewal)
    for request in batch.requests:
        _check_request(request)
    for report in batch.dump_reports:
        _check_dump_report(report)


def check_wait(wait_ms: int) -> None:
    if wait_ms > 1000 * constants.MAX_TIMEOUT_S:
        raise BadRequest(f"a wait lasts at most {constants.MAX_TIMEOUT_S} s")


def check_node(node: pb.Node) -> None:
    """Check a segment's description."""
    if not SMALLEST_BYTES <= node.capacity_bytes <= LARGEST_BYTES:
        raise BadRequest(f"capacity_bytes must be {SMALLEST_BYTES} to {LARGEST_BYTES}")
    if node.protocol not in PROTOCOLS:
        raise BadRequest(f"protocol must be one of {', '.join(PROTOCOLS)}")
    if not 0 < node.port < 65536 or node.engine_port >= 65536 or node.ByteSize() > 8192:
        raise BadRequest("a node needs ports below 65536 and a description under 8 KiB")


def check_term(term: int) -> None:
    if term >= 1 << 63:
        raise BadRequest("a term must be below 2^63")


def check_lost(lost: pb.LostSegments) -> None:
    check_count("the lost segments", lost.segments, MAX_LOST_SEGMENTS)
    if lost.number >= 1 << 63:
        raise BadRequest("the number of the lost segments must be below 2^63")
    for node in lost.segments:
        check_node(node)


def check_members(members: pb.Members) -> None:
    check_count("the members", members.segments, constants.MAX_SEGMENTS)
    for node in members.segments:
        check_node(node)


def check_segment_message(request: pb.LendRequest) -> None:
    """Check any message of a session but its first."""
    record_bytes = constants.RECORD.itemsize
    check_packed("inventory", request.inventory, record_bytes, constants.MAX_INVENTORY_RECORDS)
    for name in ("recorded_purges", "finished_copies", "failed_copies"):
        check_count(name, getattr(request, name), _MAX_RESULTS)


def check_explain(request: pb.ExplainRequest) -> None:
    check_packed("keys", request.keys, constants.KEY_BYTES, constants.MAX_EXPLAIN_KEYS)
    if request.keys:
        check_length("namespace_id", request.namespace_id, constants.NAMESPACE_ID_BYTES)


def check_report(report: pb.ReportRequest) -> None:
    check_count("traffic", report.traffic, _MAX_TRAFFIC_ROWS)
    check_count("healthy_segments", report.healthy_segments, constants.MAX_SEGMENTS)
    check_count("local_segments", report.local_segments, constants.MAX_SEGMENTS)
    _check_troubles(report.troubles)
    for traffic in report.traffic:
        _check_traffic(traffic)


def check_segment_ids(ids: Sized) -> None:
    check_count("local_segments", ids, constants.MAX_SEGMENTS)


def check_selector(selector: pb.Selector) -> None:
    if len(selector.ListFields()) != 1:
        raise BadRequest("a selector has exactly one of tag, salt_digest and request_id")
    if selector.salt_digest:
        check_length("salt_digest", selector.salt_digest, policy.DIGEST_BYTES)
    if selector.tag:
        _check_tag(selector.tag)


def _check_tag(tag: str) -> None:
    if not 0 < len(tag.encode()) <= policy.MAX_TAG_BYTES:
        raise BadRequest(f"a tag must be 1 to {policy.MAX_TAG_BYTES} bytes")


def _check_policy(message: pb.Policy, key_count: int) -> None:
    check_duration(max(message.ttl_ms, message.retain_ms))
    check_count("tags", message.tags, policy.MAX_TAGS)
    for tag in message.tags:
        _check_tag(tag)
    if message.salt_digest:
        check_length("salt_digest", message.salt_digest, policy.DIGEST_BYTES)
    _check_request_ids(message.request_id, message.sequence_id)
    if message.request_id and key_count > _MAX_ITEM_KEYS:
        raise BadRequest(f"a policy with a request_id takes at most {_MAX_ITEM_KEYS} keys")


def _check_troubles(troubles: pb.SegmentTroubles) -> None:
    check_count("the slow segments", troubles.slow, constants.MAX_SEGMENTS)
    check_count("the unreachable segments", troubles.unreachable, constants.MAX_SEGMENTS)


def _check_renewal(renewal: pb.Renewal) -> None:
    check_length("namespace_id", renewal.namespace_id, constants.NAMESPACE_ID_BYTES)
    count = check_packed("keys", renewal.keys, constants.KEY_BYTES, constants.MAX_BATCH_KEYS)
    if renewal.write_ids:
        check_length("write_ids", renewal.write_ids, 8 * count)
        _check_lease(renewal.lease_ms)


def _check_lease(lease_ms: int) -> None:
    if not 0 < lease_ms <= 1000 * constants.MAX_TIMEOUT_S:
        raise BadRequest(f"lease_ms must be 1 to {1000 * constants.MAX_TIMEOUT_S}")


def _check_traffic(traffic: pb.Traffic) -> None:
    is_known_path = traffic.path in ("shm", "disk", "none", *PROTOCOLS)
    if not is_known_path or traffic.direction not in ("put", "get"):
        raise BadRequest("traffic names an unknown path or direction")
    limit = constants.MAX_DURATIONS
    if len(traffic.seconds) > limit or not all(0 <= s < 1e6 for s in traffic.seconds):
        raise BadRequest(f"traffic takes at most {limit} durations, each a plain number of seconds")


def _check_request(request: pb.Request) -> None:
    check_length("namespace_id", request.namespace_id, constants.NAMESPACE_ID_BYTES)
    count = check_packed("keys", request.keys, constants.KEY_BYTES, constants.MAX_BATCH_KEYS)
    if request.HasField("policy"):
        _check_policy(request.policy, count)
    match request.WhichOneof("operation"):
        case "reserve":
            _check_reserve(request.reserve, count)
        case "commit":
            check_length("write_ids", request.commit.write_ids, 8 * count)
            check_length("written", request.commit.written, count)
        case "drop":
            check_length("tickets", request.drop.tickets, constants.TICKET.itemsize * count)
        case "admit":
            _check_admit(request.admit)
        case None:
            raise BadRequest("a request names no operation that this master knows")


def _check_reserve(reserve: pb.Reserve, count: int) -> None:
    packed_sizes = reserve.sizes
    check_length("sizes", packed_sizes, 4 * count)
    if reserve.parent:
        check_length("parent", reserve.parent, constants.KEY_BYTES)
    # If the sizes are all equal, as they usually are, only the first needs to be read.
    is_uniform = packed_sizes == packed_sizes[:4] * count
    sizes = memoryview(packed_sizes[:4] if is_uniform else packed_sizes).cast("I")
    if count and not 0 < min(sizes) <= max(sizes) <= MAX_STORED_BYTES:
        raise BadRequest(f"each size must be 1 to {MAX_STORED_BYTES} bytes")
    _check_lease(reserve.lease_ms)


def _check_admit(admit: pb.Admit) -> None:
    _check_request_ids(admit.request_id, admit.sequence_id)
    if admit.held_tokens + admit.hit_tokens > admit.prompt_tokens:
        raise BadRequest("held_tokens and hit_tokens must add up to prompt_tokens or less")
    if admit.stranded_blocks > constants.MAX_BATCH_KEYS:
        raise BadRequest(f"stranded_blocks must be at most {constants.MAX_BATCH_KEYS}")
    if admit.stranded_blocks:
        check_length("wanted_namespace_id", admit.wanted_namespace_id, constants.NAMESPACE_ID_BYTES)
        check_length("wanted_key", admit.wanted_key, constants.KEY_BYTES)


def _check_request_ids(*ids: str) -> None:
    if max(len(id_.encode()) for id_ in ids) > constants.MAX_REQUEST_ID_BYTES:
        raise BadRequest(f"a report's ids take at most {constants.MAX_REQUEST_ID_BYTES} bytes each")


def _check_dump_report(report: pb.DumpReport) -> None:
    _check_request_ids(report.request_id, report.sequence_id)
    if not 0 < report.hash_bytes <= 64 or len(report.dumped_blocks) % report.hash_bytes:
        raise BadRequest("dumped_blocks must hold whole hashes of hash_bytes, which is 1 to 64")
    _check_saved_keys(report)
    check_count("a report's local_segments", report.local_segments, constants.MAX_SEGMENTS)
    if report.HasField("timeline"):
        _check_timeline(report.timeline)


def _check_timeline(timeline: pb.Timeline) -> None:
    check_count("a timeline's spans", timeline.spans, _MAX_SPANS)
    for span in timeline.spans:
        check_count("a span's transfers", span.transfers, _MAX_SPAN_TRANSFERS)
    if timeline.ByteSize() > _MAX_TIMELINE_BYTES:
        raise BadRequest(f"a timeline takes at most {_MAX_TIMELINE_BYTES} bytes")


def _check_saved_keys(report: pb.DumpReport) -> None:
    check_namespace_ids(report.saved_namespace_ids, constants.MAX_DESCRIBED)
    if len(report.adapter_salt) > 64 or len(report.policy_error.encode()) > 1024:
        raise BadRequest("adapter_salt takes at most 64 bytes, and policy_error at most 1024")
    check_packed("partly_dumped_blocks", report.partly_dumped_blocks, report.hash_bytes, 1 << 20)
