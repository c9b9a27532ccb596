"""Measures one master's CPU time and latency under 256 simulated engines.

Each engine makes the connector's calls on its own connection, and has its own node. A request has
32,000 prompt tokens, prefilled in four chunks, and 512 generated ones, in blocks of 16 tokens and 5
MiB (Llama-70B). Half of the requests continue a recent conversation.
"""

import asyncio
import itertools
import os
import random
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import uvloop

from benchmarks import master_calls
from benchmarks.harness import MIB, kvpool_cluster, print_table
from kvpool_client._common.protocol.constants import HEARTBEAT_S, KEY_BYTES, PROTOCOL_VERSION
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub

ENGINES = 256
SEGMENT_BYTES = 64 << 30
BLOCK_BYTES = 5 * MIB
PROMPT_BLOCKS = 2000
SHARED_BLOCKS = 1800  # What a request takes over from the conversation that it continues.
SAVES = (500, 500, 500, 500, 16, 16)  # The blocks in each of a request's saves.
RATES = (25, 50, 100)  # Requests a second.
SECONDS = 12
SAVE_EVERY_S = 0.5


class SimulatedEngines:
    """All the engines and their nodes, on one event loop. No block's bytes are moved."""

    def __init__(self, address: str) -> None:
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channels = [grpc.aio.insecure_channel(address, options) for _ in range(ENGINES)]
        self._stubs = [MasterStub(channel) for channel in self._channels]
        self._streams = [stub.Exchange() for stub in self._stubs]
        self._locks = [asyncio.Lock() for _ in range(ENGINES)]
        self._numbers, self._rng = itertools.count(), random.Random(0)
        self._recent: deque[bytes] = deque(maxlen=500)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    async def lend(self, engine: int) -> None:
        """Acts as the engine's node, which sends heartbeats and reports every copy as done."""
        node = pb.Node(segment_id=1 + engine, capacity_bytes=SEGMENT_BYTES, port=1, protocol="tcp")
        node.name = node.host = f"host-{engine}.example"
        node.socket_path = f"/run/kvpool/node-{engine:016x}.sock"
        stream = self._stubs[engine].Lend()
        await stream.write(pb.LendRequest(protocol_version=PROTOCOL_VERSION, node=node))
        await stream.write(pb.LendRequest(inventory_ends=True))

        copied: list[int] = []

        async def send_heartbeats() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_S * self._rng.uniform(0.9, 1.1))
                heartbeat = pb.LendRequest(finished_copies=copied)
                copied.clear()
                await stream.write(heartbeat)

        async def take_orders() -> None:
            while (orders := await stream.read()) is not grpc.aio.EOF:
                copied.extend(copy.number for copy in orders.copies)

        await asyncio.gather(send_heartbeats(), take_orders())

    async def serve(self, pause_s: float) -> None:
        """Makes the calls of one request, and waits `pause_s` between each reserve and commit."""
        number, engine = next(self._numbers), self._rng.randrange(ENGINES)
        continues = self._recent and self._rng.random() < 0.5
        keys = self._rng.choice(self._recent)[: KEY_BYTES * SHARED_BLOCKS] if continues else b""
        keys += master_calls.chain(number, sum(SAVES) - len(keys) // KEY_BYTES)
        report = pb.DumpReport(request_id=str(number), hash_bytes=32)
        await self._call(
            engine, "locate", [master_calls.locate(keys[: KEY_BYTES * PROMPT_BLOCKS])], [report]
        )
        offsets = [KEY_BYTES * blocks for blocks in itertools.accumulate(SAVES, initial=0)]
        for first, end in itertools.pairwise(offsets):
            parent = keys[max(0, first - KEY_BYTES) : first]
            request = master_calls.reserve(keys[first:end], BLOCK_BYTES, parent)
            reply = (await self._call(engine, "reserve", [request]))[0]
            await asyncio.sleep(pause_s)
            if commit := master_calls.commit(request, reply):
                await self._call(engine, "commit", [commit])
        self._recent.append(keys)
        report.finished, report.dumped_blocks = True, keys
        for _ in ("at its end", "when its last save settles"):
            await self._call(engine, "report", [], [report])

    async def run_at_rate(self, rate: float) -> int:
        """Serves requests that arrive at random, at `rate` a second. Returns their number."""
        tasks, at = [], time.monotonic()
        for _ in range(int(rate * SECONDS)):
            at += self._rng.expovariate(rate)
            await asyncio.sleep(at - time.monotonic())
            tasks.append(asyncio.create_task(self.serve(SAVE_EVERY_S)))
        return len(await asyncio.gather(*tasks))

    async def _call(self, engine: int, name: str, requests: Any, reports: Any = ()) -> Any:
        caller = {"local_segments": [1 + engine], "client_id": 1 + engine}
        batch = pb.RequestBatch(requests=requests, dump_reports=reports, **caller)
        started = time.perf_counter()
        async with self._locks[engine]:
            await self._streams[engine].write(batch)
            answer = await self._streams[engine].read()
        self.seconds[name].append(time.perf_counter() - started)
        return answer.replies


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure(master: Any) -> None:
    engines = SimulatedEngines(master.address)
    pid = master.process.pid
    rows = []
    sessions = [asyncio.create_task(engines.lend(engine)) for engine in range(ENGINES)]
    await asyncio.sleep(2)
    before = cpu_seconds(pid)
    await asyncio.sleep(5)
    idle_share = (cpu_seconds(pid) - before) / 5
    while not (await asyncio.to_thread(master.status))["evictions"]:
        for _ in range(25):
            await asyncio.gather(*(engines.serve(0) for _ in range(8)))
    await asyncio.sleep(5)  # For the copies of hot prefixes.
    for rate in RATES:
        engines.seconds.clear()
        before, started = cpu_seconds(pid), time.monotonic()
        requests = await engines.run_at_rate(rate)
        busy_s = cpu_seconds(pid) - before - idle_share * (time.monotonic() - started)
        every_call = np.concatenate([*engines.seconds.values()])
        latencies = [
            *np.percentile(engines.seconds["locate"], [50, 99]),
            np.percentile(every_call, 99),
        ]
        rows.append((rate, *(f"{1e3 * x:.1f}" for x in (busy_s / requests, *latencies))))
    status = await asyncio.to_thread(master.status)
    assert sum(node["up"] for node in status["nodes"]) == ENGINES
    assert not any(status["failures"].values()), status["failures"]
    print(f"\n{status['blocks']:,} blocks. Heartbeats alone take {idle_share:.0%} of a core.")
    header = ("Master CPU a request, ms", "Lookup median, ms", "Lookup p99, ms", "Any call p99, ms")
    print_table(("Requests a second", *header), rows)
    for session in sessions:
        session.cancel()


def run() -> None:
    with kvpool_cluster() as cluster:
        uvloop.run(measure(cluster.master()))
