"""Opens the segments that a node's settings ask for, each with its ledger."""

import errno
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._common.config.settings import NodeSettings
from kvpool_client._common.errors import ConfigError
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.node.storage.ledger_file import LedgerFile
from kvpool_server.node.storage.memory import MemorySegment
from kvpool_server.node.storage.segment import Segment
from kvpool_server.node.storage.segment_files import SegmentFiles

# These mean that --disk names an unusable folder, which stops the node. Any other error is the
# disk's own fault, and the node goes on without it.
_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP)


@dataclass(frozen=True)
class NodeStorage:
    """A node's memory, and those of its disks that work."""

    memory: MemorySegment
    memory_ledger: Ledger
    disks: list[tuple[DiskSegment, Ledger]]
    errors: FileErrors

    def segments_by_id(self) -> dict[int, Segment]:
        return {self.memory.id: self.memory, **{disk.id: disk for disk, _ in self.disks}}


def open_storage(settings: NodeSettings) -> NodeStorage:
    """Allocate every segment in full, which can take minutes."""
    errors = FileErrors()
    memory, ledger = _open_memory(settings, errors)
    disks = [_open_disk(Path(path), settings.disk_size or 0, errors) for path in settings.disks()]
    return NodeStorage(memory, ledger, [disk for disk in disks if disk], errors)


def _open_memory(settings: NodeSettings, errors: FileErrors) -> tuple[MemorySegment, Ledger]:
    if not settings.segment_dir:
        return MemorySegment(settings.segment_size), Ledger()
    folder = Path(settings.segment_dir)
    prefix = "segment" if settings.numa_node is None else f"segment-numa{settings.numa_node}"
    try:
        files = SegmentFiles(folder, prefix, settings.segment_size)
    except OSError as error:
        raise _unusable_folder("--segment-dir", folder, error) from None
    ledger_file = LedgerFile(files.ledger_path, errors)
    return MemorySegment(settings.segment_size, files), Ledger(ledger_file)


def _open_disk(
    folder: Path, size_bytes: int, errors: FileErrors
) -> tuple[DiskSegment, Ledger] | None:
    """Return None if the disk has failed."""
    try:
        files = SegmentFiles(folder, "disk", size_bytes)
        ledger_file = LedgerFile(files.ledger_path, errors)
        return DiskSegment(files, size_bytes, errors), Ledger(ledger_file)
    except OSError as error:
        if error.errno in _WRONG_FOLDER:
            raise _unusable_folder("--disk", folder, error) from None
        errors.record(f"going on without --disk {folder}: {error.strerror}", always_logs=True)
        return None


def _unusable_folder(flag: str, folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot use {flag} {folder}: {error.strerror}. Choose a folder that this user may write."
    )
