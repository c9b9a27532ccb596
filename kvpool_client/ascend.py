"""kvpool as a backend of vllm-ascend's AscendStoreConnector. docs/vllm.md lists what it lacks."""

import importlib
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from kvpool_client._agent.agent import Agent, PutOutcome
from kvpool_client._common.config.settings import AgentNamespace, Settings, names_of
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BLOCK_BYTES
from kvpool_client._common.system.backoff import Backoff
from kvpool_client._memory.views import Span
from kvpool_client._native import Values
from kvpool_client._vllm_compat.ascend_backend import ASCEND_BACKENDS, find_backend_owner
from kvpool_client._vllm_compat.call_stack import find_engine
from kvpool_client._vllm_compat.weight_updates import patch_worker_calls

__all__ = ["KVPoolBackend"]

logger = logging.getLogger(__name__)

T = TypeVar("T")
Pieces = Sequence[Sequence[int]]

try:
    _Backend: Any = importlib.import_module(f"{ASCEND_BACKENDS}.base").Backend
except ModuleNotFoundError:  # Before vllm-ascend 0.35.
    _Backend = importlib.import_module(f"{ASCEND_BACKENDS}.backend").Backend

# These calls block the engine, so after one has failed, the pool is left alone for this long.
_BACKOFF_S = 5.0

_backends: "weakref.WeakSet[KVPoolBackend]" = weakref.WeakSet()  # Those of this process.


class KVPoolBackend(_Backend):
    """vllm-ascend's backend interface over an Agent, whose settings are in the extra config."""

    requires_exists_before_put = False

    def __init__(
        self,
        parallel_config: Any,
        lazy_init: bool = False,
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        if owner := find_backend_owner():
            _check_failed_gets_are_recomputed(owner)
        # The other keys are that connector's own.
        names = ["config", *names_of(Settings, AgentNamespace)]
        given = {name: value for name, value in (extra_config or {}).items() if name in names}
        self._agent = Agent(**given)
        self._agent._master.sends_policies = False  # That connector passes no request on.
        self._device = _current_npu()
        self._backoff = Backoff(_BACKOFF_S)
        self._is_enabled = True
        _backends.add(self)

    @classmethod
    def create_scheduler_client(cls, parallel_config: Any) -> "KVPoolBackend":
        if find_backend_owner():
            _stop_before_weight_updates(parallel_config)
        return cls(parallel_config, extra_config={"global_segment_size": 0})

    def set_device(self) -> None:
        if self._device:
            torch.get_device_module(self._device).set_device(self._device)

    def register_buffer(self, *buffers: Any) -> None:
        """Takes a list of BufferDescriptors. vllm-ascend 0.23 gives addresses and sizes."""
        if len(buffers) == 2:
            device = self._device_of(None)
            spans = [Span(address, size, device) for address, size in zip(*buffers, strict=True)]
        else:
            spans = [
                Span(buffer.address, buffer.size_bytes, self._device_of(buffer.memory_location))
                for buffer in itertools.chain(*buffers)
            ]
        try:
            self._agent._transfers.register(spans)
        except ConfigError as error:
            logger.error("going on without the pool: %s", error)
            self._is_enabled = False
        self._agent._upkeep.prepare_nic()

    def unregister_kv_caches(self) -> None:
        self._agent._transfers.transports.nics.suspend()

    def restore_kv_caches(self) -> None:
        self._agent._transfers.transports.nics.resume()

    def exists(self, keys: list[str]) -> list[int]:
        return self._try(lambda: [*map(int, self._agent.exists(keys))], [0] * len(keys))

    def put(
        self, keys: list[str], addrs: Pieces, sizes: Pieces, session_ids: Any = None, **where: Any
    ) -> list[bool]:
        def put() -> list[bool]:
            values = self._values(addrs, sizes, **where)
            kept = (PutOutcome.STORED, PutOutcome.PRESENT)
            return [outcome in kept for outcome in self._agent.put(keys, values)]

        return self._try(put, [False] * len(keys))

    def get(self, keys: list[str], addrs: Pieces, sizes: Pieces, **where: Any) -> list[int]:
        """0 for each key whose bytes were verified and copied, and -1 for the others."""

        def get() -> list[int]:
            found = self._agent.get(keys, self._values(addrs, sizes, **where))
            return [0 if is_found else -1 for is_found in found]

        return self._try(get, [-1] * len(keys))

    def close(self) -> None:
        self._agent.close()

    def _values(self, addrs: Pieces, sizes: Pieces, memory_location: Any = None) -> Any:
        return Values.of_addresses(addrs, sizes, MAX_BLOCK_BYTES, self._device_of(memory_location))

    def _device_of(self, memory_location: Any) -> torch.device | None:
        return None if getattr(memory_location, "value", None) == "host" else self._device

    def _try(self, call: Callable[[], T], otherwise: T) -> T:
        """Returns the call's result, or `otherwise` if the pool cannot serve it."""
        if not self._is_enabled or self._backoff.is_active(time.monotonic()):
            return otherwise
        try:
            return call()
        except PoolUnavailable as error:
            logger.warning("going on without the pool: %s", error)
            self._backoff.start(time.monotonic())
        except ValueError as error:  # Such as a key that another cache shape was stored under.
            logger.warning("kvpool refused a call: %s", error)
        return otherwise


def _check_failed_gets_are_recomputed(owner: Any) -> None:
    """Raises ConfigError where vllm-ascend would go on with the zeros of a failed get."""
    if owner.use_layerwise:
        raise ConfigError('the backend "kvpool" has no layerwise mode. Remove "use_layerwise".')
    if owner.kv_cache_config is None or len(owner.kv_cache_config.kv_cache_groups) < 2:
        return
    problem = "with a hybrid model, AscendStoreConnector would use blocks that failed to load"
    # This attribute came in 0.35, as did the check of a hybrid model's asynchronous loads.
    if not hasattr(_Backend, "strict_get_results"):
        raise ConfigError(f'{problem}. Upgrade to vllm-ascend 0.35, and set "load_async": true.')
    if not owner.load_async:
        raise ConfigError(f'{problem}. Set "load_async": true in its extra config.')


def _stop_before_weight_updates(parallel_config: Any) -> None:
    """vllm-ascend's keys do not cover the weights, and it resets only its Mooncake backend."""
    engine = find_engine("collective_rpc")  # vllm-ascend 0.23's vLLM has no weight versions.
    # With this launcher, a trainer in the same process writes to the weights directly.
    if engine is None or parallel_config.distributed_executor_backend == "external_launcher":
        raise ConfigError(
            'the backend "kvpool" cannot watch for weight updates with external_launcher or '
            "outside vLLM's engine core, so it could load the KV of old weights. Start the engine "
            "with another distributed_executor_backend."
        )
    is_stopped = False

    def stop(method: object) -> None:
        nonlocal is_stopped
        if not is_stopped:
            logger.warning(
                "going on without the pool until a restart, since the call %r may change the "
                "weights. To keep the pool through weight updates, use KVPoolConnector.",
                getattr(method, "__name__", method),
            )
            engine.model_executor.collective_rpc(_stop_backends)
            _stop_backends(None)
            is_stopped = True

    patch_worker_calls(engine, stop)


def _stop_backends(worker: object) -> None:
    """Runs in each of the engine's processes."""
    for backend in _backends:
        backend._is_enabled = False


def _current_npu() -> torch.device | None:
    npu = getattr(torch, "npu", None)
    return torch.device("npu", npu.current_device()) if npu else None
