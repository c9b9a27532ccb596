"""The master's table of blocks, which is written in C++. Start reading at native/table.h."""

import enum

OUTCOME_CODES: dict[str, int]  # By the names of the proto's Outcome.
DISK_ALIGNMENT_BYTES: int

class EvictionPolicy(enum.Enum):
    """How the table chooses a block to evict. docs/eviction.md describes both."""

    lru = 0
    adaptive = 1

class NamespaceUse(enum.Enum):
    """What a namespace's calls mean, which decides what counts as an access or as a miss."""

    prompts = 0
    checkpoints = 1
    agent = 2

class CopyPurpose(enum.Enum):
    """Why the master ordered a copy."""

    save = 0
    restore = 1
    spread = 2
    drain = 3
    backup = 4

class MissReason(enum.Enum):
    """Why a key cannot be read."""

    never_stored = 0
    evicted = 1
    write_abandoned = 2
    node_down = 3
    purged = 4
    checksum = 5
    write_refused = 6
    expired = 7
    write_unfinished = 8
    other_namespace = 9
    present = 10

class TableTotals:
    """Counts of what has happened to blocks since the table was made."""

    evicted_blocks: int
    abandoned_blocks: int
    lost_blocks: int
    corrupt_blocks: int
    expired_blocks: int
    recovered_blocks: int
    stored_bytes: int
    spared_bytes: int
    located_bytes: int

class CopyTotals:
    """Counts of the copies that have ended since the table was made."""

    copied_bytes: list[int]  # By CopyPurpose.
    failed_blocks: int
    unsaved_blocks: int
    memory_evictions: int
    disk_evictions: int

# Outcomes, tickets, extents, and the slots of the segments that the tickets name.
_TicketBatch = tuple[bytes, bytes, bytes, set[int]]
# A reason, and how many keys have it. Then, of the first: the seconds since it left, its segment's
# slot, and the index of the other namespace that has it.
_MissGroup = tuple[MissReason, int, int | None, int | None, int | None]

class Caller:
    """The slots of the segments on a caller's host, and of those that are slow or lost to it."""

    def __init__(
        self,
        local: list[int] = ...,
        slow: list[int] = ...,
        unreachable: list[int] = ...,
        sick: list[int] = ...,
    ) -> None: ...

class BlockPolicy:
    """What a request asks for its blocks. Each tag is 8 bytes of its digest, and then its text."""

    def __init__(self, tags: list[bytes], ttl_ms: int, is_searchable: bool, /) -> None: ...

# Namespace id, last key, blocks, bytes, reads, ms since its last use, whether it is in memory and
# on disk, when it expires and until when it is retained (0 for never), and its tags.
_Prefix = tuple[bytes, bytes, int, int, int, int, bool, bool, int, int, list[bytes]]

class Survey:
    """One pass over a table, which finds so many of its largest tags and its main prefixes."""

    def __init__(self, table: Table, count: int, /) -> None: ...
    def step(self) -> bool: ...  # True once the pass has ended.
    @property
    def tag_count(self) -> int: ...
    # The tag, its blocks and bytes in memory and then on disk, and its retained blocks.
    def tags(self) -> list[tuple[bytes, int, int, int, int, int]]: ...
    def largest(self) -> list[_Prefix]: ...
    def most_read(self) -> list[_Prefix]: ...

class Table:
    """The entries, places and leases of all blocks. It does no I/O and reads no clock."""

    client_cap_bytes: int
    def __init__(self, seed: int, policy: EvictionPolicy, copy_timeout_s: float) -> None: ...
    @property
    def totals(self) -> TableTotals: ...
    @property
    def copy_totals(self) -> CopyTotals: ...
    @property
    def leased_blocks(self) -> int: ...
    @property
    def entries(self) -> int: ...
    @property
    def estimated_hit_rates(self) -> list[tuple[float, float]]: ...  # Capacity factor, rate.
    @property
    def estimated_hit_rates_by_disk(self) -> list[tuple[float, float]]: ...
    @property
    def has_work(self) -> bool: ...  # For sweep or plan_copies.
    @property
    def is_purging(self) -> bool: ...
    def advance(self, now_ms: int, wall_ms: int = ..., /) -> None: ...
    def sweep(self) -> None: ...
    def audit(self) -> None: ...  # Raises RuntimeError if its counts or space are wrong.

    # Clients' requests.
    def lookup(self, namespace_id: bytes, keys: bytes, /) -> bytes: ...
    def score(
        self,
        namespace_id: bytes,
        keys: bytes,
        item_namespace_id: bytes,
        item_keys: bytes,
        hosts: list[list[int]],
        /,
    ) -> tuple[int, list[int], bytes]: ...  # Prefix length, its blocks by host, and items by host.
    def locate(self, namespace_id: bytes, keys: bytes, caller: Caller, /) -> _TicketBatch: ...
    def reserve(
        self,
        namespace_id: bytes,
        keys: bytes,
        sizes: bytes,
        parent: bytes,
        stream_and_client: tuple[int, int],
        timeout_ms: int,
        caller: Caller,
        policy: BlockPolicy = ...,
        /,
    ) -> _TicketBatch: ...
    def renew_leases(self, namespace_id: bytes, keys: bytes, /) -> None: ...
    def renew_writes(
        self, namespace_id: bytes, keys: bytes, write_ids: bytes, timeout_ms: int, /
    ) -> None: ...
    def commit(
        self, namespace_id: bytes, keys: bytes, write_ids: bytes, written: bytes, /
    ) -> bytes: ...
    def drop(self, namespace_id: bytes, keys: bytes, tickets: bytes, /) -> None: ...
    def lend_scratch(self, slot: int, size_bytes: int, may_evict: bool, /) -> int | None:
        """Put free bytes of a memory segment in quarantine, and return their offset."""
    def return_scratch(self, slot: int, offset: int, /) -> None: ...
    def abandon_writer(self, stream: int, /) -> None: ...

    # Segments, their ledgers and their copies.
    def is_vacant(self, slot: int, /) -> bool: ...
    def add_segment(
        self, slot: int, capacity_bytes: int, is_disk: bool = ..., host: int = ...
    ) -> None: ...
    def pair_segments(self, slot: int, other: int, /) -> None: ...
    def set_segment_up(self, slot: int, up: bool, /) -> None: ...
    def set_segment_slow(self, slot: int, is_slow: bool, /) -> None: ...
    def set_segment_open(self, slot: int, is_open: bool, /) -> None: ...
    def remove_segment(self, slot: int, /) -> None: ...
    def empty_segment(self, slot: int, purpose: CopyPurpose, /) -> None: ...
    def save_all(self) -> None: ...
    def is_emptying(self, slot: int, /) -> bool: ...
    def usage(self, slot: int, /) -> tuple[int, int, int]: ...  # Blocks, bytes, unfinished blocks.
    def recover(
        self,
        slot: int,
        records: bytes,
        purged: bytes,
        purged_tags: bytes = ...,
        is_any_tag_purged: bool = ...,
        /,
    ) -> None: ...
    def trust_recovered(self, on: bool, /) -> None: ...
    def open_log(self, slot: int, /) -> None: ...
    def log_size(self, slot: int, /) -> int: ...
    def slots_with_log(self, min_records: int, /) -> list[int]: ...
    def take_log(self, slot: int, max_records: int, /) -> bytes: ...
    # Number, source slot, target slot, source ranges, target ranges.
    def plan_copies(self) -> list[tuple[int, int, int, bytes, bytes]]: ...
    def finish_copy(self, number: int, slot: int, is_copied: bool, /) -> None: ...

    # Misses. `others` holds namespace ids. In a chain, a key that is present takes the reason of
    # the last missing key before it.
    def diagnose(
        self, namespace_id: bytes, keys: bytes, others: bytes, is_chain: bool, /
    ) -> list[_MissGroup]: ...
    def note_refused(self, namespace_id: bytes, keys: bytes, /) -> None: ...
    # From memory since the last call, by namespace id.
    def take_evictions(self) -> list[tuple[bytes, int]]: ...

    # Namespaces.
    def purge_namespace(self, namespace_id: bytes, wipes: bool, /) -> int: ...
    def purge_keys(self, namespace_id: bytes, keys: bytes, wipes: bool, /) -> int: ...
    def set_defaults(self, cap_bytes: int, ttl_ms: int, retain_share: float, /) -> None: ...
    def set_namespace(self, namespace_id: bytes, cap_bytes: int, tenant: int, /) -> None: ...
    def forget_namespace(self, namespace_id: bytes, /) -> None: ...
    def set_namespace_use(self, namespace_id: bytes, use: NamespaceUse, /) -> None: ...
    def set_tenant(
        self, tenant: int, memory_bytes: int, disk_bytes: int, ttl_ms: int, /
    ) -> None: ...
    # Blocks and bytes in memory, then on disk, and retained bytes in memory, by namespace id.
    def namespace_usage(self) -> dict[bytes, tuple[int, int, int, int, int]]: ...
    def record_changes(self, on: bool, /) -> None: ...
    # 49 bytes for each key that appeared in or left the pool as a whole, in order: namespace id,
    # key, and 1 if it appeared. They pile up until taken. A purged namespace's keys are left out.
    def take_changes(self) -> bytes: ...

    # Policies. native/policy/policy_store.h describes these.
    @property
    def label_count(self) -> int: ...
    @property
    def retained_bytes(self) -> int: ...
    @property
    def has_long_log(self) -> bool: ...
    @property
    def unsearchable_blocks(self) -> int: ...
    def supply(self, namespace_id: bytes, keys: bytes, policy: BlockPolicy, /) -> None: ...
    def retain(
        self, namespace_id: bytes, keys: bytes, duration_ms: int, may_skip: bool, /
    ) -> tuple[int, int]: ...  # How many it retained, and how many it refused.
    def release(self, namespace_id: bytes, keys: bytes, within_ms: int, /) -> int: ...
    def prefetch(self, namespace_id: bytes, keys: bytes, local: list[int], /) -> int: ...
    def withdraw_supplier(
        self, namespace_id: bytes, keys: bytes, is_first_try: bool, /
    ) -> bytes: ...
    # These three return the number of a job, which sweep() runs.
    def purge_tag(self, digest: bytes, wipes: bool, /) -> int: ...
    def retain_tag(self, digest: bytes, duration_ms: int, /) -> int: ...
    def prefetch_tag(self, digest: bytes, local: list[int], /) -> int: ...
    def has_job_ended(self, number: int, /) -> bool: ...
    # A job's number, and its blocks that were done, refused and spared.
    def take_job_results(self) -> list[tuple[int, int, int, int]]: ...

    # Wipes.
    def enable_wipes(self, slot: int, wipes_expired: bool, /) -> None: ...
    def wipe_free_space(self, slot: int, /) -> None: ...
    def is_wiping(self, slot: int, /) -> bool: ...
    def plan_wipes(self) -> list[tuple[int, bytes]]: ...  # A slot, and the ranges to wipe there.
    def finish_wipe(self, slot: int, is_wiped: bool, /) -> None: ...
