"""Puts and gets a cache's blocks through a real node, with the calls that the connector makes."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu.layouts import Cache
from benchmarks.gpu.timing import Direction, StartPass
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_TIMEOUT_S
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._common.protocol.messages import commit_request, outcomes_of
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.paged import Blocks
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.handle import Result, TransferHandle
from kvpool_client._transfer.manager import TransferManager

_NAMESPACE = make_namespace({"name": "benchmark"})
_TIMEOUT_S = 30.0


class BenchmarkFailed(Exception):
    """Raised when a figure would be misleading. The message says why."""


class PoolCopier:
    """A Copier that goes through a pool. It takes the host path unless a device path is chosen."""

    def __init__(self, master_address: str, cache: Cache) -> None:
        settings = Settings(master_address, timeout_s=_TIMEOUT_S)
        self._cache = cache
        self._master = MasterClient(settings, [_NAMESPACE])
        self._transfers = TransferManager(settings)
        self._stored_keys = b""
        (node,) = self._master.list_nodes()
        self._route = self._transfers.transports.open_now(node)
        if self._route.path != "shm":
            self.close()
            raise BenchmarkFailed(
                f"the node is reached by {self._route.path} and not by shared memory. Set TMPDIR "
                "to a folder that can hold Unix sockets."
            )

    def use_native_path(self, device: torch.device) -> None:
        """Chooses the native path, and returns once the whole segment is pinned."""
        try:
            path = self._transfers.device_path(device)
        except ConfigError as error:
            raise BenchmarkFailed(str(error)) from error
        if path.is_portable:
            raise BenchmarkFailed(
                f"kvpool fell back to the portable path on {device}, because {path.why_portable}. "
                "The native path was not measured. Run 'kvpool doctor --gpu'."
            )
        self._transfers.start_pinning()
        self._wait_until_pinned()

    def use_portable_path(self, device: torch.device) -> None:
        """Chooses the portable path. No setting does that, so it hides the device's maker."""
        logging.disable(logging.WARNING)  # The fall-back would log a warning.
        try:
            with mock.patch.object(runtime, "cuda_ordinal", return_value=None):
                self._transfers.device_path(device)
        except ConfigError as error:
            raise BenchmarkFailed(f"the portable path failed: {error.__cause__}") from error
        finally:
            logging.disable(logging.NOTSET)

    @contextlib.contextmanager
    def moving(self, direction: Direction) -> Iterator[Sequence[StartPass]]:
        if direction == "put":
            self._cache.change_every_byte()  # Or what the segment held before could pass the check.
            with self._putting() as put:
                yield [put]
        elif direction == "get":
            with self._getting() as get:
                yield [get]
        else:
            with self.moving("put") as (put,):
                put()
            with self._getting() as get, self._putting() as put:
                yield [put, get]
            with self._getting() as get:  # Checks what that put wrote.
                get()

    def close(self) -> None:
        self._transfers.close()
        self._master.close()

    def _wait_until_pinned(self) -> None:
        link, size_bytes = self._route.link, self._route.node.capacity_bytes
        pinned_bytes, grew_at = 0, time.monotonic()
        while pinned_bytes < size_bytes:
            time.sleep(0.01)
            if link.pinned_bytes > pinned_bytes:
                pinned_bytes, grew_at = link.pinned_bytes, time.monotonic()
            elif time.monotonic() > grew_at + _TIMEOUT_S:
                raise BenchmarkFailed(
                    f"only {pinned_bytes >> 20} of the segment's {size_bytes >> 20} MiB were "
                    "pinned. The log above has the driver's error. Free memory on the GPU and the "
                    "host, and run 'kvpool doctor --gpu'."
                )

    @contextlib.contextmanager
    def _putting(self) -> Iterator[StartPass]:
        """Yields what starts a put. Every pass writes the same bytes to one reservation."""
        source = self._cache.source
        request = pb.Request(namespace_id=_NAMESPACE.id, keys=os.urandom(KEY_BYTES * len(source)))
        request.reserve.sizes = source.values.stored_sizes()
        request.reserve.lease_ms = 1000 * MAX_TIMEOUT_S
        reply = self._ask(request, expected=pb.GRANTED)
        with self._passes(request, reply, source) as start:
            yield start
        every_row = np.ones(len(source), np.bool_)
        self._ask(commit_request(request, reply, every_row, every_row), expected=pb.STORED)
        self._stored_keys = request.keys

    @contextlib.contextmanager
    def _getting(self) -> Iterator[StartPass]:
        request = pb.Request(namespace_id=_NAMESPACE.id, keys=self._stored_keys, locate=pb.Empty())
        reply = self._ask(request, expected=pb.PRESENT)
        self._cache.clear_target()
        with self._passes(request, reply, self._cache.target) as start:
            yield start
        if not self._cache.target_equals_source():
            raise BenchmarkFailed("a get gave other bytes than were put. Report this as a bug.")

    @contextlib.contextmanager
    def _passes(self, request: pb.Request, reply: pb.Reply, blocks: Blocks) -> Iterator[StartPass]:
        handles: list[TransferHandle] = []

        def start() -> TransferHandle:
            handles.append(self._transfers.start(request, reply, blocks.values))
            return handles[-1]

        if device := blocks.paged.device:  # A trial must not wait for its own preparation.
            runtime.record_event(device).synchronize()
        yield start
        results = np.concatenate([handle.results() for handle in handles])
        if failures := {Result(code).name for code in np.unique(results)} - {Result.MOVED.name}:
            raise BenchmarkFailed(
                f"blocks of a {'put' if request.HasField('reserve') else 'get'} ended as "
                f"{' and '.join(sorted(failures))}. See the log above, and run "
                "'kvpool doctor --gpu'."
            )

    def _ask(self, request: pb.Request, expected: int) -> pb.Reply:
        (reply,) = self._master.exchange([request])
        if others := set(outcomes_of(reply).tolist()) - {expected}:
            raise BenchmarkFailed(
                f"the master answered {pb.Outcome.Name(others.pop())} in place of "
                f"{pb.Outcome.Name(expected)}. See its log above, and run this on a quiet host."
            )
        return reply
