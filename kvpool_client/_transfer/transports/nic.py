"""Connects one Transfer Engine to the data plane, as the NIC for its protocol."""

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

# The releases whose C++ functions the native workers can call. A TransferRequest starts with the
# same five fields in each, and these are the default values of the fields that follow.
_REQUEST_TAILS = {
    "0.3.13.post1": bytes(16),
    "0.3.14": bytes(24) + struct.pack("<ii", 1, -1),  # Medium priority, and any NIC.
}
# The threads that call any other release from Python. A frozen node holds at most two of them.
_PYTHON_THREADS = 5


class LocalNic:
    """A Transfer Engine, its staging buffer, and the caller's memory that it has registered."""

    def __init__(
        self, plane: DataPlane, transfer_engine: TransferEngine, staging_bytes: int
    ) -> None:
        self._transfer_engine = transfer_engine
        self._registered: list[Range] = []
        self._spans: list[Span] = []  # They keep the registered memory alive.
        self._calls = CallQueue()
        staging = transfer_engine.allocate(staging_bytes)
        try:
            self.native = _add_mooncake_nic(plane, transfer_engine, staging, staging_bytes)
        except RuntimeError as reason:
            logger.warning(
                "kvpool will call the Transfer Engine from Python, which is slower beside a busy "
                "engine: %s. Install release %s.",
                reason,
                " or ".join(_REQUEST_TAILS),
            )
            self.native = plane.add_python_nic(staging, staging_bytes, self._calls)
            for _ in range(_PYTHON_THREADS):
                threading.Thread(target=self._serve, name="kvpool-nic", daemon=True).start()

    def register(self, spans: Sequence[Span]) -> None:
        """Register memory, so that puts read it in place. What cannot be registered is staged."""
        for on_device in (False, True):
            chosen = [span for span in spans if (span.device is not None) == on_device]
            wanted = [(span.address, span.size) for span in chosen]
            alignment = self._transfer_engine.device_alignment if on_device else 1
            ranges = new_ranges(wanted, self._registered, alignment)
            if ranges:
                self._spans += chosen
            try:
                for address, size in ranges:
                    self._transfer_engine.register(address, size, on_device=on_device)
                    self._registered.append((address, size))
            except ConfigError as error:
                logger.warning("kvpool will stage its puts in host memory, since %s", error)
        self.native.set_registered(self._registered)

    def unregister_all(self) -> None:
        self.native.set_registered([])
        while self._registered:
            address, _ = self._registered.pop()
            self._transfer_engine.unregister(address)
        # Abandoned work can no longer reach device memory. It can still read host memory, if the
        # CPU does its copying, so that memory is kept alive.
        self._spans = [span for span in self._spans if span.device is None and self.native.is_busy]

    def close(self) -> None:
        self._calls.close()

    def _serve(self) -> None:
        while not self._calls.is_closed:
            serve_call(self._calls, self._transfer, timeout_s=60)

    def _transfer(self, call: Call) -> bool:
        """Run one batch through Mooncake's Python API. The call's name is the peer's address."""
        (is_put,), *pieces = call.arguments
        binding = self._transfer_engine.binding
        if is_put:
            code = binding.batch_transfer_sync_write(call.name, *pieces)
        else:
            code = binding.batch_transfer_sync_read(call.name, *pieces)
        return bool(code == 0)


def _add_mooncake_nic(
    plane: DataPlane, transfer_engine: TransferEngine, staging: int, staging_bytes: int
) -> Nic:
    """Add a NIC that the workers call directly, or raise RuntimeError if they cannot."""
    version = transfer_engine.version
    if version not in _REQUEST_TAILS:
        raise RuntimeError(f"it does not know the types of release {version or '(unnamed)'}")
    module_path = sys.modules["mooncake.engine"].__file__ or ""
    pointer = transfer_engine.binding.get_engine_ptr()
    return plane.add_mooncake_nic(
        staging, staging_bytes, module_path, pointer, _REQUEST_TAILS[version]
    )
