"""Checks GPUDirect: whether a NIC can read a device's memory, which zero-copy puts need."""

from collections.abc import Collection

import torch

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import local_host_towards
from kvpool_client._common.transfer_engine import TransferEngine, machine
from kvpool_client._memory.views import View
from kvpool_server.doctor.finding import Finding
from kvpool_server.sizes import format_size

_REGISTERED_BYTES = 2 << 20
_DIRECT_PROTOCOLS = ("rdma", "efa", "ascend")  # Those in which a NIC reads device memory.


def check_gpudirect(
    device: torch.device, settings: Settings, protocols: Collection[str]
) -> Finding:
    """Registers device memory for the protocol in use, or else for one that this host could use."""
    check = f"{device} GPUDirect"
    in_use = next((name for name in _DIRECT_PROTOCOLS if name in protocols), None)
    protocol = in_use
    if not protocol and not settings.protocol:
        protocol = _possible_protocol(device)
    not_needed = "not needed for shm or tcp"
    if not protocol:
        return Finding("ok", check, not_needed)
    problem = _try_to_register(device, settings, protocol)
    if protocols and not in_use:  # The pool does not use it, so a problem is no fault.
        outcome = f"it would not work: {problem.fix}" if problem else "it would work"
        return Finding("ok", check, f"{not_needed}; with {protocol} {outcome}")
    if problem:
        return Finding(problem.state if in_use else "warn", check, problem.detail, problem.fix)
    size = format_size(_REGISTERED_BYTES)
    return Finding("ok", check, f"the Transfer Engine registered {size} of it for {protocol}")


def _possible_protocol(device: torch.device) -> str | None:
    """Returns the protocol by which this host's NICs could read the device, if there is one."""
    if device.type == "npu":
        return "ascend"
    if not machine.can_open_rdma_devices():
        return None
    return "efa" if set(machine.rdma_drivers()) == {"efa"} else "rdma"


def _try_to_register(device: torch.device, settings: Settings, protocol: str) -> Finding | None:
    """Returns what went wrong, or None. A refusal is a warning, as it only makes puts slower."""
    try:
        host = local_host_towards(settings.masters()[0])
    except OSError:  # No peer will connect, so any address of this host will do.
        host = "127.0.0.1"
    npu = device.index if device.type == "npu" else None
    try:
        transfer_engine = TransferEngine(
            protocol, host, settings.device_name, settings.timeout_s, npu
        )
    except ConfigError as error:
        return Finding("fail", "", f"not tried, since {protocol} does not start", str(error))
    alignment = transfer_engine.device_alignment
    buffer = torch.empty(_REGISTERED_BYTES + alignment, dtype=torch.uint8, device=device)
    address = View.of(buffer).address
    address += -address % alignment  # Rounds up.
    try:
        transfer_engine.register(address, _REGISTERED_BYTES, on_device=True)
    except ConfigError as error:
        detail = f"a NIC cannot read it, so puts by {protocol} are staged in host memory"
        return Finding("warn", "", detail, str(error))
    transfer_engine.unregister(address)
    return None
