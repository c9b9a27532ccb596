"""Simulates many engines and their nodes, to load a real master. No block's bytes are moved.

Each engine makes the connector's calls on its own connection, and has its own node of 64 GiB.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc
import numpy as np
import uvloop

from benchmarks import master_calls
from benchmarks.harness import cpu_seconds
from benchmarks.workload import SAVE_EVERY_S, SEGMENT_BYTES, Workload
from kvpool_client._common.protocol.constants import (
    HEARTBEAT_S,
    KEY_BYTES,
    PROTOCOL_VERSION,
    SERVICE,
)
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.process import raise_file_limit

_WARM_UP_REQUESTS = 600
_AT_ONCE = 8  # Requests that are under way while the pool fills.
_SETTLE_S = 1.5  # For the last logs and copies.
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.ping_timeout_ms", 3_600_000),  # A master is frozen for minutes between its turns.
]


class Trial(NamedTuple):
    """What a few seconds of requests at one rate cost."""

    cpu_ms: float  # The master's, for each request, less what it takes when it is idle.
    lookup_median_ms: float
    lookup_p99_ms: float
    is_served: bool  # Nothing was shed.


class SimulatedEngines:
    """All the engines and nodes of one master, on one event loop.

    Between calls to this object the master is frozen, so that several can take turns.
    """

    def __init__(self, address: str, pid: int, engines: int, block_tokens: int) -> None:
        raise_file_limit()
        gc.disable()  # Its pauses would count as the master's.
        self._address, self._pid, self._count = address, pid, engines
        self._workload, self._rng = Workload(block_tokens), random.Random(0)
        self._loop = uvloop.new_event_loop()
        self._shares_round_trips = True
        self._lookup_seconds: list[float] = []
        self._is_shed = False
        self._idle_share = 0.0
        self._heartbeat_s = 2.5 * HEARTBEAT_S  # Until the pool is full, so that it fills sooner.
        self._run(self._connect())

    def fill(self) -> float:
        """Fills the pool. Returns the share of a core that the master then takes while idle."""
        self._run(self._fill())
        return self._idle_share

    def trial(self, rate: float, seconds: float, shares_round_trips: bool = True) -> Trial:
        """Serves requests that arrive at random.

        Without `shares_round_trips`, each call has a round trip of its own.
        """
        self._shares_round_trips = shares_round_trips
        trial: Trial = self._run(self._trial(rate, seconds))
        return trial

    def _run(self, work: Any) -> Any:
        with _thawed(self._pid):
            return self._loop.run_until_complete(work)

    async def _connect(self) -> None:
        self._streams, self._sessions = [], []
        self._locks = [asyncio.Lock() for _ in range(self._count)]
        self._channels = [grpc.aio.insecure_channel(self._address, _OPTIONS) for _ in self._locks]
        for engine, channel in enumerate(self._channels):
            self._streams.append(channel.stream_stream(f"/{SERVICE}/Exchange")())
            stream = channel.stream_stream(f"/{SERVICE}/Lend")()
            node = pb.Node(segment_id=1 + engine, capacity_bytes=SEGMENT_BYTES, port=1)
            node.protocol, node.socket_path = "tcp", f"/run/kvpool/node-{engine:016x}.sock"
            node.name = node.host = f"host-{engine}.example"
            greeting = pb.LendRequest(protocol_version=PROTOCOL_VERSION, node=node)
            for message in (greeting, pb.LendRequest(inventory_ends=True)):
                await stream.write(message.SerializeToString())
            await stream.read()
            self._sessions.append(asyncio.create_task(self._lend(stream)))

    async def _lend(self, stream: Any) -> None:
        """Acts as a node, which sends heartbeats and reports every copy as done."""
        copied: list[int] = []

        async def send_heartbeats() -> None:
            await asyncio.sleep(HEARTBEAT_S * self._rng.random())
            while True:
                heartbeat = pb.LendRequest(finished_copies=copied).SerializeToString()
                copied.clear()
                await stream.write(heartbeat)
                await asyncio.sleep(self._heartbeat_s * self._rng.uniform(0.9, 1.1))

        async def take_orders() -> None:
            while (orders := await stream.read()) is not grpc.aio.EOF:
                copied.extend(copy.number for copy in pb.Orders.FromString(orders).copies)

        await asyncio.gather(send_heartbeats(), take_orders())

    async def _fill(self) -> None:
        async def store_prompt() -> None:
            engine, keys = self._rng.randrange(self._count), self._workload.new_keys()
            reserve = master_calls.reserve(keys, self._workload.block_bytes)
            if commit := master_calls.commit(reserve, (await self._call(engine, [reserve]))[0]):
                await self._call(engine, [commit])

        for _ in range(self._workload.prompts_to_fill(self._count) // _AT_ONCE + 1):
            await asyncio.gather(*(store_prompt() for _ in range(_AT_ONCE)))
        for _ in range(_WARM_UP_REQUESTS // _AT_ONCE):
            await asyncio.gather(*(self._serve(0) for _ in range(_AT_ONCE)))
        self._heartbeat_s = HEARTBEAT_S
        await asyncio.sleep(2 * _SETTLE_S)
        before, started = cpu_seconds(self._pid), time.monotonic()
        await asyncio.sleep(3)
        self._idle_share = (cpu_seconds(self._pid) - before) / (time.monotonic() - started)

    async def _trial(self, rate: float, seconds: float) -> Trial:
        await asyncio.sleep(HEARTBEAT_S)  # The first heartbeats after a pause come all at once.
        self._lookup_seconds, self._is_shed = [], False
        before, started = cpu_seconds(self._pid), time.monotonic()
        tasks, at = [], started
        for _ in range(int(rate * seconds)):
            at += self._rng.expovariate(rate)
            await asyncio.sleep(at - time.monotonic())
            tasks.append(asyncio.create_task(self._serve(SAVE_EVERY_S, at)))
        await asyncio.gather(*tasks)
        await asyncio.sleep(_SETTLE_S)
        assert not any(session.done() for session in self._sessions), "a node has left the pool"
        idle_s = self._idle_share * (time.monotonic() - started)
        cpu_s = (cpu_seconds(self._pid) - before - idle_s) / len(tasks)
        median_s, p99_s = np.percentile(self._lookup_seconds, [50, 99])
        gc.collect()
        return Trial(1e3 * cpu_s, 1e3 * median_s, 1e3 * p99_s, not self._is_shed)

    async def _serve(self, pause_s: float, arrived_s: float = 0.0) -> None:
        """Makes the calls of one request, and waits `pause_s` between each reserve and commit."""
        workload, engine = self._workload, self._rng.randrange(self._count)
        keys = workload.next_keys()
        report = pb.DumpReport(request_id=str(workload.request_count), hash_bytes=KEY_BYTES)
        await self._call(engine, [master_calls.locate(workload.prompt_of(keys))], [report])
        self._lookup_seconds.append(time.monotonic() - arrived_s)
        report.finished, report.dumped_blocks = True, keys
        commits: list[pb.Request] = []
        for first, end in itertools.pairwise(workload.save_offsets):
            parent = keys[max(0, first - KEY_BYTES) : first]
            reserve = master_calls.reserve(keys[first:end], workload.block_bytes, parent)
            reports = [report] if end == len(keys) else []  # The request has ended.
            reply = (await self._call(engine, [*commits, reserve], reports))[-1]
            await asyncio.sleep(pause_s)
            commits = [commit] if (commit := master_calls.commit(reserve, reply)) else []
        if commits:
            await self._call(engine, commits)
        await self._call(engine, [], [report])  # Its last save has settled.
        workload.on_finished(keys)

    async def _call(self, engine: int, requests: list[pb.Request], reports: Any = ()) -> Any:
        is_lookup = bool(requests) and requests[0].HasField("locate")
        if self._shares_round_trips or is_lookup:
            return await self._exchange(engine, requests, reports)
        replies = [(await self._exchange(engine, [request], []))[0] for request in requests]
        if reports:
            await self._exchange(engine, [], reports)
        return replies

    async def _exchange(self, engine: int, requests: list[pb.Request], reports: Any) -> Any:
        caller = {"local_segments": [1 + engine], "client_id": 1 + engine}
        batch = pb.RequestBatch(requests=requests, dump_reports=reports, **caller)
        async with self._locks[engine]:
            await self._streams[engine].write(batch.SerializeToString())
            answer = pb.ReplyBatch.FromString(await self._streams[engine].read())
        self._is_shed |= answer.is_shed
        return answer.replies


@contextlib.contextmanager
def _thawed(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGCONT)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGSTOP)
