"""The environment variables through which the Transfer Engine is configured."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator

from kvpool_client._common.transfer_engine import machine

_TUNING = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": "1048576",
}
# Each of these picks a transport, whatever protocol the Transfer Engine is given. They may be meant
# for another Transfer Engine in this process, such as vLLM's own, so they are hidden during the
# start and not refused.
_TRANSPORT_SWITCHES = (
    "MC_FORCE_TCP",
    "MC_FORCE_HCA",
    "MC_FORCE_SHM",
    "MC_FORCE_MNNVL",
    "MC_FORCE_MUSA",
    "MC_INTRANODE_NVLINK",
    "MC_INTRA_NVLINK",
    "MC_USE_TENT",
    "MC_USE_TEV1",
    "MC_CXL_DEV_PATH",
    "USE_BAREX",
)
_lock = threading.Lock()


def set_default_tuning(protocol: str) -> None:
    """Set kvpool's defaults for the tuning variables that the user has not set."""
    # The NPU build logs a needless warning for every piece, unless the peer is on NPU 0.
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR" if protocol == "ascend" else "WARNING")
    for name, value in _TUNING.items():
        os.environ.setdefault(name, value)


def choose_gpudirect_method() -> None:
    """Select nvidia-peermem if it is loaded, else DMA-BUF, unless the user has chosen.

    The Transfer Engine's own default differs between its versions, and it reads the variable once
    in a process, as it starts. With DMA-BUF selected it refuses to open a NIC beside a GPU that
    lacks DMA-BUF, even for host memory.
    """
    if "WITH_NVIDIA_PEERMEM" not in os.environ:
        takes_dma_buf = not machine.has_nvidia_peermem() and machine.gpus_support_dma_buf()
        os.environ["WITH_NVIDIA_PEERMEM"] = "0" if takes_dma_buf else "1"


def relays_ascend_host_memory() -> bool:
    """Whether the user has asked CANN to pass host memory through buffers on the NPU."""
    return os.environ.get("ASCEND_BUFFER_POOL", "0:0") != "0:0"


def ascend_link_warning() -> str | None:
    """Return a warning if CANN is free to choose a link that cannot reach a node's segment."""
    is_chosen = os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1" or relays_ascend_host_memory()
    if is_chosen or "roce:" in os.environ.get("ASCEND_GLOBAL_RESOURCE_CONFIG", ""):
        return None
    return (
        "Within one server or supernode CANN chooses HCCS, which cannot reach a node's host "
        "memory. If nodes and engines share one, give them all HCCL_INTRA_ROCE_ENABLE=1 to use "
        "RoCE, or ASCEND_BUFFER_POOL=4:8 to relay through NPU memory."
    )


@contextlib.contextmanager
def variables_for_start(protocol: str, host: str, timeout_s: float) -> Iterator[None]:
    """Set what a Transfer Engine reads as it starts, and then put the user's values back."""
    wanted: dict[str, str | None] = dict.fromkeys(_TRANSPORT_SWITCHES)
    # Left alone, the Transfer Engine takes RDMA if it finds any, else TCP.
    if protocol == "engine-tcp":
        wanted["MC_FORCE_TCP"] = "1"
    elif protocol == "rdma":
        wanted["MC_FORCE_HCA"] = "1"
    wanted["MC_USE_IPV6"] = "1" if ":" in host else None
    # A call to a dead node spins on a whole core until it gives up.
    wanted["MC_TRANSFER_TIMEOUT"] = str(math.ceil(timeout_s))
    with _lock:
        before = {name: os.environ.get(name) for name in wanted}
        _apply(wanted)
        try:
            yield
        finally:
            _apply(before)


def _apply(variables: dict[str, str | None]) -> None:
    """Set environment variables, and unset those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
