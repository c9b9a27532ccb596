"""One thread's buffers, and what it does with a chunk of blocks that are all on one node."""

import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvpool_client._contract import TICKET
from kvpool_client._device.checksum import checksums
from kvpool_client._device.gather import Gatherer
from kvpool_client._device.routes import NicRoute, Piece, Route
from kvpool_client._device.streams import wait_for_stream
from kvpool_client._errors import ConfigError
from kvpool_client._memory import View
from kvpool_client._move import Move, Result
from kvpool_client._native import Values
from kvpool_client._paged import Blocks, Ints, Paged, Share
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._traffic import TrafficLog
from kvpool_client._transports.engine import EngineTransport, LocalEngine

logger = logging.getLogger(__name__)

CHUNK_BYTES = 32 << 20
Results = npt.NDArray[np.uint8]
StartOnHost = Callable[[pb.Request, pb.Reply, Values], Move]


class Rows:
    """A cache's blocks as dense rows: the parts that it holds, then their checksums."""

    def __init__(self, paged: Paged) -> None:
        self.gatherer = Gatherer(paged)
        self.parts = paged.parts()
        layout = paged.layout
        part_count = (layout.stored_bytes - layout.payload_bytes) // 8
        self.share = Share(self.parts.tolist(), part_count, layout.payload_bytes)
        self.stored_bytes = layout.stored_bytes
        self.sums_on_device = not (self.parts[:, 2] % 8).any()
        self.payload_bytes = self.gatherer.row_bytes
        self.row_bytes = self.payload_bytes + -self.payload_bytes % 8 + 8 * len(self.parts)
        self.per_chunk = max(1, CHUNK_BYTES // self.row_bytes)
        ranges = [(offset, size) for _, offset, size in self.share.parts]
        ranges += [(layout.payload_bytes + 8 * index, 8) for index, *_ in self.share.parts]
        self._ranges: list[tuple[int, int]] = []  # Of the stored block, in the row's order.
        for offset, size in ranges:
            if self._ranges and sum(self._ranges[-1]) == offset:
                offset, size = self._ranges[-1][0], self._ranges.pop()[1] + size
            self._ranges.append((offset, size))

    def pieces(self, reply: pb.Reply) -> list[Piece]:
        all_extents = np.frombuffer(reply.extents, np.uint64).reshape(-1, 2)
        pieces, start = [], 0
        for _, first, size, _, count in np.frombuffer(reply.tickets, TICKET).tolist():
            extents = [(first, size)] if count == 1 else all_extents[first : first + count].tolist()
            for offset, missing in self._ranges:
                for at, length in extents:
                    if (taken := min(missing, length - offset)) > 0:
                        pieces.append((start, at + offset, taken))
                        start, missing = start + taken, missing - taken
                    offset = max(0, offset - length)
        return pieces


@dataclass(frozen=True)
class Chunk:
    rows: Rows
    request: pb.Request
    reply: pb.Reply
    block_ids: Ints

    @property
    def is_put(self) -> bool:
        return self.request.HasField("reserve")


class Porter:
    def __init__(self, device: torch.device, on_host: StartOnHost, traffic: TrafficLog) -> None:
        self._device, self._on_host, self._traffic = device, on_host, traffic
        self._buffer = self._bounce = torch.empty(0, dtype=torch.uint8)
        self._bounced = weakref.WeakKeyDictionary[Rows, Paged]()
        self._windows: dict[LocalEngine, torch.Tensor | None] = {}

    def nic_route(self, transport: EngineTransport, rows: Rows) -> Route | None:
        engine, size = transport.engine, max(CHUNK_BYTES, rows.row_bytes)
        if engine not in self._windows:
            window = torch.empty(size, dtype=torch.uint8, device=self._device)
            try:
                engine.register(window.data_ptr(), size, window)
            except ConfigError as error:
                logger.warning("no GPUDirect, so blocks pass through host memory: %s", error)
                window = None
            self._windows[engine] = window
        window = self._windows[engine]
        return NicRoute(transport, window) if window is not None and len(window) >= size else None

    def carry_directly(self, chunk: Chunk, route: Route, path: str) -> Results:
        started = time.perf_counter()
        rows, dense = chunk.rows, self._dense(chunk)
        words = dense.view(torch.int64)
        trailer = words[:, rows.payload_bytes // 8 :]
        if chunk.is_put:
            rows.gatherer.gather(chunk.block_ids, dense)
            sums = checksums(words, rows.parts, chunk.request, chunk.reply)
            trailer.copy_(torch.from_numpy(sums.view(np.int64)))
        delivered = route.carry(chunk.is_put, dense.view(-1), rows.pieces(chunk.reply))
        results = np.full(len(dense), Result.MOVED if delivered else Result.FAILED, np.uint8)
        if delivered and not chunk.is_put:
            sums = checksums(words, rows.parts, chunk.request, chunk.reply)
            results[(sums != trailer.cpu().numpy().view(np.uint64)).any(1)] = Result.CORRUPT
        if not chunk.is_put:
            self.scatter(chunk, results)
        moved_bytes = rows.payload_bytes * int((results == Result.MOVED).sum())
        failed = 0 if delivered else len(dense)
        self._traffic.add(path, chunk.is_put, moved_bytes, failed, time.perf_counter() - started)
        return results

    def carry_through_host(self, chunk: Chunk, path: str) -> Results:
        rows, dense = chunk.rows, self._dense(chunk)
        if len(self._bounce) < len(self._buffer):
            pinned = self._device.type != "cpu"
            self._bounce = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=pinned)
            self._bounced.clear()
        bounce = self._bounce[: rows.per_chunk * rows.row_bytes].view(-1, rows.row_bytes)
        if rows not in self._bounced:
            self._bounced[rows] = Paged([View.of(bounce[:, : rows.payload_bytes])], rows.share)
        if chunk.is_put:
            rows.gatherer.gather(chunk.block_ids, dense)
            bounce[: len(dense)].copy_(dense)
        values = Blocks(self._bounced[rows], np.arange(len(dense))).values
        results = self._on_host(chunk.request, chunk.reply, values).results()
        if not chunk.is_put:
            dense.copy_(bounce[: len(dense)])
            self.scatter(chunk, results)
        staged_bytes = rows.payload_bytes * int((results == Result.MOVED).sum())
        self._traffic.add_staged(path, chunk.is_put, staged_bytes)
        return results

    def scatter(self, chunk: Chunk, results: Results) -> None:
        """Write the buffer's rows to their blocks, with zeros for those that did not arrive."""
        dense = self._dense(chunk)
        if (failed := results != Result.MOVED).any():
            dense.masked_fill_(torch.from_numpy(failed).to(self._device)[:, None], 0)
        chunk.rows.gatherer.scatter(chunk.block_ids, dense)
        wait_for_stream(self._device)

    def _dense(self, chunk: Chunk) -> torch.Tensor:
        row_bytes = chunk.rows.row_bytes
        if len(self._buffer) < (size := max(CHUNK_BYTES, row_bytes)):
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._buffer[: len(chunk.block_ids) * row_bytes].view(-1, row_bytes)
