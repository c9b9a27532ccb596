"""A fake Transfer Engine that reads the stand-in's device memory, and records each piece."""

import ctypes
import mmap
import threading
from typing import NamedTuple
from unittest import mock

import numpy as np
from support.cuda_stand_in.gpu import DEVICE_BIT

from kvpool_client import Agent, ConfigError


class Piece(NamedTuple):
    """One contiguous range that was written to the node or read from it, by its local address."""

    is_write: bool
    address: int
    size: int

    @property
    def on_device(self):
        return bool(self.address & DEVICE_BIT)


class RecordingTransferEngine:
    """A fake Transfer Engine that reaches one real node by mapping its segment.

    Its version is unknown to kvpool, which therefore calls it from Python.
    """

    version = ""
    device_alignment = 1

    def __init__(self, node, *, has_gpudirect=True):
        with Agent(node.address) as agent:
            self._base = agent._master.list_nodes()[0].engine_base
        self._segment = np.memmap(node.segment(), np.uint8, "r+")
        self._has_gpudirect = has_gpudirect
        self._allocations = []
        self.binding = self
        self.registered = {}  # The size of each range, by address.
        self.pieces = []
        self.threads = set()  # Those that have called it to transfer.

    def installed(self):
        """Return a patch under which agents get this object in place of a real one."""
        return mock.patch(
            "kvpool_client._transfer.transports.nics.TransferEngine", return_value=self
        )

    def allocate(self, size_bytes):
        self._allocations.append(np.frombuffer(mmap.mmap(-1, size_bytes), np.uint8))
        self.register(self._allocations[-1].ctypes.data, size_bytes)
        return self._allocations[-1].ctypes.data

    def register(self, address, size_bytes, *, on_device=False):
        assert on_device == bool(address & DEVICE_BIT)
        assert not [
            a for a, n in self.registered.items() if a < address + size_bytes and address < a + n
        ]
        if on_device and not self._has_gpudirect:
            raise ConfigError("there is no GPUDirect")
        self.registered[address] = size_bytes

    def unregister(self, address):
        del self.registered[address]

    def batch_transfer_sync_write(self, peer, *pieces):
        return self._transfer(True, *pieces)

    def batch_transfer_sync_read(self, peer, *pieces):
        return self._transfer(False, *pieces)

    def _transfer(self, is_write, addresses, remote_addresses, sizes):
        self.threads.add(threading.current_thread())
        for address, remote, size in zip(addresses, remote_addresses, sizes, strict=True):
            assert any(a <= address and address + size <= a + n for a, n in self.registered.items())
            self.pieces.append(Piece(is_write, address, size))
            ours = address & ~DEVICE_BIT
            theirs = self._segment[remote - self._base :].ctypes.data
            if is_write:
                ctypes.memmove(theirs, ours, size)
            else:
                ctypes.memmove(ours, theirs, size)
        return 0
