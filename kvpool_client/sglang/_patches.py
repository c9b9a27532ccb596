"""Every patch of SGLang. Each wraps a method to see its calls, and changes no result.

Reason: SGLang tells a storage backend neither when its weights change, nor when a request arrives,
starts to run or ends.

Retired by: calls on HiCacheStorage for those events.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from kvpool_client._common.system.patching import WrappedCall, callers, first_argument, wrap
from kvpool_client._engine.block_format import Unsupported

logger = logging.getLogger(__name__)

# The manager's public methods that write to no weights. Any other one may.
_READ_ONLY_METHODS = (
    *("get_weights_by_name", "init_weights_update_group", "destroy_weights_update_group"),
    *("save_remote_model", "save_sharded_model"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
)


class SchedulerPatches:
    """The scheduler that is constructing a backend. Callbacks run on that scheduler's thread."""

    def __init__(self) -> None:
        """Raises Unsupported unless it is called while a scheduler starts."""
        owners = list(callers())
        self.scheduler: Any = next((x for x in owners if "tp_worker" in vars(x)), None)
        self.tree: Any = next((x for x in owners if "tree_core" in vars(x)), None)
        # Once the scheduler has that manager, it has bound the manager's methods.
        if self.scheduler is None or self.tree is None or "weight_updater" in vars(self.scheduler):
            raise Unsupported(
                "kvpool could miss a weight update, unless it is HiCache's backend from the start. "
                "Give it on the command line. It cannot be attached later, nor be used by "
                "--disaggregation-decode-enable-offload-kvcache"
            )
        self._is_active = True

    def close(self) -> None:
        self._is_active = False

    def can_read_weights(self) -> bool:
        """False while their memory is released, or an update has begun and not ended."""
        manager = vars(self.scheduler).get("weight_updater")
        return manager is None or not ("weights" in manager.offload_tags or manager._session)

    def is_true_on_any_rank(self, value: bool) -> bool:
        """A collective. Every rank that runs a weight call in this step must make it."""
        return any(weight_updater.control_request_all_gather_object(value))

    def around_weight_calls(
        self, before: Callable[[str], None], after: Callable[[bool | None], None]
    ) -> None:
        """For every call that may change weights, even if it fails.

        `before` gets its name, and `after` whether it succeeded, or None if it raised.
        """

        def around(call: WrappedCall) -> Any:
            if call.args[0].scheduler is not self.scheduler:
                return call()
            self._notify(before, call.func.__name__)
            has_succeeded = None
            try:
                reply = call()
                has_succeeded = getattr(reply, "success", True)
                return reply
            finally:
                self._notify(after, has_succeeded)

        # Its instances have slots, so the class itself is patched.
        for name, member in list(vars(SchedulerWeightUpdaterManager).items()):
            if inspect.isfunction(member) and name[0] != "_" and name not in _READ_ONLY_METHODS:
                wrap(SchedulerWeightUpdaterManager, name, around)

    def after_version_change(self, callback: Callable[[], None]) -> None:
        def around(call: WrappedCall) -> None:
            call()
            self._notify(callback)

        wrap(self.scheduler, "record_weight_version_change", around)

    def after_flush(self, callback: Callable[[], None]) -> None:
        """For each time that the engine has emptied its device, host and encoder caches."""

        def around(call: WrappedCall) -> Any:
            if was_flushed := call():
                self._notify(callback)
            return was_flushed

        wrap(self.scheduler, "flush_cache", around)

    def before_prefetch(self, callback: Callable[[Any], None]) -> None:
        """It gets each request that joins the queue, and may get one again."""
        self._before(self.scheduler, "_prefetch_kvcache", callback)

    def before_batch(self, callback: Callable[[Any], None]) -> None:
        self._before(self.scheduler, "run_batch", callback)

    def before_release(self, callback: Callable[[Any], None]) -> None:
        """It gets each request that has finished or been preempted, once the tree has its KV."""
        self._before(self.tree, "on_release", callback)

    def _before(self, owner: object, method: str, callback: Callable[[Any], None]) -> None:
        def around(call: WrappedCall) -> Any:
            self._notify(callback, first_argument(call))
            return call()

        wrap(owner, method, around)

    def _notify(self, callback: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._is_active:
                callback(*arguments)
        except Exception:  # It would end the engine.
            logger.exception("kvpool failed to follow SGLang's scheduler")
