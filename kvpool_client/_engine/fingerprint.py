"""Fingerprints of weights: of a checkpoint's files, and of a model that is loaded."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_SAMPLES, _SAMPLE_BYTES = 3, 4096
_MAX_HEADER_BYTES = 100_000_000
_SUMS_PER_TENSOR = 64


def fingerprint_checkpoint(folder: Path) -> str | None:
    """A digest of the safetensors files in a folder, or None if there is nothing to read.

    It covers each tensor's name, dtype and shape, and 4 KiB of its start, middle and end. How the
    tensors are spread over the files does not matter.
    """
    try:
        with ThreadPoolExecutor(16, "kvpool-fingerprint") as readers:
            files = [folder] if folder.is_file() else sorted(folder.glob("*.safetensors"))
            digests = sorted(d for digests in readers.map(_sample_file, files) for d in digests)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32] if digests else None


def _sample_file(path: Path) -> list[bytes]:
    """A digest for each tensor in one file."""
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors file")
        tensors = json.loads(os.pread(file.fileno(), header_bytes, 8))
        tensors.pop("__metadata__", None)
        digests = []
        for name, tensor in tensors.items():
            digest = hashlib.sha256(repr((name, tensor["dtype"], tensor["shape"])).encode())
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            size = min(_SAMPLE_BYTES, end - start)
            for at in sorted({(end - start - size) * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
                digest.update(os.pread(file.fileno(), size, start + at))
            digests.append(digest.digest())
        return digests


@dataclass(frozen=True)
class LiveWeights:
    """The fingerprint of the weights that one rank has in memory."""

    digest: str  # Of every byte on one rank, so it depends on the parallel shape.
    norms: dict[str, str]  # Digests of the norm vectors, which are equal at any parallel shape.
    is_whole: bool  # False if some weights are hidden in a kernel's own buffers, as on the CPU.


def read_live_weights(model: Any, hidden_size: int) -> LiveWeights:
    """Takes the fingerprint in one pass over the parameters, on their own device."""
    tensors = dict(model.named_parameters())
    tensors.update((name, x) for name, x in model.named_buffers() if name.endswith("_scale"))
    digests = {name: _digest(tensor) for name, tensor in tensors.items()}
    norms = {
        name: digests[name]
        for name, tensor in tensors.items()
        if tensor.shape == (hidden_size,) and name.endswith("weight")
    }
    digest = hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()
    is_whole = all(x.numel() for name, x in tensors.items() if name.endswith(".weight"))
    return LiveWeights(digest, norms, is_whole)


def _digest(tensor: Any) -> str:
    """Hashes a few sums of the tensor's bytes, so that little is copied from the device."""
    if not tensor.numel():
        return ""
    in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1])
    data = in_memory_order.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    body = len(data) // (8 * _SUMS_PER_TENSOR) * 8 * _SUMS_PER_TENSOR
    sums = (
        data[:body].view(torch.int64).view(_SUMS_PER_TENSOR, body // 8 // _SUMS_PER_TENSOR).sum(1)
    )
    return hashlib.sha256(
        torch.cat([sums.view(torch.uint8), data[body:]]).cpu().numpy()
    ).hexdigest()
