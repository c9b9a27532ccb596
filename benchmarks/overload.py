"""Offers a master three times the calls that it can serve, for a minute, and watches its pool.

Each of 256 callers has a steady arrival of locates, and sends those that have piled up as one
batch, as a connector does. An agent beside them looks up blocks that are stored.
"""

import asyncio
import threading
import time

import grpc
import numpy as np
import uvloop

from benchmarks import master_calls
from benchmarks.harness import Remote, kvpool_cluster, print_table
from benchmarks.load import cpu_seconds
from kvpool_client import Agent
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb

CALLERS = 256
NODES = 4
PROMPTS = 256
PROMPT_BLOCKS = 2000
OVERLOAD = 3
SECONDS = 60
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


class Callers:
    """The callers, on one event loop. They build no messages, so that they cost little."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._locates = [
            pb.RequestBatch(requests=[master_calls.locate(prompt_keys(n))]).SerializeToString()
            for n in range(PROMPTS)
        ]

    def offer(self, rate: float, seconds: float) -> tuple[int, list[float]]:
        """Sends `rate` locates a second. Returns their number, and the seconds of each batch."""
        return uvloop.run(self._offer(rate, seconds))

    async def _offer(self, rate: float, seconds: float) -> tuple[int, list[float]]:
        durations: list[float] = []
        began = time.monotonic() + 1  # Once all have connected.
        gap_s = CALLERS / rate

        async def call(number: int) -> int:
            async with grpc.aio.insecure_channel(self._address, _OPTIONS) as channel:
                stream, sent = channel.stream_stream(f"/{SERVICE}/Exchange")(), 0
                first_at = began + gap_s * number / CALLERS
                while (next_at := first_at + sent * gap_s) < began + seconds:
                    await asyncio.sleep(next_at - time.monotonic())
                    count = max(1, 1 + int((time.monotonic() - next_at) / gap_s))
                    started = time.monotonic()
                    await stream.write(self._locates[(number + sent) % PROMPTS] * count)
                    await stream.read()
                    durations.append(time.monotonic() - started)
                    sent += count
                return sent

        return sum(await asyncio.gather(*map(call, range(CALLERS)))), durations


def prompt_keys(number: int) -> bytes:
    return master_calls.chain(number, PROMPT_BLOCKS)


def watch_hits(agent: Agent, is_over: threading.Event, log: list[tuple[float, float]]) -> None:
    """Notes the time and the hit rate of a lookup that is as large as any caller's batch."""
    keys = [key for number in range(4) for key in master_calls.split(prompt_keys(number))]
    while not is_over.wait(0.1):
        log.append((time.monotonic(), float(np.mean(agent.exists(keys)))))


def run() -> None:
    with kvpool_cluster() as cluster:
        master = cluster.master()
        for _ in range(NODES):
            cluster.node(master, "32MB")
        with Agent(master.address, master_calls.NAMESPACE) as agent:
            blocks = agent.register_cache([np.ones((PROMPT_BLOCKS, 32), np.uint8)])[:]
            for number in range(PROMPTS):
                agent.put(master_calls.split(prompt_keys(number)), blocks)
            with Remote(Callers, master.address) as callers:
                before = cpu_seconds(master.process.pid)
                sent, _ = callers.call("offer", 300, 5)
                capacity = sent / (cpu_seconds(master.process.pid) - before)
                calm = master.status()
                assert not any(calm["shed"].values())

                is_over, log = threading.Event(), []
                watcher = threading.Thread(target=watch_hits, args=[agent, is_over, log])
                watcher.start()
                sent, durations = callers.call("offer", OVERLOAD * capacity, SECONDS)
                ended = time.monotonic()
            time.sleep(3)
            is_over.set()
            watcher.join()
        status = master.status()
    back_s = max([at_s for at_s, rate in log if rate < 1], default=ended) - ended
    # A node that had left would have brought its blocks back with it.
    has_left = status["recovered_blocks"] or status["failures"]["node_lost"]
    rows = [
        ("Capacity, locates a second", f"{capacity:,.0f}"),
        ("Offered, times the capacity", f"{sent / SECONDS / capacity:.1f}"),
        ("Keys shed", f"{status['shed']['lookup'] / (sent * PROMPT_BLOCKS):.0%}"),
        ("Median call, ms", f"{1e3 * np.median(durations):.0f}"),
        ("Longest call, ms", f"{1e3 * max(durations):.0f}"),
        ("A node left", "yes" if has_left else "no"),
        ("All hit again after, s", f"{max(0, back_s):.1f}"),
    ]
    print_table(("Figure", "Value"), rows)
