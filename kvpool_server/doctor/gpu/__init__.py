"""Checks each GPU or NPU: its free memory, its device path, its transfer rate and GPUDirect.

This is the only part of the server that imports torch, and only `kvpool doctor --gpu` loads it.
"""

from collections.abc import Callable, Collection, Iterator

import torch

from kvpool_client._common.config.settings import Settings
from kvpool_server.doctor.finding import Finding
from kvpool_server.doctor.gpu.devices import no_device_finding, visible_devices
from kvpool_server.doctor.gpu.gpudirect import check_gpudirect
from kvpool_server.doctor.gpu.rate import RateTest
from kvpool_server.doctor.gpu.transfers import SEE_THE_DRIVER, check_transfers
from kvpool_server.sizes import format_size

# For the device path's buffers, the rate test's cache, and the 128 MiB that pinning leaves free.
_NEEDED_BYTES = 320 << 20
_DEFAULT_RATE_TEST = RateTest()


def check_gpus(
    settings: Settings,
    protocols: Collection[str],
    *,
    list_devices: Callable[[], list[torch.device]] = visible_devices,
    rate_test: RateTest = _DEFAULT_RATE_TEST,
) -> Iterator[Finding]:
    """Yields the findings for every device.

    `protocols` are those that the pool uses between hosts. It is empty if they are unknown.
    """
    try:
        devices = list_devices()
    except Exception as error:
        fix = "Install the driver and libraries that this build of torch needs."
        yield Finding("fail", "GPU", f"torch cannot list the devices: {_first_line(error)}", fix)
        return
    if not devices:
        yield no_device_finding()
    for device in devices:
        try:
            yield from _check_device(device, settings, protocols, rate_test)
        except Exception as error:  # Drivers raise errors of many kinds. Other devices may work.
            if "out of memory" in str(error).lower():
                yield _device_is_full(device, "it ran out of memory")
            else:
                yield Finding("fail", f"{device} checks", _first_line(error), SEE_THE_DRIVER)


def _device_is_full(device: torch.device, cause: str) -> Finding:
    fix = (
        f"Free {format_size(_NEEDED_BYTES)} beside what torch takes to start, for example with a "
        "lower --gpu-memory-utilization, or run this before the engine starts."
    )
    return Finding("warn", f"{device} memory", f"not checked, since the card is full: {cause}", fix)


def _check_device(
    device: torch.device, settings: Settings, protocols: Collection[str], rate_test: RateTest
) -> Iterator[Finding]:
    module = torch.get_device_module(device)
    module.set_device(device)
    free_bytes, total_bytes = module.mem_get_info(device)
    memory = f"{format_size(free_bytes)} free of {format_size(total_bytes)}"
    if free_bytes < _NEEDED_BYTES:
        yield _device_is_full(device, memory)
        return
    yield Finding("ok", f"{device} memory", f"{module.get_device_name(device)}, with {memory}")
    try:
        yield from check_transfers(device, settings, rate_test)
        yield check_gpudirect(device, settings, protocols)
    finally:
        module.empty_cache()


def _first_line(error: Exception) -> str:
    """Returns the error's first line, since torch follows it with lines of general advice."""
    return str(error).partition("\n")[0] or type(error).__name__
