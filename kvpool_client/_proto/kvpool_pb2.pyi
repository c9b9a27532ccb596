from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ABSENT: _ClassVar[Outcome]
    PRESENT: _ClassVar[Outcome]
    GRANTED: _ClassVar[Outcome]
    STORED: _ClassVar[Outcome]
    BUSY: _ClassVar[Outcome]
    NO_SPACE: _ClassVar[Outcome]
    TOO_LARGE: _ClassVar[Outcome]
    EXPIRED: _ClassVar[Outcome]
    TRANSFER_FAILED: _ClassVar[Outcome]
    NO_NODE: _ClassVar[Outcome]
    THROTTLED: _ClassVar[Outcome]
    OVER_CAP: _ClassVar[Outcome]
    PAUSED: _ClassVar[Outcome]
    POLICY_UNSUPPORTED: _ClassVar[Outcome]

class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_PURPOSE: _ClassVar[Purpose]
    SUPPLY: _ClassVar[Purpose]
    RETAIN: _ClassVar[Purpose]
    PREFETCH: _ClassVar[Purpose]
ABSENT: Outcome
PRESENT: Outcome
GRANTED: Outcome
STORED: Outcome
BUSY: Outcome
NO_SPACE: Outcome
TOO_LARGE: Outcome
EXPIRED: Outcome
TRANSFER_FAILED: Outcome
NO_NODE: Outcome
THROTTLED: Outcome
OVER_CAP: Outcome
PAUSED: Outcome
POLICY_UNSUPPORTED: Outcome
NO_PURPOSE: Purpose
SUPPLY: Purpose
RETAIN: Purpose
PREFETCH: Purpose

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Node(_message.Message):
    __slots__ = ("slot", "segment_id", "name", "capacity_bytes", "host", "port", "socket_path", "protocol", "engine_port", "engine_base", "is_disk", "numa_node", "disk_folder", "is_durable", "can_wipe", "wipes_expired", "is_in_doubt")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_PORT_FIELD_NUMBER: _ClassVar[int]
    ENGINE_BASE_FIELD_NUMBER: _ClassVar[int]
    IS_DISK_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODE_FIELD_NUMBER: _ClassVar[int]
    DISK_FOLDER_FIELD_NUMBER: _ClassVar[int]
    IS_DURABLE_FIELD_NUMBER: _ClassVar[int]
    CAN_WIPE_FIELD_NUMBER: _ClassVar[int]
    WIPES_EXPIRED_FIELD_NUMBER: _ClassVar[int]
    IS_IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    segment_id: int
    name: str
    capacity_bytes: int
    host: str
    port: int
    socket_path: str
    protocol: str
    engine_port: int
    engine_base: int
    is_disk: bool
    numa_node: int
    disk_folder: str
    is_durable: bool
    can_wipe: bool
    wipes_expired: bool
    is_in_doubt: bool
    def __init__(self, slot: _Optional[int] = ..., segment_id: _Optional[int] = ..., name: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., socket_path: _Optional[str] = ..., protocol: _Optional[str] = ..., engine_port: _Optional[int] = ..., engine_base: _Optional[int] = ..., is_disk: bool = ..., numa_node: _Optional[int] = ..., disk_folder: _Optional[str] = ..., is_durable: bool = ..., can_wipe: bool = ..., wipes_expired: bool = ..., is_in_doubt: bool = ...) -> None: ...

class Namespace(_message.Message):
    __slots__ = ("id", "fields", "model")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    fields: _containers.ScalarMap[str, str]
    model: str
    def __init__(self, id: _Optional[bytes] = ..., fields: _Optional[_Mapping[str, str]] = ..., model: _Optional[str] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("protocol_version", "namespaces", "sizes")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    namespaces: _containers.RepeatedCompositeFieldContainer[Namespace]
    sizes: _containers.ScalarMap[str, str]
    def __init__(self, protocol_version: _Optional[int] = ..., namespaces: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., sizes: _Optional[_Mapping[str, str]] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("size_bytes", "nodes", "nodes_version", "warnings", "knows_policies", "lends_scratch")
    class SizeBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    NODES_VERSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    KNOWS_POLICIES_FIELD_NUMBER: _ClassVar[int]
    LENDS_SCRATCH_FIELD_NUMBER: _ClassVar[int]
    size_bytes: _containers.ScalarMap[str, int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    nodes_version: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    knows_policies: bool
    lends_scratch: bool
    def __init__(self, size_bytes: _Optional[_Mapping[str, int]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., nodes_version: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., knows_policies: bool = ..., lends_scratch: bool = ...) -> None: ...

class RequestBatch(_message.Message):
    __slots__ = ("requests", "dump_reports", "local_segments", "client_id", "troubles", "renewals", "sends_policies")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DUMP_REPORTS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    TROUBLES_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FIELD_NUMBER: _ClassVar[int]
    SENDS_POLICIES_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    dump_reports: _containers.RepeatedCompositeFieldContainer[DumpReport]
    local_segments: _containers.RepeatedScalarFieldContainer[int]
    client_id: int
    troubles: SegmentTroubles
    renewals: _containers.RepeatedCompositeFieldContainer[Renewal]
    sends_policies: bool
    def __init__(self, requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., dump_reports: _Optional[_Iterable[_Union[DumpReport, _Mapping]]] = ..., local_segments: _Optional[_Iterable[int]] = ..., client_id: _Optional[int] = ..., troubles: _Optional[_Union[SegmentTroubles, _Mapping]] = ..., renewals: _Optional[_Iterable[_Union[Renewal, _Mapping]]] = ..., sends_policies: bool = ...) -> None: ...

class SegmentTroubles(_message.Message):
    __slots__ = ("slow", "unreachable")
    SLOW_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    slow: _containers.RepeatedScalarFieldContainer[int]
    unreachable: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slow: _Optional[_Iterable[int]] = ..., unreachable: _Optional[_Iterable[int]] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("namespace_id", "keys", "write_ids", "lease_ms")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    WRITE_IDS_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    keys: bytes
    write_ids: bytes
    lease_ms: int
    def __init__(self, namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., write_ids: _Optional[bytes] = ..., lease_ms: _Optional[int] = ...) -> None: ...

class ReplyBatch(_message.Message):
    __slots__ = ("replies", "nodes_version", "is_shed")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    NODES_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_SHED_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    nodes_version: int
    is_shed: bool
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., nodes_version: _Optional[int] = ..., is_shed: bool = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("namespace_id", "keys", "lookup", "locate", "reserve", "commit", "drop", "admit", "scratch", "policy", "purpose")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    LOCATE_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    keys: bytes
    lookup: Empty
    locate: Empty
    reserve: Reserve
    commit: Commit
    drop: Drop
    admit: Admit
    scratch: Scratch
    policy: Policy
    purpose: Purpose
    def __init__(self, namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., lookup: _Optional[_Union[Empty, _Mapping]] = ..., locate: _Optional[_Union[Empty, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., drop: _Optional[_Union[Drop, _Mapping]] = ..., admit: _Optional[_Union[Admit, _Mapping]] = ..., scratch: _Optional[_Union[Scratch, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., purpose: _Optional[_Union[Purpose, str]] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("ttl_ms", "retain_ms", "tags", "salt_digest", "request_id", "sequence_id", "release_within_ms")
    TTL_MS_FIELD_NUMBER: _ClassVar[int]
    RETAIN_MS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    SALT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    RELEASE_WITHIN_MS_FIELD_NUMBER: _ClassVar[int]
    ttl_ms: int
    retain_ms: int
    tags: _containers.RepeatedScalarFieldContainer[str]
    salt_digest: bytes
    request_id: str
    sequence_id: str
    release_within_ms: int
    def __init__(self, ttl_ms: _Optional[int] = ..., retain_ms: _Optional[int] = ..., tags: _Optional[_Iterable[str]] = ..., salt_digest: _Optional[bytes] = ..., request_id: _Optional[str] = ..., sequence_id: _Optional[str] = ..., release_within_ms: _Optional[int] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("parent", "sizes", "lease_ms")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    parent: bytes
    sizes: bytes
    lease_ms: int
    def __init__(self, parent: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., lease_ms: _Optional[int] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("write_ids", "written")
    WRITE_IDS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    write_ids: bytes
    written: bytes
    def __init__(self, write_ids: _Optional[bytes] = ..., written: _Optional[bytes] = ...) -> None: ...

class Drop(_message.Message):
    __slots__ = ("tickets",)
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    tickets: bytes
    def __init__(self, tickets: _Optional[bytes] = ...) -> None: ...

class Admit(_message.Message):
    __slots__ = ("request_id", "sequence_id", "prompt_tokens", "held_tokens", "hit_tokens", "block_tokens", "stranded_blocks", "wanted_namespace_id", "wanted_key", "skipped_tokens", "barred_tokens", "unanswered")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STRANDED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WANTED_NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    WANTED_KEY_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BARRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sequence_id: str
    prompt_tokens: int
    held_tokens: int
    hit_tokens: int
    block_tokens: int
    stranded_blocks: int
    wanted_namespace_id: bytes
    wanted_key: bytes
    skipped_tokens: int
    barred_tokens: int
    unanswered: bool
    def __init__(self, request_id: _Optional[str] = ..., sequence_id: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., held_tokens: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., block_tokens: _Optional[int] = ..., stranded_blocks: _Optional[int] = ..., wanted_namespace_id: _Optional[bytes] = ..., wanted_key: _Optional[bytes] = ..., skipped_tokens: _Optional[int] = ..., barred_tokens: _Optional[int] = ..., unanswered: bool = ...) -> None: ...

class Scratch(_message.Message):
    __slots__ = ("segment_id", "may_evict", "returned_write_id")
    SEGMENT_ID_FIELD_NUMBER: _ClassVar[int]
    MAY_EVICT_FIELD_NUMBER: _ClassVar[int]
    RETURNED_WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    segment_id: int
    may_evict: bool
    returned_write_id: int
    def __init__(self, segment_id: _Optional[int] = ..., may_evict: bool = ..., returned_write_id: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("outcomes", "tickets", "extents", "nodes", "is_policy_applied", "retained_keys")
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    IS_POLICY_APPLIED_FIELD_NUMBER: _ClassVar[int]
    RETAINED_KEYS_FIELD_NUMBER: _ClassVar[int]
    outcomes: bytes
    tickets: bytes
    extents: bytes
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    is_policy_applied: bool
    retained_keys: int
    def __init__(self, outcomes: _Optional[bytes] = ..., tickets: _Optional[bytes] = ..., extents: _Optional[bytes] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., is_policy_applied: bool = ..., retained_keys: _Optional[int] = ...) -> None: ...

class DumpReport(_message.Message):
    __slots__ = ("request_id", "sequence_id", "finished", "loaded_tokens", "dumped_blocks", "hash_bytes", "pending_blocks", "failed_blocks", "namespace_id", "local_segments", "policy_error", "saved_namespace_ids", "adapter_salt", "partly_dumped_blocks", "timeline")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DUMPED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    PENDING_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FAILED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    POLICY_ERROR_FIELD_NUMBER: _ClassVar[int]
    SAVED_NAMESPACE_IDS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SALT_FIELD_NUMBER: _ClassVar[int]
    PARTLY_DUMPED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sequence_id: str
    finished: bool
    loaded_tokens: int
    dumped_blocks: bytes
    hash_bytes: int
    pending_blocks: int
    failed_blocks: int
    namespace_id: bytes
    local_segments: _containers.RepeatedScalarFieldContainer[int]
    policy_error: str
    saved_namespace_ids: _containers.RepeatedScalarFieldContainer[bytes]
    adapter_salt: bytes
    partly_dumped_blocks: bytes
    timeline: Timeline
    def __init__(self, request_id: _Optional[str] = ..., sequence_id: _Optional[str] = ..., finished: bool = ..., loaded_tokens: _Optional[int] = ..., dumped_blocks: _Optional[bytes] = ..., hash_bytes: _Optional[int] = ..., pending_blocks: _Optional[int] = ..., failed_blocks: _Optional[int] = ..., namespace_id: _Optional[bytes] = ..., local_segments: _Optional[_Iterable[int]] = ..., policy_error: _Optional[str] = ..., saved_namespace_ids: _Optional[_Iterable[bytes]] = ..., adapter_salt: _Optional[bytes] = ..., partly_dumped_blocks: _Optional[bytes] = ..., timeline: _Optional[_Union[Timeline, _Mapping]] = ...) -> None: ...

class Timeline(_message.Message):
    __slots__ = ("arrived_us", "spans", "prefill_tokens", "prefill_us")
    ARRIVED_US_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_US_FIELD_NUMBER: _ClassVar[int]
    arrived_us: int
    spans: _containers.RepeatedCompositeFieldContainer[TimelineSpan]
    prefill_tokens: int
    prefill_us: int
    def __init__(self, arrived_us: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[TimelineSpan, _Mapping]]] = ..., prefill_tokens: _Optional[int] = ..., prefill_us: _Optional[int] = ...) -> None: ...

class TimelineSpan(_message.Message):
    __slots__ = ("name", "start_us", "duration_us", "count", "has_failed", "transfers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_US_FIELD_NUMBER: _ClassVar[int]
    DURATION_US_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    HAS_FAILED_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    start_us: int
    duration_us: int
    count: int
    has_failed: bool
    transfers: _containers.RepeatedCompositeFieldContainer[NodeTransfer]
    def __init__(self, name: _Optional[str] = ..., start_us: _Optional[int] = ..., duration_us: _Optional[int] = ..., count: _Optional[int] = ..., has_failed: bool = ..., transfers: _Optional[_Iterable[_Union[NodeTransfer, _Mapping]]] = ...) -> None: ...

class NodeTransfer(_message.Message):
    __slots__ = ("node", "path", "tier", "start_us", "duration_us", "moved_bytes", "failed_blocks")
    NODE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    START_US_FIELD_NUMBER: _ClassVar[int]
    DURATION_US_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    node: str
    path: str
    tier: str
    start_us: int
    duration_us: int
    moved_bytes: int
    failed_blocks: int
    def __init__(self, node: _Optional[str] = ..., path: _Optional[str] = ..., tier: _Optional[str] = ..., start_us: _Optional[int] = ..., duration_us: _Optional[int] = ..., moved_bytes: _Optional[int] = ..., failed_blocks: _Optional[int] = ...) -> None: ...

class GetDumpReportRequest(_message.Message):
    __slots__ = ("request_id", "wait_ms")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    wait_ms: int
    def __init__(self, request_id: _Optional[str] = ..., wait_ms: _Optional[int] = ...) -> None: ...

class GetDumpReportReply(_message.Message):
    __slots__ = ("sequences", "namespace")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[DumpReport]
    namespace: Namespace
    def __init__(self, sequences: _Optional[_Iterable[_Union[DumpReport, _Mapping]]] = ..., namespace: _Optional[_Union[Namespace, _Mapping]] = ...) -> None: ...

class ScoreRequest(_message.Message):
    __slots__ = ("namespace_id", "keys", "item_namespace_id", "item_keys", "hosts")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ITEM_NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    ITEM_KEYS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    keys: bytes
    item_namespace_id: bytes
    item_keys: bytes
    hosts: _containers.RepeatedCompositeFieldContainer[Host]
    def __init__(self, namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., item_namespace_id: _Optional[bytes] = ..., item_keys: _Optional[bytes] = ..., hosts: _Optional[_Iterable[_Union[Host, _Mapping]]] = ...) -> None: ...

class Host(_message.Message):
    __slots__ = ("segments",)
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    segments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, segments: _Optional[_Iterable[int]] = ...) -> None: ...

class ScoreReply(_message.Message):
    __slots__ = ("scores", "prefix_blocks")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PREFIX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.RepeatedCompositeFieldContainer[HostScore]
    prefix_blocks: int
    def __init__(self, scores: _Optional[_Iterable[_Union[HostScore, _Mapping]]] = ..., prefix_blocks: _Optional[int] = ...) -> None: ...

class HostScore(_message.Message):
    __slots__ = ("prefix_blocks", "items")
    PREFIX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    prefix_blocks: int
    items: bytes
    def __init__(self, prefix_blocks: _Optional[int] = ..., items: _Optional[bytes] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("path", "direction", "moved_bytes", "staged_bytes", "seconds", "failed_blocks", "portable_bytes")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STAGED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PORTABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    path: str
    direction: str
    moved_bytes: int
    staged_bytes: int
    seconds: _containers.RepeatedScalarFieldContainer[float]
    failed_blocks: int
    portable_bytes: int
    def __init__(self, path: _Optional[str] = ..., direction: _Optional[str] = ..., moved_bytes: _Optional[int] = ..., staged_bytes: _Optional[int] = ..., seconds: _Optional[_Iterable[float]] = ..., failed_blocks: _Optional[int] = ..., portable_bytes: _Optional[int] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("traffic", "troubles", "healthy_segments", "local_segments", "client_id")
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    TROUBLES_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    traffic: _containers.RepeatedCompositeFieldContainer[Traffic]
    troubles: SegmentTroubles
    healthy_segments: _containers.RepeatedScalarFieldContainer[int]
    local_segments: _containers.RepeatedScalarFieldContainer[int]
    client_id: int
    def __init__(self, traffic: _Optional[_Iterable[_Union[Traffic, _Mapping]]] = ..., troubles: _Optional[_Union[SegmentTroubles, _Mapping]] = ..., healthy_segments: _Optional[_Iterable[int]] = ..., local_segments: _Optional[_Iterable[int]] = ..., client_id: _Optional[int] = ...) -> None: ...

class LendRequest(_message.Message):
    __slots__ = ("protocol_version", "node", "term", "purges", "namespaces", "pauses", "lost", "members", "registry", "is_unused", "inventory", "inventory_ends", "recorded_purges", "finished_copies", "failed_copies", "leaving", "disk_errors")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    PURGES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REGISTRY_FIELD_NUMBER: _ClassVar[int]
    IS_UNUSED_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_ENDS_FIELD_NUMBER: _ClassVar[int]
    RECORDED_PURGES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_COPIES_FIELD_NUMBER: _ClassVar[int]
    FAILED_COPIES_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    DISK_ERRORS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    node: Node
    term: int
    purges: Purges
    namespaces: _containers.RepeatedCompositeFieldContainer[Namespace]
    pauses: Pauses
    lost: LostSegments
    members: Members
    registry: Registry
    is_unused: bool
    inventory: bytes
    inventory_ends: bool
    recorded_purges: _containers.RepeatedScalarFieldContainer[int]
    finished_copies: _containers.RepeatedScalarFieldContainer[int]
    failed_copies: _containers.RepeatedScalarFieldContainer[int]
    leaving: bool
    disk_errors: int
    def __init__(self, protocol_version: _Optional[int] = ..., node: _Optional[_Union[Node, _Mapping]] = ..., term: _Optional[int] = ..., purges: _Optional[_Union[Purges, _Mapping]] = ..., namespaces: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., pauses: _Optional[_Union[Pauses, _Mapping]] = ..., lost: _Optional[_Union[LostSegments, _Mapping]] = ..., members: _Optional[_Union[Members, _Mapping]] = ..., registry: _Optional[_Union[Registry, _Mapping]] = ..., is_unused: bool = ..., inventory: _Optional[bytes] = ..., inventory_ends: bool = ..., recorded_purges: _Optional[_Iterable[int]] = ..., finished_copies: _Optional[_Iterable[int]] = ..., failed_copies: _Optional[_Iterable[int]] = ..., leaving: bool = ..., disk_errors: _Optional[int] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("term", "records", "purges", "copies", "may_leave", "has_inventory", "namespaces", "pauses", "lost", "members", "registry")
    TERM_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    PURGES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    MAY_LEAVE_FIELD_NUMBER: _ClassVar[int]
    HAS_INVENTORY_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REGISTRY_FIELD_NUMBER: _ClassVar[int]
    term: int
    records: bytes
    purges: Purges
    copies: _containers.RepeatedCompositeFieldContainer[Copy]
    may_leave: bool
    has_inventory: bool
    namespaces: _containers.RepeatedCompositeFieldContainer[Namespace]
    pauses: Pauses
    lost: LostSegments
    members: Members
    registry: Registry
    def __init__(self, term: _Optional[int] = ..., records: _Optional[bytes] = ..., purges: _Optional[_Union[Purges, _Mapping]] = ..., copies: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., may_leave: bool = ..., has_inventory: bool = ..., namespaces: _Optional[_Iterable[_Union[Namespace, _Mapping]]] = ..., pauses: _Optional[_Union[Pauses, _Mapping]] = ..., lost: _Optional[_Union[LostSegments, _Mapping]] = ..., members: _Optional[_Union[Members, _Mapping]] = ..., registry: _Optional[_Union[Registry, _Mapping]] = ...) -> None: ...

class Registry(_message.Message):
    __slots__ = ("facts",)
    FACTS_FIELD_NUMBER: _ClassVar[int]
    facts: _containers.RepeatedCompositeFieldContainer[Fact]
    def __init__(self, facts: _Optional[_Iterable[_Union[Fact, _Mapping]]] = ...) -> None: ...

class Fact(_message.Message):
    __slots__ = ("key", "number", "quota", "segment")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    key: str
    number: int
    quota: Quota
    segment: Node
    def __init__(self, key: _Optional[str] = ..., number: _Optional[int] = ..., quota: _Optional[_Union[Quota, _Mapping]] = ..., segment: _Optional[_Union[Node, _Mapping]] = ...) -> None: ...

class Quota(_message.Message):
    __slots__ = ("memory_bytes", "disk_bytes", "ttl_ms")
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    TTL_MS_FIELD_NUMBER: _ClassVar[int]
    memory_bytes: int
    disk_bytes: int
    ttl_ms: int
    def __init__(self, memory_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., ttl_ms: _Optional[int] = ...) -> None: ...

class SetQuotaRequest(_message.Message):
    __slots__ = ("tenant", "quota")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    quota: Quota
    def __init__(self, tenant: _Optional[str] = ..., quota: _Optional[_Union[Quota, _Mapping]] = ...) -> None: ...

class Members(_message.Message):
    __slots__ = ("segments",)
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    segments: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, segments: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class LostSegments(_message.Message):
    __slots__ = ("number", "segments", "sender")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    number: int
    segments: _containers.RepeatedCompositeFieldContainer[Node]
    sender: int
    def __init__(self, number: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., sender: _Optional[int] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("number", "source", "source_ranges", "target_ranges", "is_wipe")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_RANGES_FIELD_NUMBER: _ClassVar[int]
    TARGET_RANGES_FIELD_NUMBER: _ClassVar[int]
    IS_WIPE_FIELD_NUMBER: _ClassVar[int]
    number: int
    source: Node
    source_ranges: bytes
    target_ranges: bytes
    is_wipe: bool
    def __init__(self, number: _Optional[int] = ..., source: _Optional[_Union[Node, _Mapping]] = ..., source_ranges: _Optional[bytes] = ..., target_ranges: _Optional[bytes] = ..., is_wipe: bool = ...) -> None: ...

class Purges(_message.Message):
    __slots__ = ("records", "forgotten_to", "summary")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_TO_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[PurgeRecord]
    forgotten_to: int
    summary: PurgeSummary
    def __init__(self, records: _Optional[_Iterable[_Union[PurgeRecord, _Mapping]]] = ..., forgotten_to: _Optional[int] = ..., summary: _Optional[_Union[PurgeSummary, _Mapping]] = ...) -> None: ...

class PurgeSummary(_message.Message):
    __slots__ = ("summarised_to", "unknown_to", "tags_to", "wiped_to", "namespaces")
    SUMMARISED_TO_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_TO_FIELD_NUMBER: _ClassVar[int]
    TAGS_TO_FIELD_NUMBER: _ClassVar[int]
    WIPED_TO_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    summarised_to: int
    unknown_to: int
    tags_to: int
    wiped_to: int
    namespaces: _containers.RepeatedCompositeFieldContainer[PurgeRecord]
    def __init__(self, summarised_to: _Optional[int] = ..., unknown_to: _Optional[int] = ..., tags_to: _Optional[int] = ..., wiped_to: _Optional[int] = ..., namespaces: _Optional[_Iterable[_Union[PurgeRecord, _Mapping]]] = ...) -> None: ...

class PurgeRecord(_message.Message):
    __slots__ = ("number", "namespace_id", "keys", "tag_digest", "wipe")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TAG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WIPE_FIELD_NUMBER: _ClassVar[int]
    number: int
    namespace_id: bytes
    keys: bytes
    tag_digest: bytes
    wipe: bool
    def __init__(self, number: _Optional[int] = ..., namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., tag_digest: _Optional[bytes] = ..., wipe: bool = ...) -> None: ...

class Selector(_message.Message):
    __slots__ = ("tag", "salt_digest", "request_id")
    TAG_FIELD_NUMBER: _ClassVar[int]
    SALT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    tag: str
    salt_digest: bytes
    request_id: str
    def __init__(self, tag: _Optional[str] = ..., salt_digest: _Optional[bytes] = ..., request_id: _Optional[str] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("namespace_id", "keys", "selector", "wipe", "awaited_number")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    WIPE_FIELD_NUMBER: _ClassVar[int]
    AWAITED_NUMBER_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    keys: bytes
    selector: Selector
    wipe: bool
    awaited_number: int
    def __init__(self, namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ..., wipe: bool = ..., awaited_number: _Optional[int] = ...) -> None: ...

class PurgeReply(_message.Message):
    __slots__ = ("recorded_segments", "unrecorded_nodes", "number", "is_under_way", "blocks", "spared_blocks", "absent_segments", "unwiped_nodes", "gaps")
    RECORDED_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    UNRECORDED_NODES_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    IS_UNDER_WAY_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SPARED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    UNWIPED_NODES_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    recorded_segments: int
    unrecorded_nodes: _containers.RepeatedScalarFieldContainer[str]
    number: int
    is_under_way: bool
    blocks: int
    spared_blocks: int
    absent_segments: _containers.RepeatedScalarFieldContainer[str]
    unwiped_nodes: _containers.RepeatedScalarFieldContainer[str]
    gaps: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, recorded_segments: _Optional[int] = ..., unrecorded_nodes: _Optional[_Iterable[str]] = ..., number: _Optional[int] = ..., is_under_way: bool = ..., blocks: _Optional[int] = ..., spared_blocks: _Optional[int] = ..., absent_segments: _Optional[_Iterable[str]] = ..., unwiped_nodes: _Optional[_Iterable[str]] = ..., gaps: _Optional[_Iterable[str]] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("selector", "duration_ms")
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    selector: Selector
    duration_ms: int
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., duration_ms: _Optional[int] = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("selector", "local_segments")
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    selector: Selector
    local_segments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., local_segments: _Optional[_Iterable[int]] = ...) -> None: ...

class SelectionReply(_message.Message):
    __slots__ = ("blocks", "refused_blocks", "gaps")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    refused_blocks: int
    gaps: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[int] = ..., refused_blocks: _Optional[int] = ..., gaps: _Optional[_Iterable[str]] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    def __init__(self, rows: _Optional[int] = ...) -> None: ...

class ListReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class CaptureRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    def __init__(self, cursor: _Optional[bytes] = ...) -> None: ...

class CaptureReply(_message.Message):
    __slots__ = ("cursor", "calls", "has_gap", "has_more")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    HAS_GAP_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    calls: _containers.RepeatedCompositeFieldContainer[CapturedCall]
    has_gap: bool
    has_more: bool
    def __init__(self, cursor: _Optional[bytes] = ..., calls: _Optional[_Iterable[_Union[CapturedCall, _Mapping]]] = ..., has_gap: bool = ..., has_more: bool = ...) -> None: ...

class CapturedCall(_message.Message):
    __slots__ = ("time_ms", "client_id", "namespace_id", "is_engine", "keys", "found_keys", "block_bytes", "locate", "reserve", "admit")
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    IS_ENGINE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FOUND_KEYS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOCATE_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    time_ms: int
    client_id: int
    namespace_id: bytes
    is_engine: bool
    keys: bytes
    found_keys: int
    block_bytes: int
    locate: Empty
    reserve: Reserve
    admit: Admit
    def __init__(self, time_ms: _Optional[int] = ..., client_id: _Optional[int] = ..., namespace_id: _Optional[bytes] = ..., is_engine: bool = ..., keys: _Optional[bytes] = ..., found_keys: _Optional[int] = ..., block_bytes: _Optional[int] = ..., locate: _Optional[_Union[Empty, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., admit: _Optional[_Union[Admit, _Mapping]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("node", "undo")
    NODE_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    node: str
    undo: bool
    def __init__(self, node: _Optional[str] = ..., undo: bool = ...) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ("blocks_left", "settled", "cause")
    BLOCKS_LEFT_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    blocks_left: int
    settled: bool
    cause: str
    def __init__(self, blocks_left: _Optional[int] = ..., settled: bool = ..., cause: _Optional[str] = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ("node",)
    NODE_FIELD_NUMBER: _ClassVar[int]
    node: str
    def __init__(self, node: _Optional[str] = ...) -> None: ...

class ForgetReply(_message.Message):
    __slots__ = ("forgotten_segments",)
    FORGOTTEN_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    forgotten_segments: int
    def __init__(self, forgotten_segments: _Optional[int] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("cursor", "namespace_ids", "wait_ms")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_IDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    namespace_ids: _containers.RepeatedScalarFieldContainer[bytes]
    wait_ms: int
    def __init__(self, cursor: _Optional[bytes] = ..., namespace_ids: _Optional[_Iterable[bytes]] = ..., wait_ms: _Optional[int] = ...) -> None: ...

class WatchReply(_message.Message):
    __slots__ = ("cursor", "resynchronise", "changes", "has_more")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    RESYNCHRONISE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    cursor: bytes
    resynchronise: bool
    changes: _containers.RepeatedCompositeFieldContainer[Changes]
    has_more: bool
    def __init__(self, cursor: _Optional[bytes] = ..., resynchronise: bool = ..., changes: _Optional[_Iterable[_Union[Changes, _Mapping]]] = ..., has_more: bool = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("namespace_id", "cleared", "keys", "outcomes")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    CLEARED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    namespace_id: bytes
    cleared: bool
    keys: bytes
    outcomes: bytes
    def __init__(self, namespace_id: _Optional[bytes] = ..., cleared: bool = ..., keys: _Optional[bytes] = ..., outcomes: _Optional[bytes] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("loads", "saves", "namespace_ids", "undo")
    LOADS_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_IDS_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    loads: bool
    saves: bool
    namespace_ids: _containers.RepeatedScalarFieldContainer[bytes]
    undo: bool
    def __init__(self, loads: bool = ..., saves: bool = ..., namespace_ids: _Optional[_Iterable[bytes]] = ..., undo: bool = ...) -> None: ...

class Pauses(_message.Message):
    __slots__ = ("number", "loads", "saves")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    number: int
    loads: _containers.RepeatedScalarFieldContainer[bytes]
    saves: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, number: _Optional[int] = ..., loads: _Optional[_Iterable[bytes]] = ..., saves: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PauseReply(_message.Message):
    __slots__ = ("all_loads", "all_saves")
    ALL_LOADS_FIELD_NUMBER: _ClassVar[int]
    ALL_SAVES_FIELD_NUMBER: _ClassVar[int]
    all_loads: bool
    all_saves: bool
    def __init__(self, all_loads: bool = ..., all_saves: bool = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("request_id", "namespace_id", "keys")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    namespace_id: bytes
    keys: bytes
    def __init__(self, request_id: _Optional[str] = ..., namespace_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ...) -> None: ...

class ExplainReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...
