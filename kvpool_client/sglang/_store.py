"""Looks up, loads and saves pages, for callers that wait. Every call ends within a time limit.

While the master is down or slow, calls fail at once.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvpool_client._agent.calls import drop_of_damaged
from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.protocol.constants import KEY_BYTES, RENEW_S, SLOWEST_BYTES_PER_S
from kvpool_client._common.protocol.identifiers import PackedKeys
from kvpool_client._common.protocol.messages import marking, take_rows
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.async_master_client import AsyncMasterClient, Replies
from kvpool_client._engine.job_runner import JobRunner, RankJob
from kvpool_client._engine.jobs import GroupTransfer, Job, JobResult
from kvpool_client._memory.paged import Blocks
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager
from kvpool_client.sglang._hit_rule import Flags
from kvpool_client.sglang._namespaces import ShardNamespace
from kvpool_client.sglang._options import StorageOptions

# A transfer is given up after `timeout_s`, plus the time that its bytes take at the slowest rate.
# This is the most that they add. A flush waits 60 s for HiCache's threads, then ends the engine.
_MAX_SIZE_ALLOWANCE_S = 30.0
_POLL_S = 0.05
_RESERVATION_S = 10  # It is renewed while its transfer runs.
_MOVED = marking(Result.MOVED)
# SGLang ends a backup at its first failure. A block that another writer is storing is none.
_SAVED = marking(pb.STORED, pb.PRESENT, pb.BUSY)


class ShardPages(NamedTuple):
    """Some pages of one shard, in prefix order."""

    shard: ShardNamespace
    keys: PackedKeys
    page_ids: npt.NDArray[np.int64]
    parent: PackedKeys | None = None  # The key before the first. Only a save needs it.


class Lookup(NamedTuple):
    """The master's answer about a prompt, with a request and a reply for each shard."""

    requests: Sequence[pb.Request]
    replies: Replies
    asked_at_s: float

    def tickets_for(self, pages: ShardPages) -> tuple[pb.Request, pb.Reply] | None:
        """The part of a locate that has these pages, if their lease is still young."""
        if time.monotonic() > self.asked_at_s + RENEW_S:
            return None
        for request, reply in zip(self.requests, self.replies, strict=True):
            if request.namespace_id == pages.shard.id and request.HasField("locate"):
                first, rest = divmod(request.keys.find(pages.keys), KEY_BYTES)
                if first >= 0 and not rest:
                    return take_rows(request, reply, slice(first, first + len(pages.page_ids)))
        return None


class PageStore:
    """One rank's connection to the pool. Any number of threads may call it."""

    def __init__(self, options: StorageOptions) -> None:
        self._timeout_s = options.settings.timeout_s
        self._lookup_timeout_s = options.connector.lookup_timeout_s
        client = MasterClient(options.settings)
        client.sends_policies = False  # SGLang does not say which request a save is for.
        self.transfers = TransferManager(options.settings)
        self.upkeep = Upkeep(options.settings, client, self.transfers)
        self.master = AsyncMasterClient(client, self._lookup_timeout_s)

    def close(self) -> None:
        self.upkeep.close()
        self.master.close()

    def look_up(self, requests: Sequence[pb.Request]) -> Lookup | None:
        """Sends lookups and locates. Returns None if the master does not answer in time."""
        asked_at_s = time.monotonic()
        replies = self._ask(requests, self._lookup_timeout_s)
        return None if replies is None else Lookup(requests, replies, asked_at_s)

    def load(
        self, batches: Sequence[ShardPages], earlier: Lookup | None
    ) -> tuple[list[Flags], JobResult | None]:
        """For each batch, which pages now hold exactly what was saved. Also the transfer's result.

        It spares a round trip if the `earlier` lookup has the tickets.
        """
        located = [found for each in batches if earlier and (found := earlier.tickets_for(each))]
        if len(located) < len(batches):
            requests = [
                pb.Request(namespace_id=each.shard.id, keys=each.keys, locate=pb.Empty())
                for each in batches
            ]
            if not (lookup := self.look_up(requests)):
                return _all_failed(batches), None
            located = list(zip(requests, lookup.replies, strict=True))

        result = self._transfer(batches, located, is_save=False)
        drops = [
            drop
            for (request, reply), results in zip(located, result.results, strict=True)
            if (drop := drop_of_damaged(request, reply, results)) is not None
        ]
        if drops:
            self.master.send(drops)
        return [_flags(results, _MOVED) for results in result.results], result

    def save(self, batches: Sequence[ShardPages]) -> tuple[list[Flags], JobResult | None]:
        """For each batch, which pages the pool has or awaits. Also the transfer's result."""
        reservations = [
            Reservation(each.shard.id, each.keys, _sizes_of(each), _RESERVATION_S, each.parent)
            for each in batches
        ]
        replies = self._ask([each.request for each in reservations], self._timeout_s)
        if replies is None:
            return _all_failed(batches), None
        for reservation, reply in zip(reservations, replies, strict=True):
            reservation.on_reserve_reply(reply)

        result = None
        if any(pb.GRANTED in each.outcomes for each in reservations):
            reserved = [(each.request, each.reply) for each in reservations]
            result = self._transfer(batches, reserved, is_save=True)
            commits = [
                reservation.commit_request(results.translate(_MOVED))
                for reservation, results in zip(reservations, result.results, strict=True)
            ]
            # It is sent even to a slow master, or the keys would stay busy until they expire.
            if (replies := self._send_and_wait(commits, self._timeout_s)) is None:
                return _all_failed(batches), result
            for reservation, reply in zip(reservations, replies, strict=True):
                reservation.on_commit_reply(reply)
        return [_flags(each.outcomes, _SAVED) for each in reservations], result

    def _ask(self, requests: Sequence[pb.Request], wait_s: float) -> Replies | None:
        return self._send_and_wait(requests, wait_s) if self.master.is_healthy else None

    def _send_and_wait(self, requests: Sequence[pb.Request], wait_s: float) -> Replies | None:
        call = self.master.send(requests)
        call.wait(wait_s)
        return call.result() if call.done() else None

    def _transfer(
        self,
        batches: Sequence[ShardPages],
        ticketed: Sequence[tuple[pb.Request, pb.Reply]],
        *,
        is_save: bool,
    ) -> JobResult:
        """Moves all the batches at once. When it returns, nothing writes to their pages."""
        transfers = [
            GroupTransfer(number, request, reply, batches[number].page_ids.tolist())
            for number, (request, reply) in enumerate(ticketed)
        ]
        job = Job(0, "", is_save, transfers)
        ended: list[RankJob] = []
        runner = JobRunner(
            self.transfers, lambda n, _: batches[n].shard.paged, ended.append, self._timeout_s
        )
        runner.start(job)
        rank_job = runner.running[job.id]

        started_s = renewed_s = time.monotonic()
        while not ended:
            for handle in rank_job.started_handles():
                if not handle.wait(_POLL_S):
                    break
            runner.poll()
            if not ended and (now_s := time.monotonic()) > renewed_s + RENEW_S / 2:
                renewed_s = now_s
                self.master.renew(job.renewals())
                size_bytes = sum(_blocks_of(each).values.stored_bytes for each in batches)
                allowance_s = min(size_bytes / SLOWEST_BYTES_PER_S, _MAX_SIZE_ALLOWANCE_S)
                if now_s > started_s + self._timeout_s + allowance_s:
                    rank_job.cancel()
        return rank_job.message()


def _blocks_of(pages: ShardPages) -> Blocks:
    return Blocks(pages.shard.paged, pages.page_ids)


def _sizes_of(pages: ShardPages) -> bytes:
    return _blocks_of(pages).values.stored_sizes()


def _flags(codes: bytes, table: bytes) -> Flags:
    return np.frombuffer(codes.translate(table), np.bool_)


def _all_failed(batches: Sequence[ShardPages]) -> list[Flags]:
    return [np.zeros(len(each.page_ids), np.bool_) for each in batches]
