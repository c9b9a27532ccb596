"""The calls into torch's device runtime that the native and portable paths need."""

import importlib

import torch

CUDA_LIBRARY = "libcuda.so.1"


def cuda_ordinal(device: torch.device) -> int | None:
    """The driver's number for an NVIDIA GPU, or None. ROCm calls its devices "cuda" too."""
    return device.index if device.type == "cuda" and not torch.version.hip else None


def current_cuda_stream(device: torch.device) -> int:
    """The driver's handle for the stream on which the calling thread queues its work."""
    return int(torch.cuda.current_stream(device).cuda_stream)


def record_event(device: torch.device) -> torch.Event:
    """An event that follows the work on the calling thread's current stream."""
    module = torch.get_device_module(device)
    event = module.Event()
    event.record(module.current_stream(device))
    return event


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """A tensor over a range of addresses. Only the elements that are used need to be mapped."""
    bindings = importlib.import_module("torch_npu")._C if device.type == "npu" else torch._C
    storage = bindings._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,))
