"""Wraps `publish` of vLLM's KV event publisher, to notice its AllBlocksCleared events.

Reason: at that event, readers forget the pool's blocks too, so the connector must know of it. The
connector also publishes through this object itself, since an idle engine never calls `take_events`.

Retired by: a clear event that names its medium, and a way for a connector to publish while idle.
"""

from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared

from kvpool_client._common.system.patching import WrappedCall, wrap


def patch_cleared_events(publisher: Any, around: Callable[[Callable[[], None]], None]) -> None:
    """For each batch with such an event, `around` gets the function that publishes the batch."""

    def publish(call: WrappedCall) -> None:
        if AllBlocksCleared in map(type, call.args[0].events):
            around(call)
        else:
            call()

    wrap(publisher, "publish", publish)
