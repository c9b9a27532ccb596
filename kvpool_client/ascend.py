"""kvpool as a backend of vllm-ascend's AscendStoreConnector. docs/vllm.md lists what it lacks."""

import importlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from kvpool_client._agent import Agent, PutOutcome
from kvpool_client._errors import PoolUnavailable
from kvpool_client._plugin import ASCEND_BACKENDS
from kvpool_client._settings import AgentNamespace, Settings, names_of

__all__ = ["KVPoolBackend"]

logger = logging.getLogger(__name__)

T = TypeVar("T")
Pieces = Sequence[Sequence[int]]

try:
    _Backend: Any = importlib.import_module(f"{ASCEND_BACKENDS}.base").Backend
except ModuleNotFoundError:  # Before vllm-ascend 0.35.
    _Backend = importlib.import_module(f"{ASCEND_BACKENDS}.backend").Backend

# Its calls hold up the engine, so after one has failed, the next ones do not try.
_REST_S = 5.0


class KVPoolBackend(_Backend):
    """An Agent, whose arguments are in the extra config."""

    requires_exists_before_put = False

    def __init__(
        self,
        parallel_config: Any,
        lazy_init: bool = False,
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        # The other keys are that connector's own.
        names = ["config", *names_of(Settings, AgentNamespace)]
        given = {name: value for name, value in (extra_config or {}).items() if name in names}
        self._agent = Agent(**given)
        npu = getattr(torch, "npu", None)
        self._device = torch.device("npu", npu.current_device()) if npu else torch.device("cpu")
        self._resting_until = 0.0

    @classmethod
    def create_scheduler_client(cls, parallel_config: Any) -> "KVPoolBackend":
        return cls(parallel_config, extra_config={"global_segment_size": 0})

    def set_device(self) -> None:
        torch.get_device_module(self._device).set_device(self._device)

    def register_buffer(self, *buffers: Any) -> None:
        """Nothing to do: blocks pass through host memory."""

    def exists(self, keys: list[str]) -> list[int]:
        return self._try(lambda: [*map(int, self._agent.exists(keys))], [0] * len(keys))

    def put(
        self, keys: list[str], addrs: Pieces, sizes: Pieces, session_ids: Any = None, **where: Any
    ) -> list[bool]:
        def put() -> list[bool]:
            pieces = self._pieces(addrs, sizes, **where)
            values = (torch.cat(value).cpu() for value in pieces)
            kept = (PutOutcome.STORED, PutOutcome.PRESENT)
            return [outcome in kept for outcome in self._agent.put(keys, values)]

        return self._try(put, [False] * len(keys))

    def get(self, keys: list[str], addrs: Pieces, sizes: Pieces, **where: Any) -> list[int]:
        """0 for each key whose bytes were verified and copied, and -1 for the others."""

        def get() -> list[int]:
            values = [torch.empty(sum(lengths), dtype=torch.uint8) for lengths in sizes]
            found = self._agent.get(keys, values)
            for pieces, value in zip(self._pieces(addrs, sizes, **where), values, strict=True):
                parts = value.to(pieces[0].device).split([len(piece) for piece in pieces])
                for piece, part in zip(pieces, parts, strict=True):
                    piece.copy_(part)
            torch.get_device_module(self._device).synchronize()
            return [0 if is_found else -1 for is_found in found]

        return self._try(get, [-1] * len(keys))

    def close(self) -> None:
        self._agent.close()

    def _pieces(self, addrs: Pieces, sizes: Pieces, memory_location: Any = None) -> list[list[Any]]:
        on_host = getattr(memory_location, "value", None) == "host"
        device = torch.device("cpu") if on_host else self._device
        return [
            [_tensor_at(address, size, device) for address, size in zip(*value, strict=True)]
            for value in zip(addrs, sizes, strict=True)
        ]

    def _try(self, call: Callable[[], T], otherwise: T) -> T:
        if time.monotonic() < self._resting_until:
            return otherwise
        try:
            return call()
        except PoolUnavailable as error:
            logger.warning("going on without the pool: %s", error)
            self._resting_until = time.monotonic() + _REST_S
        except ValueError as error:  # Such as a key that another cache shape was stored under.
            logger.warning("kvpool refused a call: %s", error)
        return otherwise


def _tensor_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    bindings = importlib.import_module("torch_npu")._C if device.type == "npu" else torch._C
    storage = bindings._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,))
