"""The bounded buffer in which the Transfer Engine's gets land."""

import mmap
import threading
import time

import numpy as np

_SLOTS = 8
_SMALLEST_SLOT_BYTES = 512 << 10
# Longer than the Transfer Engine goes on with a transfer that it reported as failed.
_QUARANTINE_S = 90.0


class Staging:
    """Equal slots. Late bytes in a reused one fail a checksum; quarantine makes that rare."""

    def __init__(self, size_bytes: int) -> None:
        self._memory = np.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), np.uint8)
        self.address, self.size_bytes = self._memory.ctypes.data, size_bytes
        self.slot_bytes = min(size_bytes, max(size_bytes // _SLOTS, _SMALLEST_SLOT_BYTES)) & ~63
        last = self.address + size_bytes - self.slot_bytes
        self._free_at = dict.fromkeys(range(self.address, last + 1, self.slot_bytes), 0.0)
        self._changed = threading.Condition()

    def take(self, timeout_s: float) -> int | None:
        with self._changed:
            slot = self._changed.wait_for(self._free_slot, timeout_s)
            if slot is not None:
                del self._free_at[slot]
            return slot

    def give_back(self, slot: int, *, quiet: bool) -> None:
        with self._changed:
            self._free_at[slot] = 0.0 if quiet else time.monotonic() + _QUARANTINE_S
            self._changed.notify()

    def _free_slot(self) -> int | None:
        now = time.monotonic()
        return next((slot for slot, free_at in self._free_at.items() if free_at <= now), None)
