"""The few things that the connector needs of an engine and that vLLM has no hook for."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

logger = logging.getLogger(__name__)


def find_engine() -> Any:
    """The EngineCore that is constructing this connector, or None."""
    return next((x for x in _callers() if hasattr(x, "set_weight_version")), None)


def find_worker() -> Any:
    """The Worker that is constructing this connector, or None."""
    return next((x for x in _callers() if "model_runner" in vars(x)), None)


def find_event_publisher() -> Any:
    """That of the Scheduler that is constructing this connector, if it publishes KV events."""
    scheduler = next((x for x in _callers() if "kv_event_publisher" in vars(x)), None)
    return scheduler.kv_event_publisher if scheduler and scheduler.enable_kv_cache_events else None


def is_nested() -> bool:
    """Whether a class method of MultiConnector is asking."""
    return any(getattr(x, "__name__", None) == "MultiConnector" for x in _callers("cls"))


def select_recompute_policy(config: Any) -> bool:
    """Returns whether it changed anything. Under MultiConnector, the outer config decides."""
    outer = [x._kv_transfer_config for x in _callers() if "_kv_transfer_config" in vars(x)]
    failing = [
        transfer
        for transfer in (config.kv_transfer_config, *outer)
        if transfer.kv_load_failure_policy != "recompute"
    ]
    for transfer in failing:
        transfer.kv_load_failure_policy = "recompute"
    return bool(failing)


def wrap(owner: Any, method: str, around: Callable[["functools.partial[Any]"], Any]) -> None:
    """Have `around` make each call of one object's method."""
    inner = getattr(owner, method)

    @functools.wraps(inner)  # vLLM reads the signature to decode a remote call.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(inner, *args, **kwargs))

    setattr(owner, method, wrapped)


class IdleDrain:
    """An engine in its caller's process stops stepping at the last token, and saves need steps."""

    def __init__(self, engine: Any, is_saving: Callable[[], bool], limit_s: float) -> None:
        self._engine, self._is_saving, self._limit_s = engine, is_saving, limit_s
        self.active = False

    def install(self) -> None:
        if not hasattr(self._engine, "run_busy_loop"):
            wrap(self._engine, "step_fn", self._step)

    def _step(self, step: Callable[[], Any]) -> Any:
        result, deadline = step(), time.monotonic() + self._limit_s
        self.active = True
        try:
            while (
                self._is_saving()
                and not any(self._engine.scheduler.get_request_counts())
                and time.monotonic() < deadline
            ):
                step()
                time.sleep(0.0005)
        finally:
            self.active = False
        return result


def _callers(name: str = "self") -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if hasattr(caller := frame.f_locals.get(name), "__dict__"):
            yield caller
