"""The limits, names and record types of the master's protocol, which kvpool.proto describes."""

import numpy as np

from kvpool_client import _native

PROTOCOL_VERSION = 1
SERVICE = "kvpool.v1.Master"
DEFAULT_MASTER = "127.0.0.1:7451"

KEY_BYTES = _native.KEY_BYTES
CHECKSUM_BYTES = _native.CHECKSUM_BYTES  # What each part adds to its block's trailer.
NAMESPACE_ID_BYTES = 16
MAX_USER_KEY_BYTES = 4096
MAX_BATCH_KEYS = 1 << 18
MAX_BATCH_REQUESTS = 4096
MAX_REQUEST_ID_BYTES = 1024
MAX_MODEL_NAME_LENGTH = 200
MAX_BLOCK_BYTES = 1 << 30
MAX_TIMEOUT_S = 600  # The longest timeout of a reservation (`lease_ms`), or wait for a dump report.
MAX_MESSAGE_BYTES = 64 << 20
MAX_DESCRIBED = 1024  # Namespaces whose fields a master or a segment keeps.
MAX_PAUSED = 4096  # Namespaces that can be paused at once.
MAX_PURGE_KEYS = 1 << 14
MAX_EXPLAIN_KEYS = 1024
MAX_INVENTORY_RECORDS = 1 << 16  # In one message.
MAX_SEGMENTS = 4096  # In a pool, and so in any list of segments.
MAX_DURATIONS = 1000  # Transfer times in one Traffic message.
HEARTBEAT_S = 0.5
RENEW_S = 1.0  # How often a running transfer renews its lease or its reservation.
SLOWEST_BYTES_PER_S = 20e6  # A time limit on a transfer allows for moving its bytes at this rate.
COPY_S = 10.0  # The longest that a node works on a copy, from the moment it is ordered.
PURGE_S = 30.0  # The longest that a purge waits for the nodes.

# The key of kv_transfer_params under which a request asks for its dump report, and receives it.
REPORT_KEY = "kvpool"
POLICY_KEY = "kvpool_policy"  # Under this key, a request gives its tags, expiry and retention.
# A proxy sets RECOMPUTE_OPT_IN in kv_transfer_params if it can resume a request that ends with the
# stop reason RECOMPUTED.
RECOMPUTE_OPT_IN = "kvpool_recompute"
RECOMPUTED = "recomputed"
# SGLang's sequence ids start with this. Its dump reports list no blocks.
SGLANG_SEQUENCE = "sglang-"

# The numpy types of the records in the protocol's packed fields.
KEY = np.dtype(f"V{KEY_BYTES}")
# Its fields are write_id, offset, size, node and extents. native/ticket.h defines them.
TICKET = np.dtype([(name, f"<u{size_bytes}") for name, size_bytes in _native.TICKET_FIELDS])
# One extent of one block, as a segment's log, ledger and inventory hold it.
RECORD = np.dtype(
    [
        ("namespace_id", f"V{NAMESPACE_ID_BYTES}"),
        ("key", KEY),
        ("parent", KEY),
        ("write_id", "<u8"),
        ("offset", "<u8"),
        ("extent_bytes", "<u4"),
        ("size", "<u4"),
        ("extent", "<u2"),
        ("extents", "<u2"),
        ("has_parent", "<u4"),  # Its second bit says that a deletion can search for the block.
    ]
)
