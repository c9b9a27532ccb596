"""256 engines make the calls that the connector makes, each on a connection and node of its own.

A request has 32,000 prompt tokens, prefilled in four chunks, and 512 generated ones, in blocks of
16 tokens and 5 MiB (Llama-70B). Half of the requests go on with a recent conversation.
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

from benchmarks import ledger
from benchmarks.harness import MIB, kvpool_cluster, print_table
from kvpool_client._common.protocol.constants import HEARTBEAT_S, PROTOCOL_VERSION, SERVICE
from kvpool_client._proto import kvpool_pb2 as pb

ENGINES, SEGMENT_BYTES, BLOCK_BYTES = 256, 64 << 30, 5 * MIB
PROMPT_BLOCKS, SHARED_BLOCKS, SAVES = 2000, 1800, (500, 500, 500, 500, 16, 16)
RATES, SECONDS, SAVE_EVERY_S = (25, 50, 100), 12, 0.5


class Cluster:
    def __init__(self, address: str) -> None:
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channels = [grpc.aio.insecure_channel(address, options) for _ in range(ENGINES)]
        self._streams = [self._open(engine, "Exchange") for engine in range(ENGINES)]
        self._locks = [asyncio.Lock() for _ in range(ENGINES)]
        self._numbers, self._rng = itertools.count(), random.Random(0)
        self._recent: deque[bytes] = deque(maxlen=500)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    async def lend(self, engine: int) -> None:
        node = pb.Node(segment_id=1 + engine, capacity_bytes=SEGMENT_BYTES, port=1, protocol="tcp")
        node.name = node.host = f"host-{engine}.example"
        node.socket_path = f"/run/kvpool/node-{engine:016x}.sock"
        stream = self._open(engine, "Lend")
        await stream.write(
            pb.LendRequest(protocol_version=PROTOCOL_VERSION, node=node).SerializeToString()
        )
        await stream.write(pb.LendRequest(inventory_ends=True).SerializeToString())

        copied: list[int] = []

        async def beat() -> None:
            while await asyncio.sleep(HEARTBEAT_S * self._rng.uniform(0.9, 1.1), True):
                beat, copied[:] = pb.LendRequest(finished_copies=copied), []
                await stream.write(beat.SerializeToString())

        async def take_orders() -> None:
            while (message := await stream.read()) is not grpc.aio.EOF:
                copied.extend(copy.number for copy in pb.Orders.FromString(message).copies)

        await asyncio.gather(beat(), take_orders())

    async def serve(self, pause_s: float) -> None:
        number, engine = next(self._numbers), self._rng.randrange(ENGINES)
        goes_on = self._recent and self._rng.random() < 0.5
        keys = self._rng.choice(self._recent)[: 32 * SHARED_BLOCKS] if goes_on else b""
        keys += ledger.chain(number, sum(SAVES) - len(keys) // 32)
        report = pb.DumpReport(request_id=str(number), hash_bytes=32)
        await self._call(engine, "locate", [ledger.locate(keys[: 32 * PROMPT_BLOCKS])], [report])
        for first, end in itertools.pairwise(
            32 * n for n in itertools.accumulate(SAVES, initial=0)
        ):
            parent = keys[max(0, first - 32) : first]
            request = ledger.reserve(keys[first:end], BLOCK_BYTES, parent)
            reply = (await self._call(engine, "reserve", [request]))[0]
            await asyncio.sleep(pause_s)
            if commit := ledger.commit(request, reply):
                await self._call(engine, "commit", [commit])
        self._recent.append(keys)
        report.finished, report.dumped_blocks = True, keys
        for _ in ("at its end", "when its last save settles"):
            await self._call(engine, "report", [], [report])

    async def arrive(self, rate: float) -> int:
        tasks, at = [], time.monotonic()
        for _ in range(int(rate * SECONDS)):
            at += self._rng.expovariate(rate)
            await asyncio.sleep(at - time.monotonic())
            tasks.append(asyncio.create_task(self.serve(SAVE_EVERY_S)))
        return len(await asyncio.gather(*tasks))

    def _open(self, engine: int, method: str) -> Any:
        return self._channels[engine].stream_stream(f"/{SERVICE}/{method}")()

    async def _call(self, engine: int, name: str, requests: Any, reports: Any = ()) -> Any:
        caller = {"local_segments": [1 + engine], "client_id": 1 + engine}
        batch = pb.RequestBatch(requests=requests, dump_reports=reports, **caller)
        message = batch.SerializeToString()
        started = time.perf_counter()
        async with self._locks[engine]:
            await self._streams[engine].write(message)
            answer = await self._streams[engine].read()
        self.seconds[name].append(time.perf_counter() - started)
        return pb.ReplyBatch.FromString(answer).replies


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure(master: Any) -> None:
    cluster, pid, rows = Cluster(master.address), master.process.pid, []
    lenders = [asyncio.create_task(cluster.lend(engine)) for engine in range(ENGINES)]
    await asyncio.sleep(2)
    before = cpu_seconds(pid)
    await asyncio.sleep(5)
    idle_share = (cpu_seconds(pid) - before) / 5
    while not (await asyncio.to_thread(master.status))["evictions"]:
        for _ in range(25):
            await asyncio.gather(*(cluster.serve(0) for _ in range(8)))
    await asyncio.sleep(5)  # For the copies of hot prefixes.
    for rate in RATES:
        cluster.seconds.clear()
        before, started = cpu_seconds(pid), time.monotonic()
        requests = await cluster.arrive(rate)
        busy_s = cpu_seconds(pid) - before - idle_share * (time.monotonic() - started)
        every_call = np.concatenate([*cluster.seconds.values()])
        latencies = [
            *np.percentile(cluster.seconds["locate"], [50, 99]),
            np.percentile(every_call, 99),
        ]
        rows.append((rate, *(f"{1e3 * x:.1f}" for x in (busy_s / requests, *latencies))))
    status = await asyncio.to_thread(master.status)
    assert sum(node["up"] for node in status["nodes"]) == ENGINES
    assert not any(status["failures"].values()), status["failures"]
    print(f"\n{status['blocks']:,} blocks. Heartbeats alone take {idle_share:.0%} of a core.")
    header = ("Master CPU a request, ms", "Lookup median, ms", "Lookup p99, ms", "Any call p99, ms")
    print_table(("Requests a second", *header), rows)
    for lender in lenders:
        lender.cancel()


def run() -> None:
    with kvpool_cluster() as cluster:
        uvloop.run(measure(cluster.master()))
