"""Fingerprints of weights: of a model's files, and of a model that is loaded."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_SAMPLES, _SAMPLE_BYTES = 3, 4096
_MAX_HEADER_BYTES = 100_000_000
_SUMS_PER_TENSOR = 64


def short_digest(text: str) -> str:
    """Stands for a long text in a namespace's field."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint_files(folder: Path) -> str | None:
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
    # The name and digest of each expert that can move to another rank. `digest` leaves them out.
    experts: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class ExpertLayer:
    """The experts that one rank holds now, of a layer whose experts are moved to balance load."""

    name: str
    tensors: Sequence[Any]  # Views of the model's parameters, with a row for each expert.
    experts: Sequence[int]  # The number of the expert in each row, or -1 for none.


def read_live_weights(
    models: Mapping[str, tuple[Any, int]],
    expert_layers: Sequence[ExpertLayer] = (),
    freeable: Collection[str] = (),
) -> LiveWeights:
    """Takes the fingerprint in one pass over the parameters, on their own device.

    `models` has each model with its hidden size, by a prefix for the names of its tensors.
    `freeable` names the tensors that an engine which only prefills may free. Engines compare their
    norms, so those count as norms on none.
    """
    movable = {x.data_ptr() for layer in expert_layers for x in layer.tensors if x.numel()}
    digests, norms, is_whole = {}, {}, True
    for prefix, (model, hidden_size) in models.items():
        tensors = dict(model.named_parameters())
        tensors.update((name, x) for name, x in model.named_buffers() if name.endswith("_scale"))
        for name, tensor in tensors.items():
            if movable and tensor.data_ptr() in movable:
                continue
            digests[prefix + name] = _digest(tensor)
            if prefix + name in freeable:
                continue
            if tensor.shape == (hidden_size,) and name.endswith("weight"):
                norms[prefix + name] = digests[prefix + name]
            is_whole &= bool(tensor.numel()) or not name.endswith(".weight")
    digest = hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()
    experts = frozenset(expert for layer in expert_layers for expert in _expert_digests(layer))
    return LiveWeights(digest, norms, is_whole, experts)


def _expert_digests(layer: ExpertLayer) -> list[tuple[str, str]]:
    """Each expert's name and digest, which do not depend on the rank or the row that holds it."""
    tensors = [tensor for tensor in layer.tensors if tensor.numel()]
    rows = [torch.cat([_sums(x[row]) for x in tensors]) for row in range(len(layer.experts))]
    return [
        (f"{layer.name}.{expert}", hashlib.sha256(sums).hexdigest()[:16])
        for expert, sums in zip(layer.experts, torch.stack(rows).cpu().numpy(), strict=True)
        if expert >= 0
    ]


def _digest(tensor: Any) -> str:
    return hashlib.sha256(_sums(tensor).cpu().numpy()).hexdigest() if tensor.numel() else ""


def _sums(tensor: Any) -> Any:
    """A few sums of the tensor's bytes, as bytes, so that little is copied from the device."""
    in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1])
    data = in_memory_order.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    body = len(data) // (8 * _SUMS_PER_TENSOR) * 8 * _SUMS_PER_TENSOR
    sums = (
        data[:body].view(torch.int64).view(_SUMS_PER_TENSOR, body // 8 // _SUMS_PER_TENSOR).sum(1)
    )
    return torch.cat([sums.view(torch.uint8), data[body:]])
