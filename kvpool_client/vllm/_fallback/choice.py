"""Decides whether an engine gets the real connectors, and says why not."""

import functools
import importlib
import inspect
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvpool_client._common.errors import ConfigError
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.client_uuids import mark_client_uuids
from kvpool_client.vllm._logs import log_through_vllm

logger = logging.getLogger(__name__)

_MODULES = {
    "KVPoolConnector": "kvpool_client.vllm._connector",
    "KVPoolECConnector": "kvpool_client.vllm._encoder.connector",
    "RecomputeReqInfo": "kvpool_client.vllm._recompute",
    "RecomputeScheduler": "kvpool_client.vllm._recompute",
    "RecomputeSchedulerOutput": "kvpool_client.vllm._recompute",
}
_OPT_IN = (
    'To try it anyway, add "try_untested_vllm": true to kv_connector_extra_config, or set '
    "KVPOOL_TRY_UNTESTED_VLLM=true."
)


class Choice(NamedTuple):
    """The real class of a public name, or else the reason why an engine cannot have it."""

    real: Any = None
    reason: str = ""


def choose(name: str, extra_config: Mapping[str, Any], how_to_opt_in: str = _OPT_IN) -> Choice:
    """The choice for an engine that has this extra config."""
    if not versions.is_supported():
        untested = (
            f"kvpool is not tested with vLLM {versions.full_version()}. "
            f"{versions.HOW_TO_GET_A_TESTED_ONE}"
        )
        try:
            if not versions.is_opted_in(extra_config):
                return Choice(reason=f"{untested} {how_to_opt_in}")
        except ConfigError as bad_setting:
            return Choice(reason=f"{untested} try_untested_vllm cannot be read: {bad_setting}")
    return import_real(name)


@functools.cache
def import_real(name: str) -> Choice:
    """The real class, whatever vLLM's version is, if vLLM has all that it needs."""
    try:
        versions.check_hooks()
        mark_client_uuids()  # Without it, a client's UUID could pass for a content hash.
        real = getattr(importlib.import_module(_MODULES[name]), name)
        if inspect.isabstract(real):
            raise ConfigError(f"it lacks the hooks {', '.join(sorted(real.__abstractmethods__))}")
    except Exception as error:
        return Choice(
            reason=f"it does not work with this build of vLLM {versions.full_version()} "
            f"({type(error).__name__}: {error}). {versions.HOW_TO_GET_A_TESTED_ONE}"
        )
    return Choice(real)


def log_choice(name: str, choice: Choice) -> None:
    log_through_vllm()
    if choice.real:
        logger.warning(
            "kvpool is not tested with vLLM %s, and tries %s because try_untested_vllm is set.",
            versions.full_version(),
            name,
        )
    else:
        logger.warning("This engine serves without kvpool's %s: %s", name, choice.reason)
