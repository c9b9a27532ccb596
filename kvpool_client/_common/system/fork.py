"""Lets a forked child call the master, or else makes its calls fail at once and say why.

gRPC survives a fork only if no other thread is inside it at that moment. Otherwise the child hangs
or crashes when it uses gRPC.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import grpc

from kvpool_client._common.errors import PoolUnavailable

P = ParamSpec("P")
T = TypeVar("T")

_MAX_WAIT_S = 0.2  # The longest that a fork waits for the calls in progress.


class _ForkGuard:
    """Keeps this process's calls and its forks apart."""

    def __init__(self) -> None:
        self._gate = threading.RLock()  # A fork holds it, so that no call starts.
        self._callers: set[int] = set()  # The threads that are in a call.
        self._idle_channel: grpc.Channel | None = None
        self._damage = ""  # Why gRPC cannot be used in this process.
        os.register_at_fork(
            before=self._wait_for_calls,
            after_in_parent=self._gate.release,
            after_in_child=self._check_in_child,
        )

    def wrap(self, call: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(call)
        def guarded(*arguments: P.args, **options: P.kwargs) -> T:
            if self._damage:
                raise PoolUnavailable(
                    f"gRPC does not work in this process, since it was forked {self._damage}. "
                    "Fork before the first use of kvpool, or start workers with 'spawn'."
                )
            thread = threading.get_ident()
            try:
                with self._gate:
                    self._callers.add(thread)
                    # When its last channel is gone, gRPC shuts down on a thread of its own, under
                    # a lock that a fork would copy. This channel is never used or closed.
                    self._idle_channel = self._idle_channel or grpc.insecure_channel("unix:/")
                return call(*arguments, **options)
            finally:
                self._callers.discard(thread)

        return guarded

    def _wait_for_calls(self) -> None:
        self._gate.acquire()
        deadline = time.monotonic() + _MAX_WAIT_S
        while self._callers and time.monotonic() < deadline:
            time.sleep(0.001)

    def _check_in_child(self) -> None:
        self._gate.release()
        support = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower()
        if self._callers:
            self._damage = "during another thread's call to the master"
        elif self._idle_channel and support in ("0", "f", "false", "n", "no"):
            self._damage = "with GRPC_ENABLE_FORK_SUPPORT turned off"
        self._callers.clear()


apart_from_forks = _ForkGuard().wrap
"""A decorator for the function through which every blocking call to a master goes."""
