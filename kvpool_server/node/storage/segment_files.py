"""The files that a node keeps in a folder, which other nodes may share."""

import fcntl
import itertools
import os
from pathlib import Path


class SegmentFiles:
    """Of the files that no live node has, those nearest in size. It lasts until the exit."""

    def __init__(self, folder: Path, kind: str, size_bytes: int) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        old = sorted(folder.glob(f"{kind}-[0-9]*.blocks"))
        old.sort(key=lambda path: abs(path.lstat().st_size - size_bytes))
        for path in itertools.chain(old, (folder / f"{kind}-{n}" for n in itertools.count())):
            # A file of its own: agents hold the blocks' file open, and would hold a lock on it.
            lock = path.with_suffix(".lock")
            fd = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(fd)
        self.blocks, self.ledger = lock.with_suffix(".blocks"), lock.with_suffix(".ledger")
        if not self.blocks.exists():
            self.ledger.unlink(missing_ok=True)

    def open_blocks(self, flags: int = 0) -> int:
        return os.open(self.blocks, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)

    def shortfall(self, size_bytes: int) -> tuple[int, int]:
        """The bytes that the blocks' file lacks for this size, and those that are free."""
        held = 512 * self.blocks.stat().st_blocks if self.blocks.exists() else 0
        room = os.statvfs(self.blocks.parent)
        # A file system of huge pages, or a tmpfs, may have no size.
        free = room.f_bavail * room.f_frsize if room.f_blocks else size_bytes
        return max(0, size_bytes - held), free
