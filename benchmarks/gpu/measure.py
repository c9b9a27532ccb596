"""Measures one layout. Each way of copying is a contestant, and takes a turn in each round."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.gpu.client import BenchmarkFailed, PoolCopier
from benchmarks.gpu.layouts import Cache, Layout
from benchmarks.gpu.timing import Copier, Direction, count_lasting, time_passes
from benchmarks.gpu.torch_work import MatrixProducts, PinnedCopy
from benchmarks.harness import MIB, busy_thread, kvpool_cluster

ONE_WAY: tuple[Direction, ...] = ("put", "get")


@dataclass(frozen=True)
class Plan:
    """The sizes and durations of the measurements."""

    is_gpu: bool
    batch_bytes: int  # More than the device's own caches hold.
    trial_s: float = 0.3  # Long against the 5 ms that a thread may wait for the GIL.
    rounds: int = 7
    matrix_size: int = 8192


ON_GPU = Plan(is_gpu=True, batch_bytes=256 * MIB, rounds=5)  # Its rounds have more turns.
ON_STAND_IN = Plan(is_gpu=False, batch_bytes=64 * MIB)


@dataclass
class Samples:
    """A layout's measurements. Each list has an entry for each round."""

    # Both by contestant and direction.
    bytes_per_s: dict[tuple[str, Direction], list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The time of the matrix products beside the contestant, over their time alone.
    product_time: dict[tuple[str, Direction], list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )
    errors: list[str] = field(default_factory=list)  # Those that did not spoil the other figures.


def measure(layout: Layout, device: torch.device, plan: Plan) -> Samples:
    """Raises BenchmarkFailed if the native path cannot be measured, or moves a wrong byte."""
    batch_blocks = max(1, plan.batch_bytes // layout.block_bytes)
    on_device, on_host = (Cache(layout, batch_blocks, place) for place in (device, None))
    batch_bytes = batch_blocks * layout.block_bytes
    # Room for a batch that is being put, and another that is being read meanwhile.
    segment_bytes = on_host.source.values.stored_bytes * 9 // 4
    with kvpool_cluster() as cluster, contextlib.ExitStack() as clients:
        address = cluster.serve(segment_bytes, "--client-cap", segment_bytes).address

        def connect(cache: Cache) -> PoolCopier:
            return clients.enter_context(contextlib.closing(PoolCopier(address, cache)))

        native, host = connect(on_device), connect(on_host)
        native.use_native_path(device)
        rounds = _Rounds(plan, batch_bytes)
        rounds.add_rates("native", native, ONE_WAY, is_also_busy=True)
        rounds.add_rates("host", host, ONE_WAY, is_also_busy=True)
        if plan.is_gpu:
            pinned = PinnedCopy(batch_bytes, device)
            rounds.add_rates("pinned", pinned, (*ONE_WAY, "both"))
            rounds.add_rates("native", native, ("both",))
            products = MatrixProducts(plan.matrix_size, plan.trial_s, device)
            rounds.add_products(products, {"native": native, "pinned": pinned})
            try:
                portable = connect(on_device)
                portable.use_portable_path(device)
                rounds.add_rates("portable", portable, ONE_WAY)
            except BenchmarkFailed as error:
                rounds.samples.errors.append(f"the portable path was not measured: {error}")
        rounds.run()
        return rounds.samples


class _Rounds:
    """A list of the turns that make up a round, and the samples that they have taken so far."""

    def __init__(self, plan: Plan, batch_bytes: int) -> None:
        self._plan, self._batch_bytes = plan, batch_bytes
        self._turns: list[Callable[[], None]] = []
        self.samples = Samples()

    def add_rates(
        self,
        name: str,
        copier: Copier,
        directions: tuple[Direction, ...],
        is_also_busy: bool = False,
    ) -> None:
        """Adds a turn that measures a copier's rates, and optionally one beside a busy thread.

        A faster copier makes more passes, so that all trials last about as long.
        """
        counts = {
            direction: count_lasting(
                self._plan.trial_s, functools.partial(_time_trial, copier, direction)
            )
            for direction in directions
        }

        def take_turn(name: str, beside: Callable[[], Any]) -> None:
            for direction, count in counts.items():
                moved_bytes = count * self._batch_bytes * (2 if direction == "both" else 1)
                seconds = _time_trial(copier, direction, count, beside)
                self.samples.bytes_per_s[name, direction].append(moved_bytes / seconds)

        self._turns.append(functools.partial(take_turn, name, contextlib.nullcontext))
        if is_also_busy:
            self._turns.append(functools.partial(take_turn, f"{name}, busy", busy_thread))

    def add_products(self, products: MatrixProducts, copiers: dict[str, Copier]) -> None:
        """Adds a turn that measures how much each copier slows the matrix products."""
        order = [*copiers.items()]

        def take_turn() -> None:
            alone_s, _ = products.time_beside(())
            for name, copier in order:
                for direction in ONE_WAY:
                    with copier.moving(direction) as starters:
                        seconds, pass_count = products.time_beside(starters)
                    self.samples.product_time[name, direction].append(seconds / alone_s)
                    rate = pass_count * self._batch_bytes / seconds
                    self.samples.bytes_per_s[f"{name}, products", direction].append(rate)
            order.reverse()  # A GPU slows as it warms, so neither may always go last.

        self._turns.append(take_turn)

    def run(self) -> None:
        for _ in range(self._plan.rounds):
            for take_turn in self._turns:
                take_turn()
            self._turns.reverse()  # So that no contestant always follows the same other one.


def _time_trial(
    copier: Copier,
    direction: Direction,
    pass_count: int,
    beside: Callable[[], Any] = contextlib.nullcontext,
) -> float:
    with copier.moving(direction) as starters, beside():
        return time_passes(starters, pass_count)
