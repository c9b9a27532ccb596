"""The names that Mooncake Store, and vLLM's and vllm-ascend's connectors for it, give settings."""

import re

from kvpool_client._common.system.address import is_loopback, is_wildcard

# Mooncake's keys in a file, and the settings that they stand for.
KEYS = {"master_server_address": "master", "local_hostname": "advertise"}

# Settings, and Mooncake's variables for them.
VARIABLES = {
    "config": "MOONCAKE_CONFIG_PATH",
    "master": "MOONCAKE_MASTER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "advertise": "MOONCAKE_LOCAL_HOSTNAME",
}

# SGLang's and LMCache's variables and keys that kvpool does not read, and its own setting for each.
UNREAD_VARIABLES = {"MOONCAKE_PROTOCOL": "protocol", "MOONCAKE_DEVICE": "device_name"}
UNREAD_KEYS = {
    "local_disk": "disk",
    "max_local_disk_size": "disk_size",
    "max_local_cpu_size": "global_segment_size",
    "remote_url": "master",
    "rdma_devices": "device_name",
}

# Mooncake's keys that kvpool ignores. They are not misspellings, so they get no suggestion.
# docs/mooncake.md says what takes the place of each.
UNUSED_KEYS = frozenset(
    {
        *("metadata_server", "mode", "use_ascend_direct"),
        *("preferred_segment", "prefer_alloc_in_same_node"),
        *("enable_offload", "enable_ssd_offload", "ssd_offload_path", "enable_ssd_prefetch"),
        *("ssd_prefetch_cooldown_sec", "ssd_prefetch_dedup_ttl_sec"),
        *("enable_client_http_server", "client_http_port"),
        *("load_async", "lookup_async", "lookup_rpc_port", "backend", "use_layerwise"),
        *("store_tp_size", "enable_store_tp_lcm", "prefill_tp_sizes"),
        *("master_metrics_port", "check_server", "standalone_storage", "client_server_address"),
        *("enable_group_semantics", "enable_egm_store_pool", "egm_numa_nodes", "hbm_segment_size"),
    }
)


def host_of(local_hostname: object) -> object:
    """Return what Mooncake's local_hostname means for `advertise`, or None if it means nothing.

    It may have a port, which is for Mooncake's own use. Mooncake's samples all give localhost, and
    a node that has no `advertise` takes loopback anyway if its master is on its own host.
    """
    if not isinstance(local_hostname, str):
        return local_hostname
    host = re.sub(r"^([^:]*|\[.*\]):\d+$", r"\1", local_hostname).strip("[]")
    is_placeholder = not re.fullmatch(r"[\w.:%-]+", host)  # Such as ${HOST_IP}.
    is_default = host == "localhost" or is_loopback(host) or is_wildcard(host)
    return None if is_placeholder or is_default else host
