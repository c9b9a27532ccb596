"""The names that Mooncake Store, and vLLM's and vllm-ascend's connectors for it, give settings."""

# Mooncake's keys in a file, and the settings that they stand for.
KEYS = {"master_server_address": "master"}

# Settings, and Mooncake's variables for them.
VARIABLES = {
    "config": "MOONCAKE_CONFIG_PATH",
    "master": "MOONCAKE_MASTER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
}

# Mooncake's keys that kvpool ignores. They are not misspellings, so they get no suggestion.
# docs/mooncake.md says what takes the place of each.
UNUSED_KEYS = frozenset(
    {
        *("metadata_server", "local_hostname", "mode", "use_ascend_direct"),
        *("preferred_segment", "prefer_alloc_in_same_node"),
        *("enable_offload", "enable_ssd_offload", "ssd_offload_path", "enable_ssd_prefetch"),
        *("ssd_prefetch_cooldown_sec", "ssd_prefetch_dedup_ttl_sec"),
        *("enable_client_http_server", "client_http_port"),
        *("load_async", "lookup_async", "lookup_rpc_port", "backend", "use_layerwise"),
        *("store_tp_size", "enable_store_tp_lcm", "prefill_tp_sizes"),
    }
)
