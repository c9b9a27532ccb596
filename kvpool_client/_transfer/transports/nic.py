"""This process's end of one of the Transfer Engine's protocols."""

import logging
import struct
import sys
import threading
from collections.abc import Sequence

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.transfer_engine import TransferEngine
from kvpool_client._memory.views import Span
from kvpool_client._native import Call, CallQueue, DataPlane, Nic
from kvpool_client._transfer.threads import serve_call
from kvpool_client._transfer.transports.regions import Range, new_ranges

logger = logging.getLogger(__name__)

# The releases whose C++ functions the native workers call. For each, the default values of the
# fields of its TransferRequest that follow the five which every release has.
_REQUEST_TAILS = {
    "0.3.13.post1": bytes(16),
    "0.3.14": bytes(24) + struct.pack("<ii", 1, -1),  # Medium priority, and any NIC.
}
# For any other release. A frozen node holds at most two of them.
_PYTHON_THREADS = 5


class LocalNic:
    """A Transfer Engine, its staging buffer, and the caller's memory that it has registered."""

    def __init__(self, plane: DataPlane, engine: TransferEngine, staging_bytes: int) -> None:
        self._engine = engine
        self._registered: list[Range] = []
        self._spans: list[Span] = []  # They keep the registered memory alive.
        self._calls = CallQueue()
        staging = engine.allocate(staging_bytes)
        try:
            self.native = _call_natively(plane, engine, staging, staging_bytes)
        except RuntimeError as reason:
            logger.warning(
                "kvpool will call the Transfer Engine from Python, which is slower beside a busy "
                "engine: %s. Install release %s.",
                *(reason, " or ".join(_REQUEST_TAILS)),
            )
            self.native = plane.add_python_nic(staging, staging_bytes, self._calls)
            for _ in range(_PYTHON_THREADS):
                threading.Thread(target=self._serve, name="kvpool-nic", daemon=True).start()

    def register(self, spans: Sequence[Span]) -> None:
        """Puts from memory that cannot be registered are staged."""
        for on_device in (False, True):
            wanted = [(s.address, s.size) for s in spans if (s.device is not None) == on_device]
            alignment = self._engine.device_alignment if on_device else 1
            ranges = new_ranges(wanted, self._registered, alignment)
            if ranges:
                self._spans += [s for s in spans if (s.device is not None) == on_device]
            try:
                for address, size in ranges:
                    self._engine.register(address, size, on_device=on_device)
                    self._registered.append((address, size))
            except ConfigError as error:
                logger.warning("kvpool will stage its puts in host memory, since %s", error)
        self.native.set_registered(self._registered)

    def unregister_all(self) -> None:
        self.native.set_registered([])
        while self._registered:
            self._engine.unregister(self._registered.pop()[0])
        # Work that was given up on can no longer reach a device, but the CPU may be its reader.
        self._spans = [span for span in self._spans if span.device is None and self.native.is_busy]

    def close(self) -> None:
        self._calls.close()

    def _serve(self) -> None:
        while not self._calls.is_closed:
            serve_call(self._calls, self._transfer, timeout_s=60)

    def _transfer(self, call: Call) -> bool:
        (is_put,), *pieces = call.arguments
        binding = self._engine.binding
        move = binding.batch_transfer_sync_write if is_put else binding.batch_transfer_sync_read
        return bool(move(call.name, *pieces) == 0)


def _call_natively(plane: DataPlane, engine: TransferEngine, staging: int, size: int) -> Nic:
    """Raises RuntimeError if the workers cannot call this build."""
    if engine.version not in _REQUEST_TAILS:
        raise RuntimeError(f"it does not know the types of release {engine.version or '(unnamed)'}")
    module_path = sys.modules["mooncake.engine"].__file__ or ""
    pointer, tail = engine.binding.get_engine_ptr(), _REQUEST_TAILS[engine.version]
    return plane.add_mooncake_nic(staging, size, module_path, pointer, tail)
