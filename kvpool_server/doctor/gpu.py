"""Checks each GPU or NPU: its path and self-test, its rate against a plain copy, and GPUDirect.

It is the server's only module that imports torch, and only `kvpool doctor --gpu` loads it.
"""

import contextlib
import functools
import importlib
import importlib.util
import threading
import time
from collections.abc import Callable, Collection, Iterator

import torch

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import local_host_towards
from kvpool_client._common.transfer_engine import TransferEngine, machine
from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._memory.views import View
from kvpool_client._native import DataPlane
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.choice import choose_path
from kvpool_client._transfer.device.loopback import Loopback
from kvpool_client._transfer.device.path import DevicePath
from kvpool_client._transfer.handle import Result
from kvpool_server.doctor.finding import Finding
from kvpool_server.sizes import format_size

# The sample cache has the blocks of Llama-8B, and takes 64 MiB.
_LAYERS, _BLOCKS, _PAGE_BYTES = 32, 32, 64 << 10
# For the path's buffers and that cache, and the 128 MiB that pinning leaves free.
_NEEDED_BYTES = 320 << 20
_TRIAL_S, _TRIALS, _MOST_PASSES = 0.05, 3, 64
# Far below the target of 0.9, since an engine may be using the bus.
_LEAST_SHARE = 0.5
_WORKERS = 4
_PATIENCE_S = 20.0
_REGISTERED_BYTES = 2 << 20
_DIRECT_PROTOCOLS = ("rdma", "efa", "ascend")  # Those in which a NIC reads device memory.
_SEE_THE_DRIVER = "See whether nvidia-smi, rocm-smi or npu-smi reports a fault, and see dmesg."


def check_gpus(settings: Settings, protocols: Collection[str]) -> Iterator[Finding]:
    """`protocols` are those in use between hosts. It is empty if they are unknown."""
    try:
        devices = visible_devices()
    except Exception as error:
        fix = "Install the driver and libraries that this build of torch needs."
        yield Finding("fail", "GPU", f"torch cannot list the devices: {_first_line(error)}", fix)
        return
    if not devices:
        yield _no_device()
    for device in devices:
        try:
            yield from _check_device(device, settings, protocols)
        except Exception as error:  # Drivers raise errors of many kinds. Other devices may be well.
            if "out of memory" in str(error).lower():
                yield _full(device, "it ran out of memory")
            else:
                yield Finding("fail", f"{device} checks", _first_line(error), _SEE_THE_DRIVER)


def visible_devices() -> list[torch.device]:
    """ROCm's devices are "cuda" devices too."""
    kinds = ["cuda"]
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")  # It adds torch.npu.
        kinds.append("npu")
    modules = {kind: getattr(torch, kind) for kind in kinds}
    return [
        torch.device(kind, index)
        for kind, module in modules.items()
        if module.is_available()
        for index in range(module.device_count())
    ]


def _no_device() -> Finding:
    if torch.version.cuda or torch.version.hip or hasattr(torch, "npu"):
        fix = (
            "Run this on a host that has one, with a driver that is new enough for this torch. "
            "Give a container the device, as with --gpus, and check CUDA_VISIBLE_DEVICES."
        )
        return Finding("fail", "GPU", f"torch {torch.__version__} sees no GPU or NPU", fix)
    detail = f"torch {torch.__version__} is a build for CPUs, so it sees no GPU or NPU"
    fix = "Run this with the engine's Python, or install torch for CUDA or ROCm, or torch_npu."
    return Finding("fail", "GPU", detail, fix)


def _full(device: torch.device, cause: str) -> Finding:
    fix = (
        f"Free {format_size(_NEEDED_BYTES)} beside what torch takes to start, for example with a "
        "lower --gpu-memory-utilization, or run this before the engine starts."
    )
    return Finding("warn", f"{device} memory", f"not checked, since the card is full: {cause}", fix)


def _check_device(
    device: torch.device, settings: Settings, protocols: Collection[str]
) -> Iterator[Finding]:
    module = torch.get_device_module(device)
    module.set_device(device)
    free_bytes, total_bytes = module.mem_get_info(device)
    memory = f"{format_size(free_bytes)} free of {format_size(total_bytes)}"
    if free_bytes < _NEEDED_BYTES:
        yield _full(device, memory)
        return
    yield Finding("ok", f"{device} memory", f"{module.get_device_name(device)}, with {memory}")
    try:
        yield from _check_transfers(device, settings)
        yield _check_gpudirect(device, settings, protocols)
    finally:
        module.empty_cache()


def _check_transfers(device: torch.device, settings: Settings) -> Iterator[Finding]:
    plane = DataPlane(_WORKERS, settings.timeout_s)
    path = None
    try:
        path = choose_path(plane, device)
    except ConfigError as error:
        yield Finding("fail", f"{device} path", _why_no_path(error), _SEE_THE_DRIVER)
    else:
        yield _describe_path(device, path)
        yield _check_rates(plane, device, path)
    finally:
        # Closing waits for every transfer, and those of a device that hangs never end.
        closing = threading.Thread(target=plane.close, daemon=True)
        closing.start()
        closing.join(_PATIENCE_S)
        if path and not closing.is_alive():
            path.close()


def _why_no_path(error: ConfigError) -> str:
    """The error without its last sentence, which is the advice to run this command."""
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


def _check_rates(plane: DataPlane, device: torch.device, path: DevicePath) -> Finding:
    check = f"{device} rate"
    cache = torch.randint(0, 256, (_LAYERS, _BLOCKS, _PAGE_BYTES), dtype=torch.uint8, device=device)
    values = Blocks(Paged([View.of(layer) for layer in cache]), range(_BLOCKS)).values
    pinned = torch.empty_like(cache, device="cpu", pin_memory=device.type != "cpu")
    segment = Loopback(plane, values.stored_bytes // _BLOCKS, _BLOCKS)

    def move(is_put: bool, times: int) -> None:
        if set(segment.move(is_put, values, path, times=times)) != {Result.MOVED}:
            failure = f"a {'put' if is_put else 'get'} failed after the self-test had passed"
            raise RuntimeError("; ".join([failure, *plane.take_problems()]))

    def copy(is_put: bool, times: int) -> None:
        to, source = (pinned, cache) if is_put else (cache, pinned)
        for _ in range(times):
            to.copy_(source, non_blocking=True)
        runtime.record_event(device).synchronize()

    shares, details = [], []
    with contextlib.closing(segment):
        pinning_problem = "" if path.is_portable else _pin(plane, segment, path)
        for name, is_put in (("put", True), ("get", False)):
            moving_s, copying_s = (_pass_s(functools.partial(run, is_put)) for run in (move, copy))
            shares.append(copying_s / moving_s)
            rate = format_size(int(cache.nbytes / moving_s))
            details.append(f"{name} {rate}/s, which is {shares[-1]:.2f} of a plain pinned copy")
    detail = "; ".join(details)
    if pinning_problem:
        fix = "Free memory on the GPU and on the host, and raise any limit on locked memory."
        return Finding("warn", check, f"{detail}; {pinning_problem}", fix)
    if not path.is_portable and min(shares) < _LEAST_SHARE:
        fix = "Try again while the GPU and the host are idle, on the cores nearest to the GPU."
        return Finding("warn", check, detail, fix)
    return Finding("ok", check, detail)


def _pin(plane: DataPlane, segment: Loopback, path: DevicePath) -> str:
    """Waits until the segment is pinned. Returns why it is not, or an empty string."""
    segment.link.pin_for(path.native)
    deadline = time.monotonic() + _PATIENCE_S
    while segment.link.pinned_bytes < segment.size_bytes:
        if problems := plane.take_problems():
            return "; ".join(problems)
        if time.monotonic() > deadline:
            return f"the segment was not pinned within {_PATIENCE_S:.0f} s"
        time.sleep(0.01)
    return ""


def _pass_s(run: Callable[[int], None]) -> float:
    """The seconds of one pass in the best trial. `run` makes so many passes, and waits for them."""

    def trial(passes: int) -> float:
        started = time.perf_counter()
        run(passes)
        return (time.perf_counter() - started) / passes

    run(1)  # The first pass also takes page faults.
    passes = min(_MOST_PASSES, max(1, round(_TRIAL_S / trial(1))))
    return min(trial(passes) for _ in range(_TRIALS))


def _check_gpudirect(
    device: torch.device, settings: Settings, protocols: Collection[str]
) -> Finding:
    check = f"{device} GPUDirect"
    in_use = next((name for name in _DIRECT_PROTOCOLS if name in protocols), None)
    protocol = in_use or (None if settings.protocol else _possible_protocol(device))
    not_needed = "not needed for shm or tcp"
    if not protocol:
        return Finding("ok", check, not_needed)
    problem = _try_to_register(device, settings, protocol)
    if protocols and not in_use:  # The pool does not use it, so it can only be of interest.
        outcome = f"it would not work: {problem.fix}" if problem else "it would work"
        return Finding("ok", check, f"{not_needed}; with {protocol} {outcome}")
    if problem:
        return Finding(problem.state if in_use else "warn", check, problem.detail, problem.fix)
    size = format_size(_REGISTERED_BYTES)
    return Finding("ok", check, f"the Transfer Engine registered {size} of it for {protocol}")


def _possible_protocol(device: torch.device) -> str | None:
    if device.type == "npu":
        return "ascend"
    if not machine.can_open_rdma_devices():
        return None
    return "efa" if set(machine.rdma_drivers()) == {"efa"} else "rdma"


def _try_to_register(device: torch.device, settings: Settings, protocol: str) -> Finding | None:
    """What went wrong, if anything did. A registration that is refused only makes puts slower."""
    try:
        host = local_host_towards(settings.masters()[0])
    except OSError:  # No peer will connect, so any address of this host will do.
        host = "127.0.0.1"
    npu = device.index if device.type == "npu" else None
    try:
        engine = TransferEngine(protocol, host, settings.device_name, settings.timeout_s, npu)
    except ConfigError as error:
        return Finding("fail", "", f"not tried, since {protocol} does not start", str(error))
    alignment = engine.device_alignment
    buffer = torch.empty(_REGISTERED_BYTES + alignment, dtype=torch.uint8, device=device)
    address = View.of(buffer).address
    address += -address % alignment
    try:
        engine.register(address, _REGISTERED_BYTES, on_device=True)
    except ConfigError as error:
        detail = f"a NIC cannot read it, so puts by {protocol} are staged in host memory"
        return Finding("warn", "", detail, str(error))
    engine.unregister(address)
    return None


def _first_line(error: Exception) -> str:
    """torch follows a device's error with lines of general advice."""
    return str(error).partition("\n")[0] or type(error).__name__
