"""Constants and record types of the master's contract, which kvpool.proto describes."""

import numpy as np

PROTOCOL_VERSION = 1
SERVICE = "kvpool.v1.Master"
DEFAULT_MASTER = "127.0.0.1:7451"

KEY_BYTES = 32
NAMESPACE_ID_BYTES = 16
MAX_USER_KEY_BYTES = 4096
MAX_BATCH_KEYS = 1 << 18
MAX_BATCH_REQUESTS = 4096
MAX_REQUEST_ID_BYTES = 1024
MAX_MODEL_NAME_LENGTH = 200
MAX_BLOCK_BYTES = 1 << 30
MAX_LEASE_S = 600
MAX_MESSAGE_BYTES = 64 << 20
MAX_DESCRIBED = 1024  # Namespaces whose fields a master or a segment keeps.
MAX_PAUSED = 4096
MAX_PURGE_KEYS = 1 << 14
MAX_EXPLAIN_KEYS = 1024
MAX_INVENTORY_RECORDS = 1 << 16
MAX_DURATIONS = 1000  # In one Traffic.
HEARTBEAT_S = 0.5
COPY_S = 10.0
PURGE_S = 30.0  # The longest that a purge waits for the nodes.

# A proxy sets this in kv_transfer_params if it can resume a request that ends with that reason.
REPORT_KEY = "kvpool"
RECOMPUTE_OPT_IN = "kvpool_recompute"
RECOMPUTED = "recomputed"

KEY = np.dtype(f"V{KEY_BYTES}")
TICKET = np.dtype(
    [("write_id", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("node", "<u2"), ("extents", "<u2")]
)
RECORD = np.dtype(
    [
        *[("namespace_id", f"V{NAMESPACE_ID_BYTES}"), ("key", KEY), ("parent", KEY)],
        *[("write_id", "<u8"), ("offset", "<u8"), ("extent_bytes", "<u4"), ("size", "<u4")],
        *[("extent", "<u2"), ("extents", "<u2"), ("has_parent", "<u4")],
    ]
)
