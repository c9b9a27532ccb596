"""The bytes that each page of each host pool should have, whatever the layout and the TP size."""

import zlib

import numpy as np
import torch


class Contents:
    """Random bytes that depend on a seed, the pool, the key, the PP stage, and the head or rank."""

    def __init__(self, seed=0):
        self._seed = seed

    def write(self, rank, name, keys, indices):
        for key, first in zip(keys, self._page_starts(rank, name, indices), strict=True):
            for place, data in self._pieces(rank, name, key, first):
                place.copy_(data)

    def check(self, rank, name, keys, indices, loaded_count):
        """The first pages must be exact, and all pages that the load was not given untouched."""
        pool = rank.group.get_pool(name)
        starts = self._page_starts(rank, name, indices)
        for number, (key, first) in enumerate(zip(keys, starts, strict=False)):
            for place, data in self._pieces(rank, name, key, first):
                assert number >= loaded_count or torch.equal(place, data), (name, number)
                place.fill_(0xA5)
        for buffer in pool.get_hybrid_pool_buffer():
            assert (buffer.view(torch.uint8) == 0xA5).all(), f"a load wrote outside {name}'s pages"

    def _page_starts(self, rank, name, indices):
        return indices[:: rank.group.get_pool(name).page_size].tolist()

    def _pieces(self, rank, name, key, first):
        """Yields each piece of a page in the host pool, as bytes, and what it should hold."""
        pool = rank.group.get_pool(name)
        for number, buffer in enumerate(pool.get_hybrid_pool_buffer()):
            data = buffer.view(torch.uint8)
            if name == "mamba":
                places = {f"rank {rank.number}": data[first]}
            elif name == "indexer":
                places = {"all": data[first // pool.page_size]}
            else:
                heads = _by_head(data, pool.layout, first, pool.page_size)
                is_mla = name == "kv" and rank.kind in ("mla", "dsa")
                offset = 0 if is_mla else rank.number * rank.kv_heads // rank.tp
                places = {f"head {offset + head}": place for head, place in enumerate(heads)}
            for owner, place in places.items():
                seed = zlib.crc32(repr((self._seed, name, key, rank.stage, number, owner)).encode())
                random = np.random.default_rng(seed).integers(0, 256, place.shape, np.uint8)
                yield place, torch.from_numpy(random)


def _by_head(buffer, layout, first, page_size):
    """One page of a buffer, with the axes head, layer, token and byte."""
    tokens, page = slice(first, first + page_size), first // page_size
    if layout == "layer_first":
        return buffer[:, tokens].permute(2, 0, 1, 3)
    if layout == "page_first":
        return buffer[tokens].permute(2, 1, 0, 3)
    if layout == "page_first_direct":
        return buffer[page].permute(2, 0, 1, 3)
    assert layout == "page_head"
    return buffer[page].permute(0, 2, 1, 3)
