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

# Engines whose agent has closed while work that was given up on may still use them.
_still_busy: list[LocalNic] = []


class Nics:
    """Starts an engine for a protocol when a node first needs it. Thread-safe.

    Until then no memory is registered, so an agent that uses only shared memory and TCP exposes
    none.
    """

    def __init__(self, settings: Settings, plane: DataPlane) -> None:
        self._settings, self._plane = settings, plane
        self.staging_bytes: Future[int] = Future()  # Known once the master has read the setting.
        self.npu = current_npu(settings.protocol)  # That of the cache, once one is registered.
        self._nics: dict[str, LocalNic] = {}  # By protocol.
        self._kept: dict[tuple[int, int], Span] = {}
        # A device's tensors are not kept alive until a NIC has them. Each span's owner is weak.
        self._weak: list[Span] = []
        self._is_mapped = True
        self._is_closed = False
        self._lock = threading.Lock()

    def towards(self, protocol: str, node: Address) -> Nic:
        """Raises OSError or ConfigError if the protocol does not start here."""
        settings = self._settings
        staging_bytes = self.staging_bytes.result(settings.timeout_s)
        with self._lock:
            if self._is_closed:
                raise ConnectionError("the agent is closed")
            if protocol not in self._nics:
                host = local_host_towards(node)
                engine = TransferEngine(
                    protocol, host, settings.device_name, settings.timeout_s, self.npu
                )
                nic = self._nics[protocol] = LocalNic(self._plane, engine, staging_bytes)
                if self._is_mapped:
                    nic.register(self._live_spans())
            return self._nics[protocol].native

    def register(self, spans: Sequence[Span]) -> None:
        with self._lock:
            self._weak = [span for span in self._weak if span.owner() is not None]
            for span in spans:
                if span.device is None or span.owner is None:
                    self._kept.setdefault((span.address, span.size), span)
                else:
                    self._weak.append(span._replace(owner=weakref.ref(span.owner)))
                if span.device is not None and span.device.type == "npu":
                    self.npu = span.device.index
            for nic in self._nics.values() if self._is_mapped else ():
                nic.register(spans)

    def suspend(self) -> None:
        """Call it before registered memory is unmapped, with no transfer under way.

        A registration holds on to physical pages. It would keep them from being freed, and a NIC
        would go on reading them after the same addresses had been given new ones.
        """
        with self._lock:
            self._is_mapped = False
            for nic in self._nics.values():
                nic.unregister_all()

    def resume(self) -> None:
        """Call it once that memory is mapped again."""
        with self._lock:
            for nic in () if self._is_mapped else self._nics.values():
                nic.register(self._live_spans())
            self._is_mapped = True

    def forget(self) -> None:
        """Unregister all memory, and let go of it."""
        self.suspend()
        with self._lock:
            self._kept, self._weak, self._is_mapped = {}, [], True

    def prune(self) -> None:
        for nic in [*_still_busy]:
            if not nic.native.is_busy:
                with contextlib.suppress(ValueError):  # Another agent's thread was first.
                    _still_busy.remove(nic)

    def close(self) -> None:
        """Call it once the data plane is closed."""
        with self._lock:
            self._is_closed = True
            for nic in self._nics.values():
                nic.close()
                if nic.native.is_busy:
                    nic.unregister_all()
                    _still_busy.append(nic)
            self._nics, self._kept, self._weak = {}, {}, []

    def _live_spans(self) -> list[Span]:
        strong = (span._replace(owner=span.owner()) for span in self._weak)
        return [*self._kept.values(), *(span for span in strong if span.owner is not None)]
