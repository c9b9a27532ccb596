"""The checksum of native/checksum.h, with its two sums taken on the device."""

import itertools

import numpy as np
import numpy.typing as npt
import torch

from kvpool_client._contract import TICKET
from kvpool_client._paged import Ints
from kvpool_client._proto import kvpool_pb2 as pb

Words = npt.NDArray[np.uint64]
_LOW = 0xFFFFFFFF


def checksums(words: torch.Tensor, parts: Ints, request: pb.Request, reply: pb.Reply) -> Words:
    """One for each row and part. A row of `words` starts with the parts, end to end, as int64."""
    seeds = _mix(_row_seeds(request, reply)[:, None] + parts[:, 0].astype(np.uint64))
    masks = np.stack([_mix(seeds + np.uint64(1)), _mix(seeds + np.uint64(2)) | np.uint64(1)])
    starts, steps = torch.from_numpy(masks.view(np.int64)).to(words.device)[..., None]
    sums, first, at = [], 0, 0
    for size, equals in itertools.groupby(parts[:, 2].tolist()):
        count, width = len(list(equals)), size // 8
        these = slice(first, first + count)
        data = words[:, at : at + count * width].unflatten(1, (count, width))
        x = torch.addcmul(
            starts[:, these], steps[:, these], torch.arange(width, device=data.device)
        )
        x ^= data
        products = x & _LOW
        x >>= 32
        x &= _LOW
        products *= x
        sums.append(torch.stack([products.sum(2), data.sum(2)]))
        first, at = first + count, at + count * width
    products, totals = torch.cat(sums, 2).cpu().numpy().view(np.uint64)
    return _mix(_mix(_mix(seeds ^ parts[:, 2].astype(np.uint64)) ^ products) ^ totals)


def _row_seeds(request: pb.Request, reply: pb.Reply) -> Words:
    seeds = np.frombuffer(request.namespace_id, np.uint64, count=1)
    for word in np.frombuffer(request.keys, np.uint64).reshape(-1, 4).T:
        seeds = _mix(seeds ^ word)
    return _mix(seeds ^ np.frombuffer(reply.tickets, TICKET)["write_id"])


def _mix(x: Words) -> Words:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
