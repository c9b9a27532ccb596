"""Provides the child processes, pools, busy threads and tables that the benchmarks share."""

import contextlib
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from support.pool import Cluster

KIB = 1 << 10
MIB = 1 << 20


class Remote:
    """An object in a child process, so that the systems under comparison share no interpreter."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()

    def start(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Calls a method, and returns a function that waits for its result."""
        self._pipe.send((method, arguments))
        return self._pipe.recv

    def call(self, method: str, *arguments: Any) -> Any:
        return self.start(method, *arguments)()


def _serve(pipe: Connection, make: Callable[..., Any], arguments: Sequence[Any]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Mooncake logs there.
    subject = make(*arguments)
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(subject, method)(*arguments))


@contextlib.contextmanager
def kvpool_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster(folder)) as cluster:
        yield cluster


def spin(is_over: Callable[[], bool]) -> None:
    while not is_over():
        sum(range(1000))


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    """Runs Python in another thread, which gives up the GIL only when it is made to."""
    over = threading.Event()
    thread = threading.Thread(target=spin, args=[over.is_set])
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
