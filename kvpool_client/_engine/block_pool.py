"""What a save needs of an engine's own KV cache: blocks that can be pinned."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class CacheBlock(Protocol):
    """One block of the engine's cache."""

    block_id: int
    ref_cnt: int  # How many requests and saves hold it. The engine reuses it only at 0.


class BlockPool(Protocol):
    """The engine's allocator of cache blocks. The methods are named as in vLLM."""

    def touch(self, blocks: Sequence[CacheBlock]) -> None:
        """Adds a reference to each block."""

    def free_blocks(self, blocks: Iterable[CacheBlock]) -> None:
        """Removes a reference from each. Those that come first are reused first."""
