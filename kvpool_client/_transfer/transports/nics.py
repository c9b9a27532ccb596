"""The Transfer Engines of one agent, and the caller's memory that they may read."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.system.address import Address, local_host_towards
from kvpool_client._common.transfer_engine import TransferEngine, current_npu
from kvpool_client._memory.views import Span
from kvpool_client._native import DataPlane, Nic
from kvpool_client._transfer.transports.nic import LocalNic

# Keeps alive the NICs of closed agents for as long as abandoned work may still use them.
_still_busy: list[LocalNic] = []


class Nics:
    """An agent's NICs, one for each protocol, and the memory to register with them. Thread-safe.

    A protocol's Transfer Engine starts when a node first needs it. Until then no memory is
    registered, so an agent that uses only shared memory and TCP exposes none.
    """

    def __init__(self, settings: Settings, plane: DataPlane) -> None:
        self._settings = settings
        self._plane = plane
        self.staging_bytes: Future[int] = Future()  # Known once the master has read the setting.
        self.npu = current_npu(settings.protocol)  # Later, that of the registered cache.
        self._nics: dict[str, LocalNic] = {}  # By protocol.
        self._strong_spans: dict[tuple[int, int], Span] = {}  # By address and size.
        # A device's tensors are not kept alive until a NIC has them. Each owner is a weakref.
        self._weak_spans: list[Span] = []
        self._is_mapped = True  # False between suspend() and resume().
        self._is_closed = False
        self._lock = threading.Lock()

    def get_or_start(self, protocol: str, node: Address) -> Nic:
        """Return the NIC for a protocol, started if need be on the interface that reaches `node`.

        Raises OSError or ConfigError if the protocol does not start here.
        """
        settings = self._settings
        staging_bytes = self.staging_bytes.result(settings.timeout_s)
        with self._lock:
            if self._is_closed:
                raise ConnectionError("the agent is closed")
            if protocol not in self._nics:
                host = local_host_towards(node)
                transfer_engine = TransferEngine(
                    protocol, host, settings.device_name, settings.timeout_s, self.npu
                )
                nic = LocalNic(self._plane, transfer_engine, staging_bytes)
                self._nics[protocol] = nic
                if self._is_mapped:
                    nic.register(self._live_spans())
            return self._nics[protocol].native

    def register(self, spans: Sequence[Span]) -> None:
        """Register memory with each NIC that is running, and with any that starts later."""
        with self._lock:
            self._weak_spans = [span for span in self._weak_spans if span.owner() is not None]
            for span in spans:
                if span.device is None or span.owner is None:
                    self._strong_spans.setdefault((span.address, span.size), span)
                else:
                    self._weak_spans.append(span._replace(owner=weakref.ref(span.owner)))
                if span.device is not None and span.device.type == "npu":
                    self.npu = span.device.index
            if self._is_mapped:
                for nic in self._nics.values():
                    nic.register(spans)

    def suspend(self) -> None:
        """Unregister all memory until resume(). Call it before that memory is unmapped.

        No transfer may be under way. A registration holds on to physical pages. It would keep them
        from being freed, and a NIC would go on reading them after the same addresses had been given
        new ones.
        """
        with self._lock:
            self._is_mapped = False
            for nic in self._nics.values():
                nic.unregister_all()

    def resume(self) -> None:
        """Register the memory again, once it is mapped again."""
        with self._lock:
            if not self._is_mapped:
                for nic in self._nics.values():
                    nic.register(self._live_spans())
            self._is_mapped = True

    def forget(self) -> None:
        """Unregister all memory, and let go of it."""
        self.suspend()
        with self._lock:
            self._strong_spans = {}
            self._weak_spans = []
            self._is_mapped = True

    def prune(self) -> None:
        """Stop the NICs of closed agents whose abandoned work has ended."""
        for nic in [*_still_busy]:
            if not nic.native.is_busy:
                with contextlib.suppress(ValueError):  # Another agent's thread was first.
                    _still_busy.remove(nic)

    def close(self) -> None:
        """Stop the NICs. Call it once the data plane is closed."""
        with self._lock:
            self._is_closed = True
            for nic in self._nics.values():
                nic.close()
                if nic.native.is_busy:
                    nic.unregister_all()
                    _still_busy.append(nic)
            self._nics = {}
            self._strong_spans = {}
            self._weak_spans = []

    def _live_spans(self) -> list[Span]:
        strong = (span._replace(owner=span.owner()) for span in self._weak_spans)
        return [*self._strong_spans.values(), *(span for span in strong if span.owner is not None)]
