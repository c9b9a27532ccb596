"""The native path to an NVIDIA GPU, which uses kvpool's own kernel and DMA."""

from pathlib import Path

import torch

from kvpool_client._native import CudaDevice, DataPlane, Pending
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.path import DevicePath

PTX_FILE = Path(__file__).with_name("kernel.ptx")


class CudaPath(DevicePath):
    """The native path to one GPU. Its work is done in native/device/cuda_device.h.

    The constructor raises RuntimeError, with the driver's error, if the GPU cannot be used.
    """

    native: CudaDevice
    device_bytes = CudaDevice.DEVICE_BYTES

    def __init__(self, plane: DataPlane, device: torch.device, ordinal: int) -> None:
        self._device = device
        self.native = plane.add_cuda_device(runtime.CUDA_LIBRARY, ordinal, PTX_FILE.read_text())

    def queued_work(self) -> Pending:
        return self.native.record_event(runtime.current_cuda_stream(self._device))

    def close(self) -> None:
        self.native.release()
