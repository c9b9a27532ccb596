"""Helpers that make caches on a device, and start transfers that a test can inspect as they run."""

import numpy as np
import torch
from support.pool import wait_until

from kvpool_client._memory.batches import Batch


def random_bytes(*shape, device="cpu"):
    """Return a tensor of random bytes. None is zero, so that a zeroed block can be told apart."""
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=device)


def on_host(tensor):
    """Copy a tensor to a numpy array with the same strides."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).cpu().numpy().copy()
    return np.ndarray(tensor.shape, np.uint8, whole, tensor.storage_offset(), tensor.stride())


def start_get(agent, keys, blocks):
    request = agent._request(keys)
    request.locate.SetInParent()
    return agent._transfers.start(request, agent._ask(request), blocks.values)


def start_put(agent, keys, blocks):
    """Reserve and start a put, which is never committed."""
    request = agent._request(keys)
    request.reserve.sizes = Batch(blocks, len(keys), writable=False).values.stored_sizes()
    request.reserve.lease_ms = 60_000
    return agent._transfers.start(request, agent._ask(request), blocks.values)


def results_of(transfer):
    """Wait for a transfer, and return the set of its results."""
    wait_until(lambda: transfer.done)
    return set(transfer.results().tolist())


def pinned_bytes(agent):
    return sum(route.link.pinned_bytes for route in agent._transfers.transports._routes.values())


def pin(agent, size_bytes):
    """Start pinning, and wait until this many bytes of the segments are pinned."""
    agent._transfers.start_pinning()
    wait_until(lambda: pinned_bytes(agent) >= size_bytes, 60)


def traffic(pool, figure, direction=None):
    """Sum a figure of the master's transfer metrics. An agent reports its last as it closes."""
    rows = pool.status()["transfers"]
    return sum(row[figure] for row in rows if direction in (None, row["direction"]))
