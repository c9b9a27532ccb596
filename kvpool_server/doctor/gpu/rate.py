"""Times puts and gets on a device, and compares them with a plain copy to pinned memory."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._memory.views import View
from kvpool_client._native import DataPlane
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.loopback import Loopback
from kvpool_client._transfer.device.path import DevicePath
from kvpool_client._transfer.handle import Result
from kvpool_server.doctor.finding import Finding
from kvpool_server.sizes import format_size

# The sample cache has the blocks of Llama-8B.
_LAYERS = 32
_PAGE_BYTES = 64 << 10
_TRIALS = 3
_TRIAL_S = 0.05
_PIN_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class RateTest:
    """How much the rate test moves, and the rate below which it warns."""

    blocks: int = 32  # Of 2 MiB each. A pass moves all of them once.
    max_passes: int = 64  # In one trial.
    # The least acceptable rate, as a share of a plain pinned copy's. It is far below the target of
    # 0.9, since an engine may be using the bus.
    min_share: float = 0.5


def check_rates(
    plane: DataPlane, device: torch.device, path: DevicePath, test: RateTest
) -> Finding:
    """Moves a sample cache to and from a segment in this process, and reports both rates."""
    check = f"{device} rate"
    shape = (_LAYERS, test.blocks, _PAGE_BYTES)
    cache = torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
    values = Blocks(Paged([View.of(layer) for layer in cache]), range(test.blocks)).values
    pinned = torch.empty_like(cache, device="cpu", pin_memory=device.type != "cpu")
    segment = Loopback(plane, values.stored_bytes // test.blocks, test.blocks)

    def move(is_put: bool, times: int) -> None:
        if set(segment.transfer(is_put, values, path, times=times)) != {Result.MOVED}:
            failure = f"a {'put' if is_put else 'get'} failed after the self-test had passed"
            raise RuntimeError("; ".join([failure, *plane.take_problems()]))

    def copy(is_put: bool, times: int) -> None:
        to, source = (pinned, cache) if is_put else (cache, pinned)
        for _ in range(times):
            to.copy_(source, non_blocking=True)
        runtime.record_event(device).synchronize()

    shares = []
    details = []
    with contextlib.closing(segment):
        pinning_problem = "" if path.is_portable else _pin(plane, segment, path)
        for name, is_put in (("put", True), ("get", False)):
            moving_s = _seconds_per_pass(functools.partial(move, is_put), test.max_passes)
            copying_s = _seconds_per_pass(functools.partial(copy, is_put), test.max_passes)
            shares.append(copying_s / moving_s)
            rate = format_size(int(cache.nbytes / moving_s))
            details.append(f"{name} {rate}/s, which is {shares[-1]:.2f} of a plain pinned copy")
    detail = "; ".join(details)
    if pinning_problem:
        fix = "Free memory on the GPU and on the host, and raise any limit on locked memory."
        return Finding("warn", check, f"{detail}; {pinning_problem}", fix)
    if not path.is_portable and min(shares) < test.min_share:
        fix = "Try again while the GPU and the host are idle, on the cores nearest to the GPU."
        return Finding("warn", check, detail, fix)
    return Finding("ok", check, detail)


def _pin(plane: DataPlane, segment: Loopback, path: DevicePath) -> str:
    """Waits until the segment is pinned. Returns why it is not, or an empty string."""
    segment.link.pin_for(path.native)
    deadline = time.monotonic() + _PIN_TIMEOUT_S
    while segment.link.pinned_bytes < segment.size_bytes:
        if problems := plane.take_problems():
            return "; ".join(problems)
        if time.monotonic() > deadline:
            return f"the segment was not pinned within {_PIN_TIMEOUT_S:.0f} s"
        time.sleep(0.01)
    return ""


def _seconds_per_pass(run: Callable[[int], None], max_passes: int) -> float:
    """Returns the time of one pass in the best trial. `run(n)` makes n passes and waits."""

    def trial(passes: int) -> float:
        started = time.perf_counter()
        run(passes)
        return (time.perf_counter() - started) / passes

    run(1)  # The first pass also takes page faults.
    passes = min(max_passes, max(1, round(_TRIAL_S / trial(1))))
    return min(trial(passes) for _ in range(_TRIALS))
