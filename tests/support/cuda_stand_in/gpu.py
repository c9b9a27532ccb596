"""Makes CPU tensors count as the memory of a GPU, whose driver is the stand-in of driver.cpp.

kvpool is told that a tensor lies at its address on that GPU, where the CPU faults. So its bytes are
reached only through the driver, while the test or the engine goes on using the tensor as usual.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import weakref
from pathlib import Path
from unittest import mock

import torch

from kvpool_client._memory import views
from kvpool_client._transfer.device import runtime

ROOT = Path(__file__).parents[3]
DEVICE = torch.device("cpu")
DEVICE_BIT = 1 << 54
_SOURCES = [
    Path(__file__).with_name("driver.cpp"),
    *sorted(Path(__file__).parent.glob("*.h")),
    *(ROOT / "kvpool_client/_transfer/native/device" / name for name in ("kernel.cu", "tile.h")),
]


def build(*flags):
    """Compile the driver as a library if its sources have changed, and return its path."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES)) + repr(flags).encode())
    library = ROOT / "build" / f"cuda-stand-in-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        common = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]
        compiler = os.environ.get("CXX", "c++")
        command = [compiler, *common, *flags, f"-I{ROOT}", _SOURCES[0], "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.rename(library)
    return library


class Driver:
    """The stand-in's controls, which controls.h describes. A process has one: see driver()."""

    def __init__(self):
        self.path = str(build("-O2", "-fvisibility-inlines-hidden"))
        # It keeps the GIL, as torch does when it only asks for an address.
        self._library = library = ctypes.PyDLL(self.path)
        self._waiting_library = ctypes.CDLL(self.path)
        number = ctypes.c_uint64
        text = ctypes.c_char_p
        library.stand_in_adopt.argtypes = [number, number]
        library.stand_in_engine_copy.argtypes = [number, number, number]
        library.stand_in_fail.argtypes = [text, number, number]
        library.stand_in_count.restype = number
        for name in ("disown", "set_delay", "set_free_bytes"):
            getattr(library, f"stand_in_{name}").argtypes = [number]
        self._adopted = {}  # The finalizer of each storage, by address.

    def address_of(self, tensor):
        """Return a tensor's device address. Its storage is one allocation while it lives."""
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        if start not in self._adopted:
            self._library.stand_in_adopt(start, storage.nbytes())
            self._adopted[start] = weakref.finalize(storage, self._disown, start)
            self._adopted[start].atexit = False
        return tensor.data_ptr() | DEVICE_BIT

    def set_delay(self, longest_us):
        self._library.stand_in_set_delay(longest_us)

    def set_free_bytes(self, size_bytes):
        self._library.stand_in_set_free_bytes(size_bytes)

    def engine_copy(self, to, source):
        """Queue a copy on the engine's stream. Keep both contiguous tensors until it has run."""
        self._library.stand_in_engine_copy(to.data_ptr(), source.data_ptr(), to.nbytes)

    def engine_synchronize(self):
        self._waiting_library.stand_in_engine_synchronize()

    @contextlib.contextmanager
    def holding(self, gate):
        """Keep one of the gates closed for the length of a `with` block."""
        self._library.stand_in_set_gate(gate.encode(), False)
        try:
            yield
        finally:
            self._library.stand_in_set_gate(gate.encode(), True)

    def fail(self, name, *, after=0, times=1 << 60):
        self._library.stand_in_fail(name.encode(), after, times)

    def count(self, name):
        return self._library.stand_in_count(name.encode())

    def reset(self):
        self._library.stand_in_reset()

    def _disown(self, start):
        self._library.stand_in_disown(start)
        del self._adopted[start]


driver = functools.cache(Driver)


@contextlib.contextmanager
def tensors_on_gpu(*, is_nvidia=True):
    """Put every tensor that kvpool sees on the stand-in GPU. Arrays stay on the host.

    Without `is_nvidia`, kvpool takes the portable path, as it does on ROCm or an NPU.
    """
    gpu = driver()
    bytes_at = runtime.bytes_at
    gpu.reset()

    def torch_bytes_at(address, size, device):
        assert address & DEVICE_BIT, "torch was given a host address as the device's"
        return bytes_at(address ^ DEVICE_BIT, size, device)

    with (
        mock.patch.object(views, "place_of", lambda tensor: (gpu.address_of(tensor), DEVICE)),
        mock.patch.multiple(
            runtime,
            CUDA_LIBRARY=gpu.path,
            cuda_ordinal=lambda device: 0 if is_nvidia else None,
            current_cuda_stream=lambda device: 0,
            bytes_at=torch_bytes_at,
        ),
    ):
        yield gpu
