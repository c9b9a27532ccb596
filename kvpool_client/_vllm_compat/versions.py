"""The supported versions of vLLM, and everything that differs between them.

Each function looks for the feature itself and not at the version's number, since features do not
arrive together. It imports vLLM only inside functions, so it can be imported where there is none.
"""

import copy
import importlib
import re
from collections.abc import Mapping
from typing import Any

from kvpool_client._common.config.sources import Config
from kvpool_client._common.errors import ConfigError
from kvpool_client._vllm_compat.interfaces import VllmConfig

SUPPORTED_VLLM = ("0.32", "0.33", "0.34", "0.35")
HOW_TO_GET_A_TESTED_ONE = (
    f"Install a release of vLLM {SUPPORTED_VLLM[0]} to {SUPPORTED_VLLM[-1]}, or a kvpool release "
    "that lists yours."
)

_KV_PACKAGE = "vllm.distributed.kv_transfer.kv_connector"
_ENCODER_PACKAGE = "vllm.distributed.ec_transfer.ec_connector"
# KVPoolConnector would still import if vLLM no longer called one of these, but it would not work.
_NEEDED_HOOKS = (
    "bind_connector_metadata",
    "bind_kv_cache_manager",
    "build_connector_worker_meta",
    "get_block_ids_with_load_errors",
    "get_transfer_results",
    "has_pending_block_frees",
    "has_pending_push_work",
    "on_new_request",
    "register_kv_caches",
    "update_connector_output",
)


def full_version() -> str:
    import vllm

    return str(getattr(vllm, "__version__", "unknown"))


def minor_version(version: str | None = None) -> str:
    """A version without its patch number, such as "0.32". By default, the installed vLLM's."""
    version = full_version() if version is None else version
    match = re.match(r"\d+\.\d+", version)
    return match[0] if match else version


def is_supported(version: str | None = None) -> bool:
    """Whether kvpool is tested with this version of vLLM, by default the installed one."""
    return minor_version(version) in SUPPORTED_VLLM


def check_hooks() -> None:
    (base, *_), _ = kv_connector_types()
    if missing := [hook for hook in _NEEDED_HOOKS if not hasattr(base, hook)]:
        raise ConfigError(f"vLLM lacks the connector hooks {', '.join(missing)}")


def is_opted_in(extra_config: Mapping[str, Any]) -> bool:
    """The setting `try_untested_vllm`. Raises ConfigError if it cannot be read."""
    return bool(Config(extra_config).get("try_untested_vllm").value)


def kv_connector_types() -> tuple[tuple[type, ...], type]:
    """The base classes of a KV connector, and a class of empty metadata, in any version."""
    base = _base_class(_KV_PACKAGE, "v1.base", "KVConnectorBase_V1", "KVConnectorBase")
    module = importlib.import_module(base.__module__)
    hybrid = (module.SupportsHMA,) if hasattr(module, "SupportsHMA") else ()
    return (base, *hybrid), getattr(module, "KVConnectorMetadata", object)


def encoder_connector_types() -> tuple[tuple[type, ...], type]:
    """The same for an encoder-cache connector, in any version that has them."""
    base = _base_class(_ENCODER_PACKAGE, "base", "ECConnectorBase", "ECConnectorBase")
    return (base,), getattr(importlib.import_module(base.__module__), "ECConnectorMetadata", object)


def _base_class(package: str, module: str, name: str, name_in_factory: str) -> Any:
    """If the class has moved, the factory that constructs connectors still imports it."""
    try:
        return getattr(importlib.import_module(f"{package}.{module}"), name)
    except (ImportError, AttributeError):
        return getattr(importlib.import_module(f"{package}.factory"), name_in_factory)


def default_scheduler_class(config: VllmConfig) -> Any:
    """The scheduler that vLLM would use if the user had named none, in any version."""
    settings = copy.copy(config.scheduler_config)
    if hasattr(settings, "get_scheduler_cls"):
        settings.scheduler_cls = None
        return settings.get_scheduler_cls()
    from vllm.v1.core.sched.scheduler import Scheduler

    return Scheduler  # These versions replace the user's choice if they schedule asynchronously.


def layer_specs(group: Any) -> dict[str, Any]:
    """The cache spec of each layer in a cache group, by the layer's name."""
    if hasattr(group, "kv_cache_specs"):  # From 0.35.
        return dict(group.kv_cache_specs)
    each = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: each.get(name, group.kv_cache_spec) for name in group.layer_names}


def manager_parameters(manager: Any) -> Any:
    """A cache manager's own parameters. None before 0.35, when they are in the layers' specs."""
    config = getattr(manager, "manager_config", None)
    return config.params if config else None


def replayed_tokens(group: Any) -> int:
    """How many tokens at the end of a hit the engine computes again, to rebuild this group."""
    owner = getattr(group, "kv_cache_spec", group)  # From 0.35, the group itself says.
    return int(getattr(owner, "prefix_replay_tokens", 0))


def freeable_parameters(draft: Any) -> set[str]:
    """The names of a draft model's parameters that an engine which only prefills may free.

    0.35 frees them under `prefill_context_kv_only`.
    """
    if not hasattr(draft, "context_kv_modules"):
        return set()
    kept = {id(each) for module in draft.context_kv_modules() for each in module.parameters()}
    return {name for name, each in draft.named_parameters() if id(each) not in kept}


def keeps_states(mamba_manager: Any) -> bool:
    """Whether a Mamba group snapshots its state at block boundaries."""
    if hasattr(mamba_manager, "mamba_cache_mode"):  # Up to 0.34.
        aligned = mamba_manager.mamba_cache_mode == "align"
    else:
        aligned = mamba_manager.prefix_caching
    return bool(aligned and mamba_manager.enable_caching)


def reads_only_last_window(manager: Any) -> bool:
    """Whether a group's layers skip all of a prompt but its last window, as DFlash drafts do."""
    return hasattr(manager, "tail_tokens")


def managers_that_mislabel_states(cache_manager: Any) -> list[Any]:
    """Those that can cache the state of a hit inside a block as the state at that block's end.

    That happens before 0.35, to layers that take checkpoints in the middle of a step.
    """
    return [
        manager
        for manager in cache_manager.coordinator.single_type_managers
        if allows_partial_tails(cache_manager)
        and getattr(manager, "has_prefill_checkpoint_blocks", False)
        and not hasattr(manager, "_record_mid_block_states")
    ]


def allows_partial_tails(cache_manager: Any) -> bool:
    """Whether a hit may end inside a block. Only a hybrid model's coordinator has the attribute."""
    return bool(getattr(cache_manager.coordinator, "enable_partial_hash_hits", False))


def state_alignment(mamba_spec: Any) -> int:
    """Each state in a Mamba page starts at a multiple of this many bytes."""
    return int(getattr(mamba_spec, "state_alignment", 1))  # From 0.34.


def hash_lookahead_tokens(config: VllmConfig) -> int:
    """How many tokens past its end a block's hash covers, for a draft model's sake.

    0.32 has no such hashes, and 0.33 turns them off beside any connector. 0.34 uses them if every
    connector accepts them, and 0.35 always does.
    """
    return int(getattr(config, "num_hash_lookahead_tokens", 0))


def extra_keys(block_pool: Any, request: Any, block: range) -> Any:
    """What a block's hash covers besides tokens, as vLLM's own KV events have it."""
    if hasattr(block_pool, "generate_event_extra_keys"):  # From 0.34.
        return block_pool.generate_event_extra_keys(request, block.start, block.stop, 0)[0]
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

    return generate_block_hash_extra_keys(request, block.start, block.stop, 0)[0]


def lookahead_fields(block_pool: Any, request: Any, blocks: list[range]) -> dict[str, Any]:
    """The fields of a BlockStored event that give the tokens past each block's end."""
    if not getattr(block_pool, "num_hash_lookahead_tokens", 0):
        return {}
    tokens = [block_pool.get_lookahead_token_ids(request, block.stop) for block in blocks]
    return {"lookahead_token_ids": tokens}


def drops_last_block(config: VllmConfig) -> bool:
    """Whether a hit must leave out its last block.

    A draft model's KV for a block depends on the next token. Unless the hashes cover that token,
    the block may have been computed with another one.
    """
    needs_drop = getattr(config.speculative_config, "use_eagle_block_drop", None)  # Up to 0.34.
    return bool(needs_drop and needs_drop() and not hash_lookahead_tokens(config))


def loadable_tokens(request: Any) -> int:
    """The longest prefix that vLLM lets a request reuse. It leaves a token to compute."""
    if hasattr(request, "get_max_cache_hit_length"):  # From 0.34.
        return 0 if request.skip_reading_external_kv else int(request.get_max_cache_hit_length())
    return 0 if request.skip_reading_prefix_cache else int(request.num_tokens) - 1


def shifts_positions(request: Any, config: VllmConfig) -> bool:
    """Whether the client shifted the M-RoPE positions. 0.35 allows it, and no hash covers it."""
    shift = (request.kv_transfer_params or {}).get("mrope_position_delta")
    is_applied = shift and hasattr(request, "mrope_position_delta")
    return bool(is_applied and config.model_config.uses_mrope and not request.mm_features)
