"""Wraps `EngineCore.step_fn`, to run more steps after the last request has finished.

Reason: a save needs steps to reach the ranks and to be committed. A server's engine keeps stepping
while a connector has work. An engine in its caller's process stops at the last token.

Retired by: an in-process engine that honours `has_pending_push_work`, as a server's does.
"""

import time
from collections.abc import Callable
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, wrap
from kvpool_client._vllm_compat.interfaces import EngineCore


class IdleSteps:
    """Steps an idle in-process engine while it is saving, for at most `limit_s` at a time."""

    def __init__(
        self, engine: EngineCore | None, is_saving: Callable[[], bool], limit_s: float
    ) -> None:
        self._engine = engine
        self._is_saving = is_saving
        self._limit_s = limit_s
        self._is_installed = False
        self.is_stepping = False  # The outputs of these steps are thrown away.

    def install(self) -> None:
        """Call it at a request, since the engine sets `step_fn` after it makes its connector."""
        if self._is_installed:
            return
        self._is_installed = True
        if self._engine is not None and not hasattr(self._engine, "run_busy_loop"):
            wrap(self._engine, "step_fn", self._step)

    def _step(self, step: WrappedCall) -> Any:
        assert self._engine is not None
        result = step()
        deadline_s = time.monotonic() + self._limit_s
        self.is_stepping = True
        try:
            while (
                self._is_saving()
                and not any(self._engine.scheduler.get_request_counts())
                and time.monotonic() < deadline_s
            ):
                step()
                time.sleep(0.0005)
        finally:
            self.is_stepping = False
        return result
