"""The files in which a segment outlives its node, in a folder that other nodes may share."""

import fcntl
import itertools
import os
from pathlib import Path


class SegmentFiles:
    """The blocks, ledger and lock files of one segment.

    A node locks the unused set that is closest to its own size, or else a new set, and holds it
    until it exits.
    """

    def __init__(self, folder: Path, prefix: str, size_bytes: int) -> None:
        """The files are named PREFIX-NUMBER.blocks, .ledger and .lock."""
        folder.mkdir(0o700, parents=True, exist_ok=True)
        existing = sorted(folder.glob(f"{prefix}-[0-9]*.blocks"))
        existing.sort(key=lambda path: abs(path.lstat().st_size - size_bytes))
        numbered = (folder / f"{prefix}-{number}" for number in itertools.count())
        for path in itertools.chain(existing, numbered):
            # The lock is a separate file because agents keep the blocks file open, and so would
            # keep a lock on it alive after the node's exit.
            if _try_lock(path.with_suffix(".lock")):
                break
        self.blocks_path = path.with_suffix(".blocks")
        self.ledger_path = path.with_suffix(".ledger")
        if not self.blocks_path.exists():
            self.ledger_path.unlink(missing_ok=True)

    def open_blocks(self, flags: int = 0) -> int:
        """Open or create the blocks file, and return its descriptor."""
        return os.open(self.blocks_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)

    def needed_and_free_bytes(self, size_bytes: int) -> tuple[int, int]:
        """Return what the blocks file lacks to reach this size, and its file system's free room."""
        held_bytes = 512 * self.blocks_path.stat().st_blocks if self.blocks_path.exists() else 0
        file_system = os.statvfs(self.blocks_path.parent)
        # hugetlbfs and tmpfs can be mounted without a size, and then report no blocks.
        has_size = file_system.f_blocks > 0
        free_bytes = file_system.f_bavail * file_system.f_frsize if has_size else size_bytes
        return max(0, size_bytes - held_bytes), free_bytes


def _try_lock(path: Path) -> bool:
    """Lock the file until this process exits. Returns False if it is locked already."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return False
    return True
