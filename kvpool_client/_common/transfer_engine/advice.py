"""The advice in the error messages for calls that the Transfer Engine refuses.

Its own error codes seldom name the cause. Each text is returned without its last full stop.
"""

import os

from kvpool_client._common.transfer_engine import build, machine

_ERR_ADDRESS_OVERLAPPED = -7


def after_failed_start(protocol: str) -> str:
    if protocol == "ascend":
        return (
            "Check that /etc/hccn.conf exists, that the address is one of this host's, and that "
            "the NPU's ports above ASCEND_BASE_PORT are free"
        )
    if protocol == "engine-tcp":
        return "Check that a port from MC_MIN_RPC_PORT to MC_MAX_RPC_PORT is free"
    if protocol == "efa":
        return "Check that libfabric is 1.18 or later, and that fi_info -p efa lists the devices"
    return "Check that device_name names devices whose ports are up, as ibv_devinfo shows"


def for_unreadable_device_memory(protocol: str) -> str:
    if protocol == "engine-tcp":
        return "Protocol engine-tcp reads only host memory. Use rdma, efa or ascend"
    extra = build.suitable_extra(protocol)
    wanted = "an extra for your GPU" if extra.endswith("-cpu") else f"the extra {extra}"
    return (
        "GPUDirect needs a CUDA or ROCm build of the Transfer Engine, and this one is for CPUs. "
        f"Install {wanted} in its place"
    )


def after_failed_registration(
    protocol: str, code: int, size_bytes: int, *, on_device: bool, is_cuda: bool
) -> str:
    """Return the likely cause and the fix, given the Transfer Engine's error `code`."""
    if code == _ERR_ADDRESS_OVERLAPPED:
        return "It overlaps memory that is registered already. Register each range once"
    if protocol == "ascend":
        return (
            "CANN limits the number and total size of registered ranges, and takes device memory "
            "only from the Transfer Engine's own NPU. Register less, and see CANN's log in "
            "~/ascend/log"
        )
    if on_device:
        return _gpudirect_needs(protocol, is_cuda)
    limit = machine.locked_memory_limit()
    # Each NIC pins the range anew, and each time counts against the limit.
    needed_bytes = machine.pinned_bytes() + size_bytes * max(1, len(machine.rdma_drivers()))
    if protocol != "engine-tcp" and limit is not None and limit < needed_bytes:
        return (
            f"This process may lock only {limit} bytes. Raise that limit (ulimit -l), or give the "
            "container IPC_LOCK"
        )
    return (
        "The limit on locked memory is not the cause. A NIC maps a limited number of pages, so "
        "use huge pages or a smaller size, and see the Transfer Engine's log"
    )


def _gpudirect_needs(protocol: str, is_cuda: bool) -> str:
    if not is_cuda:
        return "The GPU's driver must share its memory with the NIC, by DMA-BUF or peer memory"
    if protocol == "efa":
        return (
            "GPUDirect over EFA needs an instance type that has it, and a libfabric that was built "
            "with CUDA, as AWS's EFA installer's is"
        )
    loaded = "loaded" if machine.has_nvidia_peermem() else "not loaded"
    setting = os.environ.get("WITH_NVIDIA_PEERMEM", "not set")
    return (
        "GPUDirect needs either the kernel module nvidia-peermem (modprobe nvidia-peermem) with "
        "WITH_NVIDIA_PEERMEM=1, or DMA-BUF with WITH_NVIDIA_PEERMEM=0, which takes NVIDIA's open "
        f"kernel modules and Linux 5.12. Here the module is {loaded}, and the variable is {setting}"
    )
