"""Works out which chunk follows which, since LMCache gives a store no parent."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

_MAX_REMEMBERED_KEYS = 1 << 16  # 16 million tokens of one rank, in chunks of 256.


class Chain(NamedTuple):
    """Some of a store's keys, each of which follows the one before it in a prompt."""

    parent: str | None  # The key before the first, if it is known.
    rows: list[int]  # The keys' positions in the store.


class ChunkParents:
    """The parent of each key in recent lookups, which list a prompt's chunks in order.

    With parents, the pool evicts a prompt's tail before its head. A parent that is forgotten or
    wrong changes only the order of eviction.
    """

    def __init__(self) -> None:
        self._parents = OrderedDict[str, str]()  # The least recently looked up is first.

    def on_lookup(self, keys: Sequence[str]) -> None:
        last_keys: dict[tuple[str, ...], str] = {}
        for key in keys:
            # A key is model@rank@group@hash, and then any @salt. Each rank and group has a chain.
            fields = key.split("@")
            chain_name = (*fields[:3], *fields[4:])
            if parent := last_keys.get(chain_name):
                self._parents[key] = parent
                self._parents.move_to_end(key)
            last_keys[chain_name] = key
        while len(self._parents) > _MAX_REMEMBERED_KEYS:
            self._parents.popitem(last=False)

    def chains(self, keys: Sequence[str]) -> list[Chain]:
        """Divides a store, which can mix the chunks of several prompts."""
        chains: list[Chain] = []
        by_last_key: dict[str | None, Chain] = {}
        for row, key in enumerate(keys):
            parent = self._parents.get(key)
            if (chain := by_last_key.pop(parent, None)) is None:
                chains.append(chain := Chain(parent, []))
            chain.rows.append(row)
            by_last_key[key] = chain
        return chains
