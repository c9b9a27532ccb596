"""How a cache group's block divides into parts, and which rank writes each.

A part is one shard (usually one KV head) of one layer. Parts lie shard by shard, so that a rank's
bytes are contiguous and the format does not depend on the TP or PP size.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from kvpool_client._common.protocol.constants import CHECKSUM_BYTES, MAX_BLOCK_BYTES
from kvpool_client._engine.fingerprint import short_digest


class Unsupported(Exception):
    """This engine's KV cannot be cached safely. The message says why."""


@dataclass(frozen=True)
class Layer:
    """How one layer's KV is stored. Every rank that holds some of the layer must agree on it."""

    name: str
    shard_count: int
    part_bytes: int
    packing: str  # The dtypes and shapes of its tensors, and how they are sharded and quantised.
    backend: str
    encoding: str  # Whatever else decides what its bytes mean; usually empty.


@dataclass(frozen=True)
class LayerShare:
    """The shards of a layer that one rank holds."""

    layer: Layer
    shards: range


class Part(NamedTuple):
    """Where one shard of one layer lies in a block, in bytes."""

    number: int
    offset: int
    size: int
    writer: int  # The rank that writes it.


@dataclass(frozen=True)
class BlockFormat:
    """The layout of a cache group's blocks in the pool."""

    layers: list[Layer]
    parts: dict[tuple[str, int], Part]  # By layer name and shard, in stored order.
    payload_bytes: int

    @staticmethod
    def merge(shares_by_rank: dict[int, list[LayerShare]]) -> "BlockFormat":
        """Builds the format from what each rank holds. Raises Unsupported if they do not fit."""
        holders = defaultdict(list)
        for rank, shares in sorted(shares_by_rank.items()):
            for share in shares:
                for shard in share.shards:
                    holders[share.layer, shard].append(rank)
        layers = sorted({layer for layer, _ in holders}, key=_natural_order)
        if not layers or len({layer.name for layer in layers}) != len(layers):
            raise Unsupported("the ranks do not agree on the layers of a cache group")

        # Ranks that hold the same shard split its layers between them, in contiguous runs.
        shared = defaultdict(list)
        for shard in range(max(layer.shard_count for layer in layers)):
            for layer in (layer for layer in layers if shard < layer.shard_count):
                if not holders[layer, shard]:
                    raise Unsupported(f"no rank holds shard {shard} of {layer.name}")
                shared[(shard, *holders[layer, shard])].append(layer)
        writers = {
            (layer.name, shard): ranks[position * len(ranks) // len(same)]
            for (shard, *ranks), same in shared.items()
            for position, layer in enumerate(same)
        }
        parts: dict[tuple[str, int], Part] = {}
        offset = 0
        for shard in range(max(layer.shard_count for layer in layers)):
            for layer in (layer for layer in layers if shard < layer.shard_count):
                key = (layer.name, shard)
                parts[key] = Part(len(parts), offset, layer.part_bytes, writers[key])
                offset += layer.part_bytes
        if offset > MAX_BLOCK_BYTES:
            raise Unsupported(f"a block takes {offset} bytes, and the limit is {MAX_BLOCK_BYTES}")
        return BlockFormat(layers, parts, offset)

    @property
    def stored_bytes(self) -> int:
        """A block's size in the pool, with a checksum of 8 bytes for each part."""
        return self.payload_bytes + CHECKSUM_BYTES * len(self.parts)

    def fields(self, *notes: str) -> dict[str, str]:
        """The namespace fields that describe this format. `notes` are about the whole group."""
        shapes = [(x.name, x.shard_count, x.part_bytes, x.packing, x.backend) for x in self.layers]
        encodings = {layer.name: layer.encoding for layer in self.layers if layer.encoding}
        digest = short_digest(repr([*shapes, *encodings.items()]))
        summary = f"{len(self.parts)} parts, {self.payload_bytes} bytes, {digest}"
        # The digest covers every layer's encoding. The first is spelt out for logs and status.
        if encodings:
            summary += f" ({next(iter(encodings.values()))})"
        return {
            "attention_backend": ",".join(sorted({layer.backend for layer in self.layers})),
            "block_format": ", ".join([summary, *notes]),
        }


def _natural_order(layer: Layer) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), layer.name)
