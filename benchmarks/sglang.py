"""Times a hit in real SGLang servers, on kvpool and on SGLang's own Mooncake backend.

The servers take turns. Each empties its own caches, and then gets a prompt that it has stored.
"""

import contextlib
import json
import random
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from support.model import real_model
from support.sglang.server import Generation, Server, kvpool_flags

from benchmarks import mooncake
from benchmarks.harness import MIB, kvpool_cluster, print_table, ratio_with_quartiles

PAGE, PAGES, ROUNDS = 64, 32, 15
KV_HEADS = 3
SEGMENT_BYTES = 512 * MIB
KVPOOL, KVPOOL_TCP = "kvpool, shared memory", "kvpool, TCP"


def run() -> None:
    rng = random.Random(0)
    prompt = [rng.randrange(100, 40000) for _ in range(PAGES * PAGE + 1)]
    with contextlib.ExitStack() as stack:
        servers = _start_servers(stack)
        computed = {name: x.wait_until_ready().generate(prompt, 1) for name, x in servers.items()}
        times: dict[str, list[list[float]]] = {name: [] for name in servers}
        for _ in range(1 + ROUNDS):
            for name in rng.sample([*servers], len(servers)):
                times[name].append(_time_a_hit(servers[name], prompt, computed[name]))

    rounds = {name: np.array(rows[1:]) for name, rows in times.items()}  # The first warms up.
    rows = []
    for name, seconds in rounds.items():
        ratio = ""
        if name.startswith("Mooncake"):
            ours = rounds[KVPOOL_TCP if name.endswith("TCP") else KVPOOL]
            ratio = ratio_with_quartiles(ours[:, 0], seconds[:, 0])
        rows.append([name, *(f"{1e3 * x:.1f} ms" for x in np.median(seconds, 0)), ratio])
    print(f"\nA hit of {PAGES * PAGE:,} tokens. Medians of {ROUNDS}, with the ratio's quartiles.")
    print_table(["Backend", "Load", "First token", "kvpool's load, times"], rows)


def _start_servers(stack: contextlib.ExitStack) -> dict[str, Server]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    pool = stack.enter_context(kvpool_cluster()).serve(SEGMENT_BYTES)
    own, remote = (stack.enter_context(mooncake.master())[0] for _ in range(2))
    stack.enter_context(mooncake.segment_daemon(remote, SEGMENT_BYTES))
    flags = {
        KVPOOL: kvpool_flags(pool),
        "Mooncake, segment in the engine's process": _mooncake_flags(own, SEGMENT_BYTES),
        "kvpool, shared memory, a block for each head": kvpool_flags(pool, tp_lcm_size=KV_HEADS),
        KVPOOL_TCP: kvpool_flags(pool, shared_memory=False),
        "Mooncake, TCP": _mooncake_flags(remote, 0),
    }
    return {
        name: stack.enter_context(
            Server(
                real_model(),
                [*its_flags, "--page-size", str(PAGE)],
                folder / f"{number}.log",
                mooncake.SETTINGS,
                "support.sglang.timed",
            )
        )
        for number, (name, its_flags) in enumerate(flags.items())
    }


def _mooncake_flags(master: str, segment_bytes: int) -> list[str]:
    extra_config = {
        "master_server_address": master,
        "local_hostname": mooncake.HOST,
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "tcp",
        "global_segment_size": segment_bytes,
    }
    backend = ["--enable-hierarchical-cache", "--hicache-storage-backend", "mooncake"]
    return [*backend, "--hicache-storage-backend-extra-config", json.dumps(extra_config)]


def _time_a_hit(server: Server, prompt: list[int], computed: Generation) -> list[float]:
    """The seconds in the backend's lookup and load, and those until the answer."""
    server.flush()
    logged = len(server.log())
    started_s = time.perf_counter()
    answer = server.generate(prompt, 1)
    answer_s = time.perf_counter() - started_s
    assert answer.loaded_tokens == PAGES * PAGE, server.log()[-3000:]
    assert answer.tokens == computed.tokens
    assert np.allclose(answer.logprobs, computed.logprobs, atol=1e-3)
    lookup_s, transfer_s = map(float, re.findall(r"timed \w+ ([\d.e-]+)", server.log()[logged:]))
    return [lookup_s + transfer_s, answer_s]
