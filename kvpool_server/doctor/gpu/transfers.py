"""Checks which path, native or portable, reaches a device's memory, and then times that path."""

import threading
from collections.abc import Iterator

import torch

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._native import DataPlane
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.choice import choose_path
from kvpool_client._transfer.device.path import DevicePath
from kvpool_server.doctor.finding import Finding
from kvpool_server.doctor.gpu.rate import RateTest, check_rates
from kvpool_server.sizes import format_size

SEE_THE_DRIVER = "See whether nvidia-smi, rocm-smi or npu-smi reports a fault, and see dmesg."
_WORKER_THREADS = 4
_CLOSE_TIMEOUT_S = 20.0


def check_transfers(
    device: torch.device, settings: Settings, rate_test: RateTest
) -> Iterator[Finding]:
    """Opens the path as an agent would, which runs its self-test, and yields what it found."""
    plane = DataPlane(_WORKER_THREADS, settings.timeout_s)
    path = None
    try:
        path = choose_path(plane, device)
    except ConfigError as error:
        yield Finding("fail", f"{device} path", _why_no_path(error), SEE_THE_DRIVER)
    else:
        yield _describe_path(device, path)
        yield check_rates(plane, device, path, rate_test)
    finally:
        # Closing waits for every transfer, and those of a device that hangs never end.
        closing = threading.Thread(target=plane.close, daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT_S)
        if path and not closing.is_alive():
            path.close()


def _why_no_path(error: ConfigError) -> str:
    """Returns the error without its last sentence, which is the advice to run this command."""
    return str(error).rpartition(". ")[0]


def _describe_path(device: torch.device, path: DevicePath) -> Finding:
    check = f"{device} path"
    passed = f"it passed its self-test, and takes {format_size(path.device_bytes)} of the device"
    if not path.is_portable:
        return Finding("ok", check, f"native; {passed}")
    detail = f"portable, because {path.why_portable}; {passed}"
    if runtime.cuda_ordinal(device) is None:
        return Finding("ok", check, detail)
    fix = (
        "The native path is faster. It needs a GPU of compute capability 7.0 and a driver for "
        "CUDA 12.1, or later ones. If this host has those, report this line as a bug."
    )
    return Finding("warn", check, detail, fix)
