"""The client's C++ extension: the protocol's constants, loops over keys, and the data plane.

Its sources are in _common/protocol/native/ and _transfer/native/. Sizes are in bytes.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final, TypeVar

_T = TypeVar("_T")

KERNEL: Final[str]  # The routine with which this CPU copies and sums: "avx2" or "portable".

# From ticket.h. Use them through _common/protocol/constants.py.
KEY_BYTES: Final[int]
TICKET_FIELDS: Final[tuple[tuple[str, int], ...]]  # Each unsigned field's name and size, in order.

# From wire_format.h. Use them through _common/protocol/wire.py.
WIRE_MAGIC: Final[bytes]
WIRE_READ: Final[bytes]
WIRE_WRITE: Final[bytes]
WIRE_ACCEPTED: Final[bytes]
WIRE_ALIGNMENT_BYTES: Final[int]
WIRE_MAX_RANGES: Final[int]
WIRE_KEEPALIVE_INTERVAL_S: Final[int]
WIRE_KEEPALIVE_PROBES: Final[int]
WIRE_REQUEST_FORMAT: Final[str]
WIRE_RANGE_FORMAT: Final[str]
WIRE_HANDSHAKE_FORMAT: Final[str]

# From blocks/layout.h and blocks/checksum.h.
CHECKSUM_BYTES: Final[int]
CHECKSUM_WORD_BYTES: Final[int]
CHECKSUM_HALF_BITS: Final[int]

# From blocks/transfer.h. Use them through Result, in _transfer/handle.py.
RESULT_NO_TICKET: Final[int]
RESULT_MOVED: Final[int]
RESULT_CORRUPT: Final[int]
RESULT_FAILED: Final[int]

def count_fields(message: bytes, types: list[dict[int, int]], limit: int, /) -> int:
    """Count a serialised message's fields, nested ones too, until they are past `limit`.

    `types` starts with the message's own. Each maps the numbers of its message fields to theirs.
    """

def pack_keys(keys: list[bytes | str], max_key_bytes: int, /) -> bytes:
    """Join keys. One that is not KEY_BYTES long is hashed to that length."""

def decode_each(codes: bytes, names: tuple[_T, ...], /) -> list[_T]:
    """Return `names[code]` for each byte of `codes`."""

def select_rows(records: bytes, rows: bytes, width: int, /) -> bytes:
    """Join the first `width` bytes of each record whose byte in `rows` is nonzero."""

def replace_rows(codes: bytes, rows: bytes, updates: bytes, /) -> bytes:
    """Return `codes`, with the next byte of `updates` wherever `rows` is nonzero."""

class Layout:
    """The map between a stored block's parts and the caller's memory.

    `runs` has three uint64 for each contiguous range of block 0: address, block stride and size.
    """

    @staticmethod
    def even(runs: bytes, /) -> Layout:
        """Describe a whole block, which is cut into parts of one size."""
    @staticmethod
    def of_parts(runs: bytes, parts: bytes, payload_bytes: int, part_count: int, /) -> Layout:
        """Describe some parts of a block. `parts` has a uint64 index, offset and size for each."""
    @staticmethod
    def even_payload_bytes(stored_bytes: int, /) -> int:
        """Return the size without its checksums of a block that even() laid out."""
    @property
    def payload_bytes(self) -> int: ...
    @property
    def stored_bytes(self) -> int:
        """The size of a block with its checksums."""

class Values:
    """The caller's memory for one put or get: a value for each key."""

    @staticmethod
    def of_objects(
        values: list[object],
        writable: bool,
        adapt: Callable[[object], tuple[int, int, object]],
        max_block_bytes: int,
        /,
    ) -> Values:
        """Take values that are each a piece or a list of pieces, and keep them alive.

        `adapt` gives the address, size and owner of a piece that is not a plain contiguous buffer.
        """
    @staticmethod
    def of_blocks(
        layout: Layout, block_ids: bytes, block_count: int, owner: object, device: Any, /
    ) -> Values:
        """Take blocks of a paged cache, by their uint64 ids, and keep `owner` alive."""
    @staticmethod
    def of_addresses(
        addresses: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        max_block_bytes: int,
        device: Any,
        /,
    ) -> Values:
        """Take the address and size of each value's pieces. The caller keeps them alive."""
    @property
    def device(self) -> Any:
        """A torch device, or None for host memory."""
    def __len__(self) -> int: ...
    def payload_bytes(self, row: int, /) -> int: ...
    @property
    def stored_bytes(self) -> int:
        """The size of all the values, with their checksums."""
    def stored_sizes(self) -> bytes:
        """Return each value's size with its checksums, as a uint32."""

class Transfer:
    """The state of one put or get. DataPlane.start runs it."""

    def __init__(
        self,
        is_put: bool,
        seed: int,
        keys: bytes,
        tickets: bytes,
        extents: bytes,
        values: Values,
        /,
    ) -> None: ...
    @property
    def is_put(self) -> bool: ...
    @property
    def done(self) -> bool: ...
    @property
    def seconds(self) -> float: ...
    def nodes(self) -> list[int]:
        """Return the slots of the segments that it has bytes to move to or from."""
    def cancel(self) -> None: ...
    def wait(self) -> None: ...
    def wait_for(self, timeout_s: float, /) -> bool:
        """Return whether it is done."""
    def stalled_slots(self, stall_s: float, /) -> list[int]:
        """For a get: the segments that it still needs, and that have sent nothing for so long."""
    def results(self) -> bytes:
        """Return one of the RESULT codes for each key."""
    def tally(self, slot: int, /) -> tuple[int, int, int]:
        """Return the bytes moved, the bytes staged and the blocks failed, for one segment."""
    def split(self, slot: int, task_bytes: int, /) -> list[Task]:
        """Cut one segment's work into tasks, in place of DataPlane.start.

        It is for a caller that moves the bytes itself, as the simulation does.
        """
    def seal(self) -> None:
        """End the calls to split(). The transfer is done once every task is finished too."""

class Task:
    """Some of a transfer's work for one segment, whose bytes the caller moves as a NIC would."""

    @property
    def staging_bytes(self) -> int: ...
    def plan(self, staging: int, segment: int, /) -> list[tuple[int, int, int]]:
        """Stage a put. Return each piece's local address, address in the segment, and size."""
    def scatter(self, staging: int, /) -> None:
        """Copy a get from the staging buffer to the values, and verify it."""
    def finish(self, delivered: bool, /) -> None: ...

class Pending:
    """Work that runs elsewhere, and that the native workers poll."""

class Call(Pending):
    """Work that a Python thread does for the native workers."""

    def __init__(self) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> list[list[int]]: ...
    def finish(self, succeeded: bool, /) -> None: ...

class CallQueue:
    """A queue of calls, which the native workers add and Python threads take."""

    def __init__(self) -> None: ...
    @property
    def is_closed(self) -> bool: ...
    def add(self, name: str, /) -> None: ...
    def take(self, timeout_s: float, /) -> Call | None: ...
    def close(self) -> None:
        """Fail the calls that are waiting, and all later ones."""

class Device:
    """The native side of a path to an accelerator's memory."""

class CudaDevice(Device):
    """The native path to one NVIDIA GPU."""

    DEVICE_BYTES: ClassVar[int]
    def record_event(self, stream: int, /) -> Pending: ...
    def release(self) -> None:
        """Free its memory and streams. No transfer may be using it."""

class PortableDevice(Device):
    """The native half of the portable path. The constants describe its host buffers."""

    HOST_BUFFER_COUNT: ClassVar[int]
    HOST_BUFFER_BYTES: ClassVar[int]
    DATA_BYTES: ClassVar[int]
    MAX_CELLS: ClassVar[int]
    MAX_CELL_BYTES: ClassVar[int]
    COLUMN_COUNT: ClassVar[int]
    ROWS_COLUMN: ClassVar[int]
    MASKS_COLUMN: ClassVar[int]
    STEPS_COLUMN: ClassVar[int]
    PRODUCTS_COLUMN: ClassVar[int]
    WORDS_COLUMN: ClassVar[int]

class Nic:
    """The native side of one Transfer Engine, with its staging buffer."""

    @property
    def is_busy(self) -> bool:
        """Whether abandoned work may still use registered memory."""
    def set_registered(self, ranges: list[tuple[int, int]], /) -> None:
        """Set the addresses and sizes of the memory that puts may read in place."""

class Link:
    """A transport to one segment, with its queues of transfers.

    Open it once, by one of the open methods. None of them waits, and each host is an IP address.
    """

    def open_shm(self, socket_path: str, /) -> None: ...
    def open_tcp(self, host: str, port: int, /) -> None: ...
    def open_disk(self, host: str, port: int, socket_path: str, /) -> None: ...
    def open_nic(
        self, nic: Nic, host: str, port: int, transfer_engine: str, segment_address: int, /
    ) -> None: ...
    def open_memory(self, size: int, checksum_only: list[tuple[int, int]], /) -> int:
        """Open it to a new, private segment in this process, and return that segment's address."""
    @property
    def is_open(self) -> bool: ...
    @property
    def is_closed(self) -> bool: ...
    @property
    def pinned_bytes(self) -> int: ...
    def is_idle(self, idle_s: float, /) -> bool: ...
    def take_usage(self, is_put: bool, min_busy_s: float, /) -> tuple[float, int, int] | None:
        """Return one direction's seconds at work, and its bytes and tasks, and start again from 0.

        It returns None, and goes on counting, until there are `min_busy_s` seconds.
        """
    def pin_for(self, device: Device, /) -> None:
        """Have a device pin the segment in the background, now or once it is mapped."""
    def close(self) -> None: ...

class DataPlane:
    """The native worker threads, and the links, devices and NICs through which they move bytes."""

    def __init__(self, thread_count: int, timeout_s: float, /) -> None: ...
    def add_link(self, node_name: str, segment_id: int, /) -> Link: ...
    def add_cuda_device(self, library: str, ordinal: int, ptx: str, /) -> CudaDevice: ...
    def add_portable_device(self, host_buffers: int, calls: CallQueue, /) -> PortableDevice: ...
    def add_mooncake_nic(
        self,
        staging: int,
        size: int,
        module_path: str,
        transfer_engine: int,
        request_tail: bytes,
        /,
    ) -> Nic: ...
    def add_python_nic(self, staging: int, size: int, calls: CallQueue, /) -> Nic: ...
    def start(
        self,
        transfer: Transfer,
        links: dict[int, Link],
        device: Device | None,
        queued_work: Pending | None,
        /,
    ) -> None:
        """Start a transfer over `links`, which are by slot. It never waits.

        Values on a device are not touched before `queued_work` has ended.
        """
    def prune(self, idle_s: float, /) -> None:
        """Close idle connections, and free what is no longer used."""
    def take_problems(self) -> list[str]:
        """Return the error messages that the workers have left since the last call."""
    def close(self) -> None: ...
