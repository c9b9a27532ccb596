"""Builds the KV caches of real models, as vLLM allocates them and the connector divides them."""

from dataclasses import dataclass

import numpy as np
import torch

from kvpool_client._memory.paged import Blocks, Paged, Share
from kvpool_client._memory.views import View

_HEAD_BYTES = 2 * 128 * 2  # For one token: K and V, each 128 numbers in bfloat16.


@dataclass(frozen=True)
class Layout:
    """The shape of one rank's KV cache."""

    name: str
    token_bytes: tuple[int, ...]  # For each layer, what one token takes in one head.
    block_tokens: int
    heads: int = 1  # On this rank.
    ranks: int = 1  # Each holds different heads. A block in the pool has room for them all.
    is_token_major: bool = False

    @property
    def block_bytes(self) -> int:
        """This rank's share of a block."""
        return self.heads * self.block_tokens * sum(self.token_bytes)

    def share(self) -> Share:
        """Returns the first rank's parts. As in BlockFormat, each is one head of one layer."""
        parts: list[tuple[int, int, int]] = []
        offset = 0
        for token_bytes in self.token_bytes * self.heads:
            parts.append((len(parts), offset, self.block_tokens * token_bytes))
            offset += self.block_tokens * token_bytes
        return Share(parts, len(parts) * self.ranks, offset * self.ranks)


LAYOUTS = (
    Layout("Llama-70B, one rank of TP=8", (_HEAD_BYTES,) * 80, block_tokens=16, ranks=8),
    Layout("Llama-8B", (_HEAD_BYTES,) * 32, block_tokens=16, heads=8),
    Layout("Llama-8B, token-major", (_HEAD_BYTES,) * 32, 16, heads=8, is_token_major=True),
    Layout("DeepSeek V3.2, MLA and indexer", (656, 132) * 61, block_tokens=64),
)


class Cache:
    """A KV cache of random bytes, with each layer in a storage of its own.

    Its blocks are shuffled. Puts read half of them, the source, and gets write the rest.
    """

    def __init__(self, layout: Layout, batch_blocks: int, device: torch.device | None) -> None:
        """With no device it is in host memory."""
        place = device or torch.device("cpu")
        self._layers = [
            _random_layer(layout, 2 * batch_blocks, token_bytes, place)
            for token_bytes in layout.token_bytes
        ]
        heads = [
            layer[:, :, head] if layout.is_token_major else layer[:, head]
            for head in range(layout.heads)
            for layer in self._layers
        ]
        # The stand-in driver takes every tensor for a GPU's, and leaves arrays on the host.
        views = [View.of(head if device else head.numpy()) for head in heads]
        self.paged = Paged(views, layout.share())
        ids = np.random.default_rng(0).permutation(2 * batch_blocks).reshape(2, batch_blocks)
        self.source, self.target = (Blocks(self.paged, half) for half in ids)
        self._source_ids, self._target_ids = torch.from_numpy(ids).to(place)

    def change_every_byte(self) -> None:
        for layer in self._layers:
            layer.add_(1)

    def clear_target(self) -> None:
        for layer in self._layers:
            _as_words(layer).index_fill_(0, self._target_ids, 0)

    def target_equals_source(self) -> bool:
        return all(
            torch.equal(words[self._source_ids], words[self._target_ids])
            for words in map(_as_words, self._layers)
        )


def _random_layer(
    layout: Layout, block_count: int, token_bytes: int, device: torch.device
) -> torch.Tensor:
    heads, tokens = layout.heads, layout.block_tokens
    page = (tokens, heads) if layout.is_token_major else (heads, tokens)
    shape = (block_count, *page, token_bytes)
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)


def _as_words(layer: torch.Tensor) -> torch.Tensor:
    """Views a layer as rows of 8-byte words, which a CPU compares faster than single bytes."""
    return layer.flatten(1).view(torch.int64)
