"""Runs the RDMA scenarios inside the guest, and prints what each saw for test_rdma.py to check.

An owner is a node that holds some of a scenario's blocks, and that is killed in the middle of it.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import kvpool_client
from kvpool_client import Agent
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.transfer_engine import build, check_available
from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._memory.views import View
from kvpool_server import cli
from kvpool_server.commands.support.connection import read_status

MASTER = "192.0.2.1:7451"
TIMEOUT_S = 4
BLOCKS = 16
LAYERS = 4
PIECE_BYTES = 32 << 10
COUNTERS = {
    "packets": Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"),
    "ip_bytes": Path("/sys/class/net/lo/statistics/tx_bytes"),  # All of the guest's TCP.
}


class Daemon:
    """The kvpool command in a fork, since emulation makes each fresh start take 20 s.

    gRPC does not survive a fork, so every daemon is made first, and waits to be started.
    """

    def __init__(self, *arguments):
        context = multiprocessing.get_context("fork")
        self._wanted = context.Event()
        self._process = context.Process(target=self._run, args=[arguments], daemon=True)
        self._process.start()

    def start(self):
        self._wanted.set()

    def kill(self):
        self._process.kill()
        self._process.join()

    def _run(self, arguments):
        self._wanted.wait()
        cli.main(arguments)


def node(size):
    flags = ("--segment-size", size, "--socket-dir", "/dev/shm/sockets")
    return Daemon("node", "--master", MASTER, "--protocol", "rdma", "--device-name", "rxe0", *flags)


def status():
    with contextlib.closing(MasterClient(Settings(MASTER))) as master:
        return read_status(master)


def wait_for_nodes(count):
    def joined():
        try:
            return sum(node["up"] for node in status()["nodes"])
        except ConnectionError:
            return 0

    while joined() != count:  # The host ends the guest after a timeout.
        time.sleep(0.2)


def read_counters():
    time.sleep(0.05)  # The kernel caches a device's counters for 12 ms.
    return {name: int(path.read_text()) for name, path in COUNTERS.items()}


def keys(name):
    return [f"{name} {block}" for block in range(BLOCKS)]


def layers(name):
    random = np.random.default_rng([*name.encode()])
    return random.integers(0, 256, (LAYERS, BLOCKS, PIECE_BYTES), np.uint8)


def observe(call, *arguments):
    """Makes a call, and returns its results, its time, and the traffic that it caused."""
    before, started = read_counters(), time.monotonic()
    results = [getattr(result, "name", result) for result in call(*arguments)]
    seconds = round(time.monotonic() - started, 2)
    moved = {name: count - before[name] for name, count in read_counters().items()}
    return {"results": results, "seconds": seconds, **moved}


def put(agent, name, count=BLOCKS):
    return observe(agent.put, keys(name)[:count], agent.register_cache(layers(name))[:count])


def get(agent, name):
    """Observes a get, and adds whether each block came back exact, wrong or as zeros."""
    into, expected = np.ones_like(layers(name)), layers(name)
    seen = observe(agent.get, keys(name), agent.register_cache(into)[:])
    pairs = [(into[:, block], expected[:, block]) for block in range(BLOCKS)]
    held = ["exact" if (a == b).all() else "wrong" if a.any() else "zeros" for a, b in pairs]
    return seen | {"held": held}


def killing_before_transfer(agent, owner):
    """Kills the owner after the master has answered, so that the transfer meets a dead node."""
    start = agent._transfers.start

    def kill_and_start(*arguments):
        owner.kill()
        return start(*arguments)

    return mock.patch.object(agent._transfers, "start", kill_and_start)


def cpu_seconds_of_own_threads():
    ticks = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, figures = (thread / "stat").read_text().rpartition(")")
            if "(kvpool" in name:
                ticks += sum(map(int, figures.split()[11:13]))  # User and system time.
    return ticks / os.sysconf("SC_CLK_TCK")


def play(agent, owners):
    """Yields the name and the observations of each scenario that uses host memory."""
    yield "put", put(agent, "a")
    yield "get", get(agent, "a")
    yield "repeated put", put(agent, "a")
    put(agent, "b", BLOCKS * 3 // 4)
    yield "longer put", put(agent, "b")
    yield "longer get", get(agent, "b")
    yield (
        "unregistered put",
        observe(agent.put, keys("c"), [b.tobytes() for b in layers("c").swapaxes(0, 1)]),
    )
    yield "unregistered get", get(agent, "c")

    # Each new node is the emptiest node, and so gets the next blocks.
    for count, (owner, name) in enumerate(zip(owners, "de", strict=True), 2):
        owner.start()
        wait_for_nodes(count)
        yield f"put on owner of {name}", put(agent, name, BLOCKS // 2)
    with killing_before_transfer(agent, owners[1]):
        yield "dead put", put(agent, "e")
    yield "get after dead put", get(agent, "a")
    with killing_before_transfer(agent, owners[0]):
        yield "dead get", get(agent, "d")
    yield "get after dead get", get(agent, "a")
    wait_for_nodes(1)
    yield "put again", put(agent, "e")
    yield "get again", get(agent, "e")
    before = cpu_seconds_of_own_threads()
    time.sleep(2)
    yield "share of a core after the deaths", (cpu_seconds_of_own_threads() - before) / 2


class StandInGpu:
    """A DevicePath and its cache, made without torch, which emulation takes minutes to import."""

    type, is_portable, sums_in_place = "cuda", False, True

    def __init__(self, agent, library, memory):
        ptx = Path(kvpool_client.__file__).with_name("_transfer") / "device/kernel.ptx"
        self.native = agent._transfers._plane.add_cuda_device(library, 0, ptx.read_text())
        self.close = self.native.release
        agent._transfers._devices[self] = self
        adopt = ctypes.CDLL(library).stand_in_adopt
        adopt.argtypes, adopt.restype = [ctypes.c_uint64] * 2, ctypes.c_uint64
        shift = adopt(memory.ctypes.data, memory.nbytes) - memory.ctypes.data
        views = [replace(v, address=v.address + shift, device=self) for v in map(View.of, memory)]
        agent._transfers.register(view.span() for view in views)
        self.cache = Paged(views)

    def queued_work(self):
        return self.native.record_event(0)


def play_on_a_gpu(agent, name, library):
    """Yields the same for a put and a get of a cache on the stand-in GPU."""
    memory = np.concatenate([layers(name), np.ones_like(layers(name))], axis=1)
    cache, staged = StandInGpu(agent, library, memory).cache, staged_bytes()
    yield f"{name} put", observe(agent.put, keys(name), Blocks(cache, range(BLOCKS)))
    seen = observe(agent.get, keys(name), Blocks(cache, range(BLOCKS, 2 * BLOCKS)))
    agent.close()
    pairs = zip(memory[:, BLOCKS:].swapaxes(0, 1), layers(name).swapaxes(0, 1), strict=True)
    yield f"{name} get", seen | {"held": ["exact" if (a == b).all() else "wrong" for a, b in pairs]}
    yield f"{name} staged bytes", staged_bytes() - staged


def staged_bytes():
    return sum(row["staged_bytes"] for row in status()["transfers"] if row["direction"] == "put")


def main(reachable_gpu, unreachable_gpu):
    """The arguments are two stand-in drivers. A NIC can register only the first one's memory."""
    check_available("rdma")  # Loads the Transfer Engine before the forks.
    with contextlib.suppress(SystemExit):
        cli.main(["--version"])  # Loads the commands too.
    master = Daemon("master", "--listen", MASTER)
    survivor, owners = node("16MB"), [node("18MB"), node("20MB")]
    master.start()
    survivor.start()
    wait_for_nodes(1)
    options = {"shared_memory": False, "protocol": "rdma"}
    with Agent(MASTER, "rdma", TIMEOUT_S, device_name="mistyped", **options) as agent:
        report("mistyped device", put(agent, "a"))
    for gpu, library in (("GPUDirect", reachable_gpu), ("no GPUDirect", unreachable_gpu)):
        agent = Agent(MASTER, "rdma", TIMEOUT_S, local_buffer_size="4MB", **options)
        with mock.patch.object(build, "is_for_gpus", return_value=True):
            for name, seen in play_on_a_gpu(agent, gpu, library):
                report(name, seen)
    # A staging buffer so small that the dead owners would keep all of it.
    with Agent(MASTER, "rdma", TIMEOUT_S, local_buffer_size="1MB", **options) as agent:
        for name, seen in play(agent, owners):
            report(name, seen)
    rows = status()["transfers"]
    report("paths", sorted({row["path"] for row in rows if row["moved_bytes"]}))


def report(name, seen):
    print(f"\nSEEN {json.dumps([name, seen])}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # The Transfer Engine would wait 10 s at exit for transfers to dead nodes.
