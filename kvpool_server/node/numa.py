"""Binds a node's threads and memory to one NUMA node."""

import ctypes
import os
import platform
from pathlib import Path

from kvpool_client._common.errors import ConfigError

_NUMA_NODES = Path("/sys/devices/system/node")
_SET_MEMPOLICY_SYSCALLS = {"x86_64": 238, "aarch64": 237}
_MPOL_PREFERRED = 1  # With a strict binding, the kernel kills a process whose NUMA node is full.


def bind(number: int) -> None:
    """Bind this thread, the threads that it starts, and the pages that they allocate."""
    folder = _NUMA_NODES / f"node{number}"
    if not folder.exists():
        known = sorted(
            int(path.name.removeprefix("node")) for path in _NUMA_NODES.glob("node[0-9]*")
        )
        raise ConfigError(f"--numa-node={number} is not one of this host's NUMA nodes, {known}.")
    cpus = {int(path.name.removeprefix("cpu")) for path in folder.glob("cpu[0-9]*")}
    cpus &= os.sched_getaffinity(0)
    if cpus:
        os.sched_setaffinity(0, cpus)
    # Containers often forbid memory policies. The affinity is then enough, since the kernel takes
    # pages from the NUMA node of the CPU that asks for them.
    has_policy = _prefer_memory(number)
    if not (has_policy or cpus):
        raise ConfigError(
            f"--numa-node={number}: this process may use none of its CPUs, and may not set a "
            "memory policy. Widen its cpuset, or give it CAP_SYS_NICE."
        )


def _prefer_memory(number: int) -> bool:
    """Call set_mempolicy(2) for this NUMA node, and return whether it worked."""
    syscall = _SET_MEMPOLICY_SYSCALLS.get(platform.machine())
    if syscall is None:
        return False
    mask = (1 << number).to_bytes(8 * (number // 64 + 2), "little")
    arguments = (ctypes.c_long(_MPOL_PREFERRED), mask, ctypes.c_ulong(number + 2))
    return bool(ctypes.CDLL(None).syscall(ctypes.c_long(syscall), *arguments) == 0)
