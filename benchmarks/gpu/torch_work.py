"""Provides the GPU work that kvpool is compared with: a pinned copy, and matrix products."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from benchmarks.gpu.timing import POLL_S, Direction, Pass, StartPass, count_lasting, wait_for
from kvpool_client._transfer.device import runtime

_PASSES_IN_FLIGHT = 8


class _StreamWork:
    """A Pass that is done when the work now queued on the current stream is done."""

    def __init__(self, device: torch.device) -> None:
        self._event = runtime.record_event(device)

    @property
    def done(self) -> bool:
        return bool(self._event.query())


class _OneWayCopy:
    """Copies one tensor to another, on a stream of its own."""

    def __init__(self, to: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
        self._to, self._source, self._device = to, source, device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()

    def start(self) -> Pass:
        with self._module.stream(self._stream):
            self._to.copy_(self._source, non_blocking=True)
            return _StreamWork(self._device)


class PinnedCopy:
    """A Copier whose pass is one DMA of contiguous bytes, to or from pinned host memory."""

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        shape, can_pin = (2, size_bytes), device.type != "cpu"
        on_host = torch.zeros(shape, dtype=torch.uint8, device="cpu", pin_memory=can_pin)
        on_device = torch.zeros(shape, dtype=torch.uint8, device=device)
        runtime.record_event(device).synchronize()  # The copies' streams do not follow this one.
        put = _OneWayCopy(on_host[0], on_device[0], device).start
        get = _OneWayCopy(on_device[1], on_host[1], device).start
        self._starters: dict[str, list[StartPass]] = {
            "put": [put],
            "get": [get],
            "both": [put, get],
        }

    @contextlib.contextmanager
    def moving(self, direction: Direction) -> Iterator[Sequence[StartPass]]:
        yield self._starters[direction]


class MatrixProducts:
    """A fixed run of products of square matrices, which keeps the whole GPU busy.

    They have a stream of their own, since a transfer waits for the work on the current stream.
    """

    def __init__(self, size: int, seconds: float, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._matrices = torch.randn(3, size, size, dtype=torch.float16, device=device).unbind()
        runtime.record_event(device).synchronize()
        self._stream = self._module.Stream()
        self._count = count_lasting(seconds, lambda count: self._time(count, ())[0])

    def time_beside(self, starters: Sequence[StartPass]) -> tuple[float, int]:
        """Runs the products beside continuous passes. Returns the seconds and the passes done."""
        return self._time(self._count, starters)

    def _time(self, count: int, starters: Sequence[StartPass]) -> tuple[float, int]:
        passes: deque[Pass] = deque()

        def replace_ended_passes() -> int:
            ended = 0
            while passes and passes[0].done:
                passes.popleft()
                ended += 1
            for _ in range(_PASSES_IN_FLIGHT - len(passes)):
                passes.extend(start() for start in starters)
            return ended

        replace_ended_passes()
        started, ended_passes = time.perf_counter(), 0
        left, right, result = self._matrices
        for _ in range(count):
            with self._module.stream(self._stream):
                torch.mm(left, right, out=result)
            ended_passes += replace_ended_passes()
        with self._module.stream(self._stream):
            products = _StreamWork(self._device)
        while not products.done:
            time.sleep(POLL_S)
            ended_passes += replace_ended_passes()
        seconds = time.perf_counter() - started
        wait_for(passes)
        return seconds, ended_passes
