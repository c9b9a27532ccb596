"""Runs a workload through the master's real table, with one segment of memory and one of disk.

Requests run one at a time, and each copy between the tiers ends at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import COPY_S, NAMESPACE_ID_BYTES, TICKET
from kvpool_server.master._table import Caller, CopyPurpose, EvictionPolicy, Table
from kvpool_server.plan.workload import SizedRequest, Workload
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.replay.player import keys_of
from kvpool_server.sizes import LARGEST_BYTES

_MEMORY_SLOT, _DISK_SLOT = 0, 1
_BLOCKS, _CHECKPOINTS = (bytes([number]) * NAMESPACE_ID_BYTES for number in (0, 1))
_GAP_MS = 3000  # Longer than a lease: each request is over before the next begins.

_Tickets = npt.NDArray[np.void]


@dataclass(frozen=True)
class Prediction:
    """What one size of pool would do. docs/sizing.md describes the fields."""

    memory_bytes: int
    disk_bytes: int
    hit_rate: float
    prefill_saved: float
    saved_tokens: int
    evictions: int
    read_bytes_per_s: float | None
    write_bytes_per_s: float | None
    disk_read_bytes_per_s: float | None
    disk_write_bytes_per_s: float | None


class SimulatedPool:
    """A table, and the calls that the connector would make on it."""

    def __init__(self, memory_bytes: int, disk_bytes: int, eviction: str) -> None:
        self._table = table = Table(0, EvictionPolicy[eviction], copy_timeout_s=COPY_S)
        table.client_cap_bytes = LARGEST_BYTES  # This one client stands for many.
        table.add_segment(_MEMORY_SLOT, memory_bytes)
        if disk_bytes:
            table.add_segment(_DISK_SLOT, disk_bytes, is_disk=True)
            table.pair_segments(_MEMORY_SLOT, _DISK_SLOT)
        self._has_disk = bool(disk_bytes)
        self._caller = Caller()
        self._now_ms = 0
        self.hit_tokens = 0
        self.loaded_tokens = 0  # Those of the hits that the engines' own caches lacked.
        self.read_bytes = 0
        self.disk_read_bytes = 0

    @property
    def written_bytes(self) -> int:
        return self._table.totals.stored_bytes

    @property
    def disk_written_bytes(self) -> int:
        return self._table.copy_totals.copied_bytes[CopyPurpose.save.value]

    @property
    def evictions(self) -> int:
        """From the disk, or from memory if there is none."""
        table = self._table
        return table.copy_totals.disk_evictions if self._has_disk else table.totals.evicted_blocks

    def preload(self, requests: Sequence[SizedRequest]) -> None:
        """Store the blocks that a captured pool had before its trace began, as far as hits show."""
        if not any(request.found_blocks for request in requests):
            return
        seen: set[int] = set()
        earlier = []
        for request in requests:
            if not seen.issuperset(request.ids[: request.found_blocks].tolist()):
                earlier.append(request)
            seen.update(request.ids[: request.stored_blocks].tolist())
        for request in reversed(earlier):  # So that those needed first are the most recent.
            self._next_request()
            self._store(_BLOCKS, request.ids, 0, request.found_blocks, request.sizes.block_bytes)
            self._store_checkpoint(request, request.found_blocks)

    def serve(self, request: SizedRequest) -> None:
        self._next_request()
        sizes, prompt = request.sizes, request.ids[: request.prompt_blocks]
        held = request.held_tokens // sizes.block_tokens
        blocks = self._locate(_BLOCKS, prompt if sizes.block_bytes else prompt[:0])
        is_present = blocks["write_id"] != 0
        if not request.needs_prefix:
            blocks = blocks[is_present]
            hit = junction = len(blocks)
        else:
            hit = junction = len(blocks) if is_present.all() else int(is_present.argmin())
        if sizes.checkpoint_blocks:
            checkpoints = self._locate(_CHECKPOINTS, prompt)
            usable = checkpoints[:junction] if sizes.block_bytes else checkpoints
            hit = _last_checkpoint(usable, sizes.checkpoint_blocks)
            self._read(checkpoints[max(held, hit - sizes.checkpoint_blocks) : hit])
        self._read(blocks[held:hit])
        self.hit_tokens += hit * sizes.block_tokens
        self.loaded_tokens += max(0, hit * sizes.block_tokens - request.held_tokens)
        self._finish_copies()

        prompt_end = min(request.prompt_blocks, request.stored_blocks)
        self._store(_BLOCKS, request.ids, 0, prompt_end, sizes.block_bytes)
        self._store(_BLOCKS, request.ids, prompt_end, request.stored_blocks, sizes.block_bytes)
        start = max(hit, held)
        for position in sorted({start, max(start, junction), len(prompt), len(request.ids)}):
            if position <= request.stored_blocks:
                self._store_checkpoint(request, position)

    def _next_request(self) -> None:
        self._now_ms += _GAP_MS
        self._table.advance(self._now_ms)

    def _locate(self, namespace_id: bytes, ids: TracePrompt) -> _Tickets:
        return np.frombuffer(
            self._table.locate(namespace_id, keys_of(ids), self._caller)[1], TICKET
        )

    def _read(self, tickets: _Tickets) -> None:
        self.read_bytes += int(tickets["size"].sum())
        if self._has_disk:
            self.disk_read_bytes += int(tickets["size"][tickets["node"] == _DISK_SLOT].sum())

    def _store_checkpoint(self, request: SizedRequest, position: int) -> None:
        sizes = request.sizes
        start = max(0, position - sizes.checkpoint_blocks)
        size, is_window = sizes.checkpoint_block_bytes, sizes.checkpoint_blocks > 1
        self._store(_CHECKPOINTS, request.ids, start, position, size, has_parent=is_window)

    def _store(
        self,
        namespace_id: bytes,
        ids: TracePrompt,
        start: int,
        end: int,
        size: int,
        has_parent: bool = True,
    ) -> None:
        """Put these blocks of a request. A state has no parent, since it needs no earlier one."""
        if start >= end or not size:
            return
        keys, count = keys_of(ids[start:end]), end - start
        parent = keys_of(ids[start - 1 : start]) if start and has_parent else b""
        _, tickets, _, _ = self._table.reserve(
            namespace_id,
            keys,
            size.to_bytes(4, "little") * count,
            parent,
            (1, 1),
            1000,
            self._caller,
        )
        write_ids = np.frombuffer(tickets, TICKET)["write_id"].tobytes()
        self._table.commit(namespace_id, keys, write_ids, b"\1" * count)
        self._finish_copies()

    def _finish_copies(self) -> None:
        while self._table.has_work:
            self._table.sweep()
            for number, _, target, _, _ in self._table.plan_copies():
                self._table.finish_copy(number, target, True)


def _last_checkpoint(tickets: _Tickets, checkpoint_blocks: int) -> int:
    """The last position, in blocks, before which a whole checkpoint is present. 0 if none is."""
    present = np.concatenate([[0], np.cumsum(tickets["write_id"] != 0)])
    ends = np.arange(len(present))
    starts = np.maximum(0, ends - checkpoint_blocks)
    return int(ends[present - present[starts] == ends - starts][-1])


def predict(
    workload: Workload,
    memory_bytes: int,
    disk_bytes: int,
    eviction: str,
    on_progress: Callable[[float], None] | None = None,
) -> Prediction:
    """Serve the workload from a new pool. `on_progress` is given the fraction done."""
    pool = SimulatedPool(memory_bytes, disk_bytes, eviction)
    pool.preload(workload.requests)
    preloaded_bytes, disk_preloaded_bytes = pool.written_bytes, pool.disk_written_bytes
    for done, request in enumerate(workload.requests, 1):
        pool.serve(request)
        if on_progress:
            on_progress(done / len(workload.requests))

    def rate(size_bytes: int) -> float | None:
        return size_bytes / workload.duration_s if workload.duration_s else None

    return Prediction(
        memory_bytes=memory_bytes,
        disk_bytes=disk_bytes,
        hit_rate=pool.hit_tokens / (workload.full_block_tokens or 1),
        prefill_saved=pool.loaded_tokens / (workload.prompt_tokens or 1),
        saved_tokens=pool.loaded_tokens,
        evictions=pool.evictions,
        read_bytes_per_s=rate(pool.read_bytes),
        write_bytes_per_s=rate(pool.written_bytes - preloaded_bytes),
        disk_read_bytes_per_s=rate(pool.disk_read_bytes),
        disk_write_bytes_per_s=rate(pool.disk_written_bytes - disk_preloaded_bytes),
    )
