"""Wraps the Transfer Engine, so that a test can delay its writes and see its registrations."""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kvpool_client._common.transfer_engine import TransferEngine
from support.cuda_stand_in.gpu import DEVICE_BIT


class ScriptedNic(TransferEngine):
    """The real Transfer Engine, with writes that wait until `may_write` is set.

    Like a NIC with GPUDirect, it reads the stand-in GPU's memory. Its version is unknown, so kvpool
    calls it from Python, one batch at a time for each node.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.version, self.reads_devices = "scripted", True
        self.may_write = threading.Event()
        self.may_write.set()
        self.started_writes = 0
        self.registered: dict[int, int] = {}  # The size of each range of the caller's, by address.
        self.on_change: Callable[[str], None] = lambda change: None

    @property
    def binding(self) -> SimpleNamespace:
        real = super().binding
        return SimpleNamespace(
            batch_register_memory=real.batch_register_memory,
            batch_unregister_memory=real.batch_unregister_memory,
            batch_transfer_sync_read=real.batch_transfer_sync_read,
            batch_transfer_sync_write=self._write,
        )

    def register(self, address: int, size_bytes: int, *, on_device: bool = False) -> None:
        super().register(address & ~DEVICE_BIT, size_bytes)
        self.registered[address] = size_bytes
        self.on_change("register")

    def unregister(self, address: int) -> None:
        super().unregister(address & ~DEVICE_BIT)
        del self.registered[address]
        self.on_change("unregister")

    def _write(self, peer: str, local: list[int], remote: list[int], sizes: list[int]) -> int:
        self.started_writes += 1
        self.may_write.wait()
        on_host = [address & ~DEVICE_BIT for address in local]
        return super().binding.batch_transfer_sync_write(peer, on_host, remote, sizes)
