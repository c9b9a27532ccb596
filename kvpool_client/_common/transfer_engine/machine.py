"""Inspects this machine's NICs, accelerators and limits, without importing torch."""

import ctypes
import importlib.util
import re
import resource
from pathlib import Path

ROOT = Path("/")  # Tests point it at a folder that describes another machine.

_CAP_IPC_LOCK = 14
_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
_FIRST_DRIVER_FOR_CUDA_13 = 580


def can_open_rdma_devices() -> bool:
    """Whether /dev has an RDMA device.

    A container sees its host's devices in /sys, but can open only those in its own /dev.
    """
    return any(ROOT.glob("dev/infiniband/uverbs*"))


def rdma_drivers() -> list[str]:
    """The kernel driver of each RDMA device, such as "mlx5_core" or "efa"."""
    devices = ROOT.glob("sys/class/infiniband/*")
    return [(device / "device/driver").resolve().name for device in devices]


def has_npu() -> bool:
    return (ROOT / "dev/davinci_manager").exists()


def has_amd_gpu() -> bool:
    return (ROOT / "dev/kfd").exists()


def cuda_major_version() -> int | None:
    """Return the installed torch's CUDA version, or else the newest that the driver runs.

    Return None if there is no NVIDIA driver.
    """
    driver = re.search(r"\s(\d{3,})\.\d+", _read(ROOT / "proc/driver/nvidia/version"))
    if not driver and not (ROOT / "dev/nvidiactl").exists():
        return None
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        versions = _read(Path(torch.origin).with_name("version.py"))
        if cuda := re.search(r"^cuda\b.*= *['\"](\d+)", versions, re.MULTILINE):
            return int(cuda[1])
    return 13 if driver and int(driver[1]) >= _FIRST_DRIVER_FOR_CUDA_13 else 12


def has_nvidia_peermem() -> bool:
    """Whether the kernel module is loaded, under its present name or its former one."""
    return any((ROOT / "sys/module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def gpus_support_dma_buf() -> bool:
    """Whether there are NVIDIA GPUs, and all can export memory as DMA-BUF. It starts the driver."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    status = cuda.cuInit(0)
    if status == 0:
        status = cuda.cuDeviceGetCount(ctypes.byref(count))
    if status != 0:
        return False

    def supports(ordinal: int) -> bool:
        device, answer = ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        attribute = _CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
        cuda.cuDeviceGetAttribute(ctypes.byref(answer), attribute, device)
        return answer.value == 1

    return count.value > 0 and all(map(supports, range(count.value)))


def locked_memory_limit() -> int | None:
    """The bytes that this process may pin, or None if nothing limits it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = int(_process_status("CapEff"), 16)
    may_lock_any = capabilities & (1 << _CAP_IPC_LOCK)
    if limit == resource.RLIM_INFINITY or may_lock_any:
        return None
    return limit


def pinned_bytes() -> int:
    """The bytes that this process has pinned, which count against the limit on locked memory."""
    return int(_process_status("VmPin")) << 10


def _process_status(field: str) -> str:
    found = re.search(rf"^{field}:\s*(\w+)", _read(ROOT / "proc/self/status"), re.MULTILINE)
    return found[1] if found else "0"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
