"""Provides the child processes, pools, busy threads and tables that the benchmarks share."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


class Remote:
    """An object in a child process, so that the systems under comparison share no interpreter."""

    def __init__(
        self, make: Callable[..., Any], *arguments: Any, python: Path | None = None
    ) -> None:
        """With the `python` of another commit, the object uses that commit's kvpool."""
        context = multiprocessing.get_context("spawn")
        context.set_executable(str(python or sys.executable))
        packages = [*map(str, python.parents[1].glob("lib/*/site-packages"))] if python else []
        self._pipe, theirs = context.Pipe()
        recipe = pickle.dumps((make, arguments))
        self._process = context.Process(target=_serve, args=(theirs, packages, recipe))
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


def _serve(pipe: Connection, packages: list[str], recipe: bytes) -> None:
    sys.path[:0] = packages  # Before the first import of kvpool.
    make, arguments = pickle.loads(recipe)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Mooncake logs there.
    subject = make(*arguments)
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(subject, method)(*arguments))


@contextlib.contextmanager
def kvpool_cluster() -> Iterator[Any]:
    from support.pool import Cluster  # It imports private modules, which other commits may lack.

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


def cpu_seconds(pid: int) -> float:
    """The CPU time that a process has used, in all its threads."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def ratio_with_quartiles(ours: npt.ArrayLike, theirs: npt.ArrayLike) -> str:
    """The median of the rounds' own ratios, and their quartiles, such as "0.87 (0.86 to 0.90)"."""
    low, median, high = np.percentile(np.divide(ours, theirs), [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
