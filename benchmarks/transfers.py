"""Measures puts and gets beside Mooncake Store, memcpy and a bare socket.

The contestants move the same blocks in turn, round after round, and every byte is compared.
"""

import contextlib
import ctypes
import hashlib
import socket
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import mooncake
from benchmarks.harness import KIB, MIB, Remote, kvpool_cluster, print_table
from kvpool_client import Agent, PutOutcome

WORKING_SET_BYTES = 512 * MIB
CALL_BYTES = 32 * MIB
SEGMENT_BYTES = 768 * MIB
ROUNDS = 9


class Shape(NamedTuple):
    """The size of a block, and the number of pieces that it is gathered from."""

    name: str
    block_bytes: int
    pieces: int  # As many as a block has layers, each in a region of its own.


LARGE = Shape("2 MiB in 64 pieces", 2 * MIB, 64)
SMALL = Shape("64 KiB", 64 * KIB, 1)


class Contestant:
    """One way to move blocks. A subclass's `prepare` returns the calls that are timed."""

    def __init__(self, memory: Any = None) -> None:
        memory = np.zeros(2 * WORKING_SET_BYTES, np.uint8) if memory is None else memory
        self.source, self.target = memory.reshape(2, -1)
        self.source.view(np.uint64)[:] = np.arange(WORKING_SET_BYTES // 8, dtype=np.uint64)

    def round(self, shape: Shape, number: int) -> tuple[float, float]:
        """Puts and gets the whole working set, and returns both rates in GB/s."""
        self.source.view(np.uint64)[:] += np.uint64(1)
        self.target[:] = 0
        count, step = WORKING_SET_BYTES // shape.block_bytes, CALL_BYTES // shape.block_bytes
        keys = [hashlib.sha256(f"{shape} {number} {i}".encode()).digest() for i in range(count)]
        rates = []
        for is_put, memory in ((True, self.source), (False, self.target)):
            layers = memory.reshape(shape.pieces, count, -1)
            calls = [
                self.prepare(is_put, keys[i : i + step], layers, range(i, i + step))
                for i in range(0, count, step)
            ]
            started = time.perf_counter()
            results = [call() for call in calls]
            rates.append(WORKING_SET_BYTES / (time.perf_counter() - started) / 1e9)
            assert all(self.succeeded(result, is_put, shape) for result in results)
        assert np.array_equal(self.source, self.target), "the data came back changed"
        self.clear()
        return rates[0], rates[1]

    def prepare(
        self, is_put: bool, keys: list[bytes], layers: Any, ids: range
    ) -> Callable[[], Any]:
        raise NotImplementedError

    def succeeded(self, result: Any, is_put: bool, shape: Shape) -> bool:
        return True

    def clear(self) -> None:
        pass


class Kvpool(Contestant):
    """A kvpool agent. Its pool is never emptied, so its puts also pay for eviction."""

    def __init__(self, master: str, shared_memory: bool) -> None:
        self._agent = Agent(master, timeout_s=30, shared_memory=shared_memory)
        self._caches: dict[tuple[bool, tuple[int, ...]], Any] = {}
        super().__init__()

    def prepare(
        self, is_put: bool, keys: list[bytes], layers: Any, ids: range
    ) -> Callable[[], Any]:
        if (is_put, layers.shape) not in self._caches:
            self._caches[is_put, layers.shape] = self._agent.register_cache(layers)
        cache, block_ids = self._caches[is_put, layers.shape], list(ids)
        call = self._agent.put if is_put else self._agent.get
        return lambda: call(keys, cache[block_ids])

    def succeeded(self, result: Any, is_put: bool, shape: Shape) -> bool:
        return set(result) == {PutOutcome.STORED if is_put else True}


class Mooncake(Contestant):
    """A Mooncake Store client. With `segment_bytes` None, it goes through a segment daemon."""

    def __init__(self, address: str, segment_bytes: int | None) -> None:
        if segment_bytes is None:  # Through the daemon, which needs its own kind of buffer.
            self._store = mooncake.new_store()
            assert self._store.setup_dummy(2 * WORKING_SET_BYTES, 16 * MIB, address) == 0
            base = self._store.alloc_from_mem_pool(2 * WORKING_SET_BYTES)
            memory = np.frombuffer(
                (ctypes.c_ubyte * (2 * WORKING_SET_BYTES)).from_address(base), np.uint8
            )
        else:
            self._store = mooncake.connect(address, segment_bytes)
            memory = np.zeros(2 * WORKING_SET_BYTES, np.uint8)
        assert self._store.register_buffer(memory.ctypes.data, memory.nbytes) == 0
        super().__init__(memory)

    def prepare(
        self, is_put: bool, keys: list[bytes], layers: Any, ids: range
    ) -> Callable[[], Any]:
        store, names = self._store, [key.hex() for key in keys]
        places = np.add.outer(np.array(ids) * layers.strides[1], [x.ctypes.data for x in layers])
        if len(layers) == 1:
            call, places = store.batch_put_from if is_put else store.batch_get_into, places[:, 0]
        else:
            call = (
                store.batch_put_from_multi_buffers if is_put else store.batch_get_into_multi_buffers
            )
        addresses, sizes = places.tolist(), np.full_like(places, layers.shape[2]).tolist()
        return lambda: call(names, addresses, sizes)

    def succeeded(self, result: Any, is_put: bool, shape: Shape) -> bool:
        return set(result) == {0 if is_put else shape.block_bytes}

    def clear(self) -> None:
        self._store.remove_all(True)


class Memcpy(Contestant):
    """Plain copies on one thread, a batch at a time in contiguous pieces of 2 MiB."""

    def __init__(self) -> None:
        super().__init__()
        self._segment = np.ones(WORKING_SET_BYTES, np.uint8)

    def prepare(
        self, is_put: bool, keys: list[bytes], layers: Any, ids: range
    ) -> Callable[[], Any]:
        first = ids.start * (WORKING_SET_BYTES // layers.shape[1])
        near, far = layers.ctypes.data + first, self._segment.ctypes.data + first
        to, source = (far, near) if is_put else (near, far)
        offsets = range(0, CALL_BYTES, 2 * MIB)
        return lambda: [ctypes.memmove(to + at, source + at, 2 * MIB) for at in offsets]


class SocketPeer:
    """The server for BareSocket. It stores bytes and returns them, with no index or checksum."""

    def __init__(self) -> None:
        self._segment = memoryview(np.ones(WORKING_SET_BYTES, np.uint8))
        self._listener = socket.create_server(("127.0.0.1", 0))
        for _ in range(2):
            threading.Thread(target=self._serve, daemon=True).start()

    def address(self) -> Any:
        return self._listener.getsockname()

    def _serve(self) -> None:
        connection, _ = self._listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while command := connection.recv(2, socket.MSG_WAITALL):
            place = self._segment[command[1] * CALL_BYTES :][:CALL_BYTES]
            if command[0]:
                connection.recv_into(place, CALL_BYTES, socket.MSG_WAITALL)
                connection.sendall(b"!")
            else:
                connection.sendall(place)


class BareSocket(Contestant):
    """Plain TCP, with scatter-gather calls on one connection for each direction."""

    def __init__(self, address: Any) -> None:
        super().__init__()
        self._connections = [socket.create_connection(address) for _ in range(2)]
        for connection in self._connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def prepare(
        self, is_put: bool, keys: list[bytes], layers: Any, ids: range
    ) -> Callable[[], Any]:
        connection = self._connections[is_put]
        pieces = [memoryview(layer[block]) for block in ids for layer in layers]

        def call() -> None:
            connection.sendall(bytes([is_put, ids.start // len(ids)]))
            if is_put:
                assert connection.sendmsg(pieces) == CALL_BYTES and connection.recv(1)
            else:
                assert connection.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0] == CALL_BYTES

        return call


def race(contestants: dict[str, Remote], shape: Shape) -> dict[str, list[tuple[float, float]]]:
    rates = defaultdict(list)
    for number in range(1 + ROUNDS):
        for name, contestant in contestants.items():
            rates[name].append(contestant.call("round", shape, number))
    return rates


def report(title: str, rates: dict[str, list[tuple[float, float]]]) -> None:
    """Prints the medians over the rounds, except the first, which warms pages and connections."""
    ours, rows = np.array(rates["kvpool"][1:]), []
    for name, theirs in rates.items():
        put, get = np.median(theirs[1:], 0)
        ratios = np.median(ours / np.array(theirs[1:]), 0)
        rows.append((name, f"{put:.1f}", f"{get:.1f}", *(f"{ratio:.2f}" for ratio in ratios)))
    print_table((title, "Put, GB/s", "Get, GB/s", "kvpool's put, times", "Get, times"), rows)


def same_host() -> None:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        pool = enter(kvpool_cluster()).serve(SEGMENT_BYTES)
        daemon = enter(mooncake.segment_daemon(enter(mooncake.master())[0], SEGMENT_BYTES))
        contestants = {
            "kvpool": enter(Remote(Kvpool, pool.address, True)),
            "Mooncake, segment in the caller": enter(
                Remote(Mooncake, enter(mooncake.master())[0], SEGMENT_BYTES)
            ),
            "Mooncake, segment in a daemon": enter(Remote(Mooncake, daemon, None)),
            "memcpy": enter(Remote(Memcpy)),
        }
        for shape in (LARGE, SMALL):
            report(f"Same host, {shape.name}", race(contestants, shape))


def first_put() -> None:
    ratios = []
    for _ in range(5):
        with (
            kvpool_cluster() as cluster,
            Remote(Kvpool, cluster.serve(SEGMENT_BYTES).address, True) as ours,
        ):
            puts = [ours.call("round", LARGE, number)[0] for number in range(4)]
        ratios.append(puts[0] / statistics.median(puts[1:]))
    print(
        f"\nFirst put into a fresh segment: {statistics.median(ratios):.2f} times the steady rate"
    )


def tcp() -> None:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        pool = enter(kvpool_cluster()).serve(SEGMENT_BYTES)
        master, _ = enter(mooncake.master())
        enter(Remote(mooncake.connect, master, SEGMENT_BYTES))
        contestants = {
            "kvpool": enter(Remote(Kvpool, pool.address, False)),
            "Mooncake": enter(Remote(Mooncake, master, 0)),
            "Bare socket": enter(Remote(BareSocket, enter(Remote(SocketPeer)).call("address"))),
        }
        report(f"TCP, {LARGE.name}", race(contestants, LARGE))


def run() -> None:
    same_host()
    first_put()
    tcp()
