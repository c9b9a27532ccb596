"""A master's memory through a million deletions by tag, over a day of simulated time."""

import os
import time

from support.core import chain
from support.ledger_pool import LedgerPool, Segment

from benchmarks.harness import print_table, resident_bytes
from kvpool_client._proto import kvpool_pb2 as pb

DELETIONS = 1_000_000
DAY_S = 86_400
ROUND = 100  # Chats that are stored and then deleted together.


def run() -> None:
    memory = Segment("memory", 10_000)
    pool, system, rows = LedgerPool(memory), chain("system", 4), []
    began_s = time.monotonic()
    for done in range(ROUND, DELETIONS + 1, ROUND):
        tags = [f"chat {number}" for number in range(done - ROUND, done)]
        for tag in tags:
            pool.put(system + chain(tag, 2), policy=pb.Policy(tags=[tag], ttl_ms=3_600_000))
        for tag in tags:
            pool.core.purge(pb.PurgeRequest(selector={"tag": tag}), int(1e9 * pool.now))
        pool.now += DAY_S * ROUND / DELETIONS
        pool.tick(0.25)
        if pool.count(chain(tags[0], 2)):
            raise SystemExit("A deleted block still hits.")
        memory.store.clear()  # It stands for the node's file, which is no part of the master.
        if done % (DELETIONS // 5) == 0:
            resident_mib = resident_bytes(os.getpid()) / (1 << 20)
            rows.append((f"{done:,}", f"{resident_mib:.1f}", f"{time.monotonic() - began_s:.0f}"))
    print_table(("Deletions", "Resident memory, MiB", "Seconds"), rows)
