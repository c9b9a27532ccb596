"""A ledger's file. docs/disk.md describes the format."""

import contextlib
import errno
import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from kvpool_client._common.errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.node.storage.faults import Faults

VERSION = 1
_MAGIC = b"kvpool ledger\n"
_HEADER = struct.Struct("<14sH")  # The magic, and the version.
_FRAME = struct.Struct("<II")  # The entry's length and CRC-32.
_SEAL_BYTES = 4  # A CRC-32 follows the header and each frame.


class LedgerFile:
    """Trouble with it costs the blocks at the next start, and never brings a purged one back."""

    def __init__(self, path: Path, faults: Faults) -> None:
        """Refuses a later release's file, before the node has touched the blocks beside it."""
        self._path, self._faults = path, faults
        self._fd: int | None = None
        self._end = 0
        self.is_stale = False
        version = VERSION
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            version = _version(memoryview(file.read(_HEADER.size + _SEAL_BYTES)))
        if version != VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this kvpool reads {VERSION}. "
                "Upgrade kvpool, or remove that folder's files to start empty."
            )

    def read(self) -> list[pb.Orders]:
        try:
            return list(_parse(memoryview(self._path.read_bytes())))
        except FileNotFoundError:
            return []
        except (OSError, ValueError, DecodeError) as error:
            # What precedes the damage would do, had the rest not perhaps held a purge.
            self._faults.note(f"starting empty, since {self._path} is damaged: {error}")
            return []

    def append(self, entry: pb.Orders) -> None:
        if self._fd is not None:
            with self._or_abandon():
                self._add(self._fd, entry)
                if entry.purges.records:
                    os.fsync(self._fd)
        elif self.is_stale:
            self._remove()

    def rewrite(self, entries: Iterator[pb.Orders]) -> None:
        self._let_go()
        with self._or_abandon():
            draft = self._path.with_suffix(".new")
            self._fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
            _write(self._fd, header := _seal(_HEADER.pack(_MAGIC, VERSION)), 0)
            self._end = _aligned(len(header))
            for entry in entries:
                self._add(self._fd, entry)
            os.fsync(self._fd)
            draft.rename(self._path)
            self.is_stale = False
            folder = os.open(self._path.parent, os.O_DIRECTORY)
            with contextlib.suppress(OSError):  # hugetlbfs has nothing to flush, and says so.
                os.fsync(folder)
            os.close(folder)

    def _add(self, fd: int, entry: pb.Orders) -> None:
        # The frame goes last, and lies within one page, so a kill leaves all of it or zeros.
        body = entry.SerializeToString()
        frame = _seal(_FRAME.pack(len(body), zlib.crc32(body)))
        _write(fd, body, self._end + len(frame))
        _write(fd, frame, self._end)
        self._end = _aligned(self._end + len(frame) + len(body))

    @contextlib.contextmanager
    def _or_abandon(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._faults.note(f"giving up {self._path}, which cannot be written: {error}")
            self._let_go()
            self._remove()

    def _remove(self) -> None:
        self.is_stale = True
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            self.is_stale = False
            self._path.with_suffix(".new").unlink()

    def _let_go(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)


def _version(data: memoryview) -> int:
    magic, version = _HEADER.unpack(_unseal(data, 0, _HEADER.size))
    if magic != _MAGIC:
        raise ValueError("it is not a ledger")
    return int(version)


def _parse(data: memoryview) -> Iterator[pb.Orders]:
    _version(data)
    at = _aligned(_HEADER.size + _SEAL_BYTES)
    while any(data[at : at + _FRAME.size + _SEAL_BYTES]):
        length, crc = _FRAME.unpack(_unseal(data, at, _FRAME.size))
        at += _FRAME.size + _SEAL_BYTES
        body = data[at : at + length]
        if len(body) < length or zlib.crc32(body) != crc:
            raise ValueError(f"the entry at byte {at} fails its checksum")
        entry = pb.Orders.FromString(bytes(body))
        checks.check_memory(entry)  # Or every master would refuse the segment.
        yield entry
        at = _aligned(at + length)


def _aligned(offset: int) -> int:
    return offset + -offset % 16


def _seal(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_SEAL_BYTES, "little")


def _unseal(data: memoryview, at: int, size: int) -> bytes:
    sealed = bytes(data[at : at + size + _SEAL_BYTES])
    if len(sealed) < size + _SEAL_BYTES or _seal(sealed[:size]) != sealed:
        raise ValueError(f"the header at byte {at} fails its checksum")
    return sealed[:size]


def _write(fd: int, data: bytes, offset: int) -> None:
    end = offset + len(data)
    try:
        while offset < end:
            offset += os.pwrite(fd, memoryview(data)[offset - end :], offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # hugetlbfs can be written only through a mapping of whole pages.
        size = end + -end % os.fstatvfs(fd).f_bsize
        os.posix_fallocate(fd, 0, size)
        with mmap.mmap(fd, size) as pages:
            pages[offset:end] = data
