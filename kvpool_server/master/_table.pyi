import enum

class Policy(enum.Enum):
    lru = 0
    adaptive = 1

class Totals:
    evicted_blocks: int
    abandoned_blocks: int
    lost_blocks: int
    corrupt_blocks: int
    stored_bytes: int
    spared_bytes: int
    located_bytes: int

# Outcomes, tickets, extents, and the slots of the nodes that the tickets name.
_Answer = tuple[bytes, bytes, bytes, set[int]]

class Table:
    def __init__(self, seed: int, policy: Policy = ...) -> None: ...
    @property
    def totals(self) -> Totals: ...
    @property
    def leased_blocks(self) -> int: ...
    @property
    def entries(self) -> int: ...
    @property
    def estimated_hit_rates(self) -> list[tuple[float, float]]: ...  # Capacity factor, rate.
    def advance(self, now_ms: int, /) -> None: ...
    def add_node(self, slot: int, capacity_bytes: int, /) -> None: ...
    def set_node_up(self, slot: int, up: bool, /) -> None: ...
    def remove_node(self, slot: int, /) -> None: ...
    def abandon_writer(self, writer: int, /) -> None: ...
    def usage(self, slot: int, /) -> tuple[int, int]: ...  # Blocks, bytes.
    def lookup(self, space: int, keys: bytes, /) -> bytes: ...
    def locate(self, space: int, keys: bytes, /) -> _Answer: ...
    def reserve(
        self,
        space: int,
        keys: bytes,
        sizes: bytes,
        parent: bytes,
        writer: int,
        lease_ms: int,
        preferred: list[int],
        /,
    ) -> _Answer: ...
    def commit(self, space: int, keys: bytes, write_ids: bytes, written: bytes, /) -> bytes: ...
    def drop(self, space: int, keys: bytes, write_ids: bytes, /) -> None: ...
