"""A stand-in for CANN, Ascend's runtime, under the Transfer Engine's real NPU wheel.

It enforces the rules that Mooncake's source and CANN's manual state, and logs each one that is
broken. It shows nothing about real links, drivers or speed.

    @on_the_npu_build
    def test_something(cluster):
        pool = cluster.serve("64MB", "--protocol", "ascend")
        cache = cann.device_bytes(4 << 20, npu=0)
        ...
        assert all(piece.on_device for piece in cann.pieces() if piece.is_write)
        assert cann.refusals() == []
"""

import ctypes
import functools
import hashlib
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.builds import on_build
from support.sandbox import need

PAGE_BYTES = 2 << 20

_HERE = Path(__file__).parent
# Each library, and those before it that it links to.
_LIBRARIES = {"metadef": [], "ascendcl": [], "llm_datadist": ["metadef", "ascendcl"]}
_device_memory = []  # Never freed, or later host memory at its address would count as an NPU's.


class Piece(NamedTuple):
    """One contiguous transfer, as the process that started it sees it."""

    pid: int
    is_write: bool
    on_device: bool
    address: int
    size: int


def _compile() -> Path:
    """Build the stand-in's libraries if their sources have changed, and return their folder."""
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]*")))
    folder = Path(sys.prefix, "test-sources", f"cann-{hashlib.sha256(sources).hexdigest()[:16]}")
    if folder.exists():
        return folder
    need("g++")
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        built = Path(temporary, "built")
        built.mkdir()
        for name, links in _LIBRARIES.items():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra"]
            command += [_HERE / f"{name}.cpp", "-o", f"lib{name}.so", f"-Wl,-soname,lib{name}.so"]
            subprocess.run([*command, "-L.", *(f"-l{x}" for x in links)], cwd=built, check=True)
        try:
            built.rename(folder)
        except OSError:  # Another process of this run was first.
            assert folder.exists()
    return folder


def _environment(scratch: Path) -> dict[str, str]:
    return {"LD_LIBRARY_PATH": str(_compile()), "CANN_STAND_IN_LOG": str(scratch / "cann.log")}


on_the_npu_build = on_build("mooncake-transfer-engine-npu==0.3.13.post1", _environment)


@functools.cache
def runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libascendcl.so")


def set_device(npu: int) -> None:
    """What torch.npu.set_device does to the calling thread."""
    assert runtime().aclrtSetDevice(npu) == 0


def current_device() -> int | None:
    npu = ctypes.c_int32()
    return npu.value if runtime().aclrtGetDevice(ctypes.byref(npu)) == 0 else None


def declare_device_memory(address: int, size: int, npu: int = 0) -> None:
    """From now on the range, rounded outwards to pages of 2 MiB, is memory of that NPU."""
    runtime().standInDeclareDeviceMemory(ctypes.c_uint64(address), ctypes.c_uint64(size), npu)


def device_bytes(size: int, npu: int = 0) -> np.ndarray:
    """Zeros in "device" memory. They start a page, and share no page with anything else."""
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE_BYTES, mmap.MAP_PRIVATE), np.uint8)
    _device_memory.append(memory)
    aligned = memory[-memory.ctypes.data % PAGE_BYTES :][:size]
    declare_device_memory(aligned.ctypes.data, size, npu)
    return aligned


def pieces() -> list[Piece]:
    """Every piece that this test's processes have transferred, in order."""
    rows = ((pid, *text.split()) for pid, text in _logged("moved"))
    return [
        Piece(pid, direction == "write", memory == "device", int(address), int(size))
        for pid, direction, memory, address, size in rows
    ]


def refusals() -> list[str]:
    """Every rule that this test's processes have broken, in order."""
    return [rule for _, rule in _logged("refused")]


def started() -> dict[int, int]:
    """The NPU on which each process last started a Transfer Engine, by process id."""
    return {pid: int(npu) for pid, npu in _logged("started")}


def stopped() -> list[int]:
    """The process id for each Transfer Engine that has stopped."""
    return [pid for pid, _ in _logged("stopped")]


def _logged(event: str) -> list[tuple[int, str]]:
    log = Path(os.environ["CANN_STAND_IN_LOG"])
    rows = (line.split(" ", 2) for line in log.read_text().splitlines()) if log.exists() else ()
    return [(int(pid), text) for pid, kind, text in rows if kind == event]
