"""Offers a master three times the calls that it can serve, for a minute, and watches its pool.

Each of 256 engines has a steady arrival of locates. As a connector does, it sends those that have
piled up as one batch, and pauses by the connector's own rule. An agent beside them looks up blocks
that are stored.
"""

import asyncio
import threading
import time
from typing import NamedTuple

import grpc
import numpy as np
import uvloop
from support.pool import Daemon

from benchmarks import master_calls
from benchmarks.harness import Remote, kvpool_cluster, print_table
from kvpool_client import Agent
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.rpc.overload import OverloadPause
from kvpool_client._proto import kvpool_pb2 as pb

ENGINES = 256
NODES = 4
PROMPTS = 256
PROMPT_BLOCKS = 2000
MAX_LOCATES = 64  # In one batch. It bounds this benchmark's memory.
OVERLOAD = 3
SECONDS = 60
TRIAL_S = 2
LATE_S = 0.5  # The default lookup_timeout_s.
_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]


class Offer(NamedTuple):
    """What became of the locates that the engines were to make."""

    count: int
    seconds: float
    calls: list[tuple[float, float]]  # When each that was sent arrived, and how long it took.


class Engines:
    """The engines, on one event loop. They build no messages, so that they cost little."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._locates = [
            pb.RequestBatch(requests=[master_calls.locate(prompt_keys(n))]).SerializeToString()
            for n in range(PROMPTS)
        ]

    def offer(self, rate: float, seconds: float) -> Offer:
        """Makes `rate` locates a second."""
        return uvloop.run(self._offer(rate, seconds))

    async def _offer(self, rate: float, seconds: float) -> Offer:
        calls: list[tuple[float, float]] = []
        began = time.monotonic() + 1  # Once all have connected.
        arrivals = began + np.arange(0, seconds, 1 / rate)

        async def run_engine(number: int) -> None:
            own, done, pause = arrivals[number::ENGINES], 0, OverloadPause()
            async with grpc.aio.insecure_channel(self._address, _OPTIONS) as channel:
                stream = channel.stream_stream(f"/{SERVICE}/Exchange")()
                while done < len(own):
                    await asyncio.sleep(own[done] - time.monotonic())
                    sent_at = time.monotonic()
                    due = own[done : max(done + 1, own.searchsorted(sent_at))][:MAX_LOCATES]
                    await stream.write(self._locates[(number + done) % PROMPTS] * len(due))
                    reply = pb.ReplyBatch.FromString(await stream.read())
                    now = time.monotonic()
                    calls.extend((at - began, now - at) for at in due.tolist())
                    pause.on_reply(sent_at, now, reply.is_shed)
                    done = max(done + len(due), own.searchsorted(pause.ends_at_s))

        await asyncio.gather(*map(run_engine, range(ENGINES)))
        return Offer(len(arrivals), time.monotonic() - began, calls)


def prompt_keys(number: int) -> bytes:
    return master_calls.chain(number, PROMPT_BLOCKS)


def watch_hits(agent: Agent, is_over: threading.Event, log: list[tuple[float, float]]) -> None:
    """Notes the time and the hit rate of a lookup that is as large as any caller's batch."""
    keys = [key for number in range(4) for key in master_calls.split(prompt_keys(number))]
    while not is_over.wait(0.1):
        log.append((time.monotonic(), float(np.mean(agent.exists(keys)))))


def find_capacity(master: Daemon, engines: Remote) -> float:
    """Raises the rate in steps of a fifth. Returns the last that the master served in full."""
    for rate in 500 * 1.2 ** np.arange(20):
        engines.call("offer", 1.2 * rate, TRIAL_S)
        if master.status()["shed"]["lookup"]:
            return rate
    raise RuntimeError("this host cannot offer the master more than it serves")


def run() -> None:
    with kvpool_cluster() as cluster:
        master = cluster.master()
        for _ in range(NODES):
            cluster.node(master, "32MB")
        with Agent(master.address, master_calls.NAMESPACE) as agent:
            blocks = agent.register_cache([np.ones((PROMPT_BLOCKS, 32), np.uint8)])[:]
            for number in range(PROMPTS):
                agent.put(master_calls.split(prompt_keys(number)), blocks)
            with Remote(Engines, master.address) as engines:
                capacity = find_capacity(master, engines)
                hits_before = master.status()["hits"]
                is_over, log = threading.Event(), []
                watcher = threading.Thread(target=watch_hits, args=[agent, is_over, log])
                watcher.start()
                try:
                    offer = engines.call("offer", OVERLOAD * capacity, SECONDS)
                    ended, status = time.monotonic(), master.status()
                    time.sleep(2)
                finally:
                    is_over.set()
                    watcher.join()
    back_s = max([at_s for at_s, rate in log if rate < 1], default=ended) - ended
    served = (status["hits"] - hits_before) / PROMPT_BLOCKS / offer.seconds
    # A node that had left would have brought its blocks back with it.
    has_left = status["recovered_blocks"] or status["failures"]["node_lost"]
    arrivals_s, durations = np.array(offer.calls).T
    is_settled = arrivals_s > 2
    rows = [
        ("Capacity, locates a second", f"{capacity:,.0f}"),
        ("Offered, times the capacity", f"{offer.count / offer.seconds / capacity:.1f}"),
        ("Served, times the capacity", f"{served / capacity:.2f}"),
        ("Call p99, ms", f"{1e3 * np.percentile(durations, 99):.0f}"),
        ("Longest call, ms", f"{1e3 * max(durations):.0f}"),
        ("Calls over 0.5 s", f"{np.sum(durations > LATE_S):,} of {offer.count:,}"),
        ("Longest call after the first 2 s, ms", f"{1e3 * durations[is_settled].max():.0f}"),
        ("A node left", "yes" if has_left else "no"),
        ("All hit again after, s", f"{max(0, back_s):.1f}"),
    ]
    print_table(("Figure", "Value"), rows)
