"""Sets `kv_load_failure_policy` to "recompute" in vLLM's config.

Reason: by default vLLM fails a request whose load fails. A sick pool must cost only a recompute.

Retired by: a way for a connector to declare its own failure policy.
"""

from kvpool_client._common.system.patching import callers
from kvpool_client._vllm_compat.interfaces import VllmConfig


def select_recompute_policy(config: VllmConfig) -> bool:
    """Returns whether it changed anything. Under MultiConnector, the outer config counts too."""
    outer = [x._kv_transfer_config for x in callers() if "_kv_transfer_config" in vars(x)]
    to_change = [
        transfer_config
        for transfer_config in (config.kv_transfer_config, *outer)
        if transfer_config.kv_load_failure_policy != "recompute"
    ]
    for transfer_config in to_change:
        transfer_config.kv_load_failure_policy = "recompute"
    return bool(to_change)
