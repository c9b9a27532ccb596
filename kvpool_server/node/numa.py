"""Binds a node to one NUMA node."""

import ctypes
import os
import platform
from pathlib import Path

from kvpool_client._common.errors import ConfigError

_NODES = Path("/sys/devices/system/node")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_PREFERRED = 1  # A strict binding would answer a full NUMA node with a kill.


def bind(number: int) -> None:
    """This thread, those that it starts, and the pages that they take."""
    folder = _NODES / f"node{number}"
    if not folder.exists():
        known = sorted(int(path.name[4:]) for path in _NODES.glob("node[0-9]*"))
        raise ConfigError(f"--numa-node={number} is not one of this host's NUMA nodes, {known}.")
    cpus = {int(path.name[3:]) for path in folder.glob("cpu[0-9]*")} & os.sched_getaffinity(0)
    if cpus:
        os.sched_setaffinity(0, cpus)
    # Containers often forbid the policy. Pages then come from beside the CPUs, which is the same.
    if not (_prefer_memory(number) or cpus):
        raise ConfigError(
            f"--numa-node={number}: this process may use none of its CPUs, and may not set a "
            "memory policy. Widen its cpuset, or give it CAP_SYS_NICE."
        )


def _prefer_memory(number: int) -> bool:
    call = _SET_MEMPOLICY.get(platform.machine())
    mask = (1 << number).to_bytes(8 * (number // 64 + 2), "little")
    arguments = (ctypes.c_long(_MPOL_PREFERRED), mask, ctypes.c_ulong(number + 2))
    return call is not None and ctypes.CDLL(None).syscall(ctypes.c_long(call), *arguments) == 0
