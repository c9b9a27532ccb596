"""Stores a ledger in a file, so that it survives a restart. docs/disk.md describes the format."""

import contextlib
import errno
import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from kvpool_client._common.errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import validation
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import DamagedLedger

VERSION = 1
_MAGIC = b"kvpool ledger\n"
_HEADER = struct.Struct("<14sH")  # The magic, and the version.
_FRAME = struct.Struct("<II")  # It precedes each update, with the update's length and CRC-32.
_CRC_BYTES = 4  # A CRC-32 follows the header and each frame.


class LedgerFile:
    """A LedgerStore in one file, which is a header followed by checksummed updates.

    If the file is damaged or cannot be written, the segment starts empty the next time. No failure
    brings a purged block back.
    """

    def __init__(self, path: Path, errors: FileErrors) -> None:
        """Raises ConfigError for another format version, before the node touches the blocks."""
        self._path = path
        self._errors = errors
        self._fd: int | None = None  # None until `rewrite`, and after a failed write.
        self._end_offset = 0
        self.is_stale = False
        version = VERSION
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            version = _read_version(file)
        if version != VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this kvpool reads {VERSION}. "
                "Upgrade kvpool, or remove that folder's files to start empty."
            )

    def read(self) -> Iterator[pb.Orders]:
        try:
            with self._path.open("rb") as file:
                yield from _parse(file)
        except FileNotFoundError:
            return
        except (OSError, ValueError, DecodeError) as error:
            self._errors.record(f"starting empty, since {self._path} is damaged: {error}")
            raise DamagedLedger from error

    def append(self, update: pb.Orders) -> None:
        if self._fd is not None:
            with self._removing_on_error():
                self._write_update(self._fd, update)
                if update.purges.records or update.registry.facts:
                    os.fsync(self._fd)
        elif self.is_stale:
            self._remove()

    def rewrite(self, updates: Iterator[pb.Orders]) -> None:
        self.close()
        with self._removing_on_error():
            new_path = self._path.with_suffix(".new")
            self._fd = os.open(new_path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
            header = _with_crc(_HEADER.pack(_MAGIC, VERSION))
            _write_at(self._fd, header, 0)
            self._end_offset = _aligned(len(header))
            for update in updates:
                self._write_update(self._fd, update)
            os.fsync(self._fd)
            new_path.rename(self._path)
            self.is_stale = False
            folder = os.open(self._path.parent, os.O_DIRECTORY)
            with contextlib.suppress(OSError):  # hugetlbfs does not support fsync.
                os.fsync(folder)
            os.close(folder)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _write_update(self, fd: int, update: pb.Orders) -> None:
        # The frame is written after its body, and lies within one page. So a kill leaves either a
        # whole update, or a frame of zeros, which marks the end of the file.
        body = update.SerializeToString()
        frame = _with_crc(_FRAME.pack(len(body), zlib.crc32(body)))
        _write_at(fd, body, self._end_offset + len(frame))
        _write_at(fd, frame, self._end_offset)
        self._end_offset = _aligned(self._end_offset + len(frame) + len(body))

    @contextlib.contextmanager
    def _removing_on_error(self) -> Iterator[None]:
        """If a write fails, stop writing and remove the file, which is now out of date."""
        try:
            yield
        except OSError as error:
            self._errors.record(f"giving up {self._path}, which cannot be written: {error}")
            self.close()
            self._remove()

    def _remove(self) -> None:
        """Remove the file. If that fails too, `is_stale` stays set and `append` tries again."""
        self.is_stale = True
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            self.is_stale = False
            self._path.with_suffix(".new").unlink()


def _read_version(file: BinaryIO) -> int:
    magic, version = _HEADER.unpack(_without_crc(file.read(_HEADER.size + _CRC_BYTES), _HEADER, 0))
    if magic != _MAGIC:
        raise ValueError("it is not a ledger")
    return int(version)


def _parse(file: BinaryIO) -> Iterator[pb.Orders]:
    _read_version(file)
    file_bytes = os.fstat(file.fileno()).st_size
    while True:
        offset = file.seek(_aligned(file.tell()))
        frame = file.read(_FRAME.size + _CRC_BYTES)
        if not any(frame):
            return
        length, crc = _FRAME.unpack(_without_crc(frame, _FRAME, offset))
        body = file.read(min(length, file_bytes))
        if len(body) < length or zlib.crc32(body) != crc:
            raise ValueError(f"the entry at byte {offset} fails its checksum")
        update = pb.Orders.FromString(body)
        validation.check_segment_metadata(update)  # Or every master would refuse the segment.
        yield update


def _aligned(offset: int) -> int:
    return offset + -offset % 16


def _with_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def _without_crc(data: bytes, layout: struct.Struct, offset: int) -> bytes:
    """Return the header that was read at `offset`. Raises ValueError unless its CRC-32 is right."""
    if len(data) < layout.size + _CRC_BYTES or _with_crc(data[: layout.size]) != data:
        raise ValueError(f"the header at byte {offset} fails its checksum")
    return data[: layout.size]


def _write_at(fd: int, data: bytes, offset: int) -> None:
    end = offset + len(data)
    try:
        while offset < end:
            unwritten = memoryview(data)[-(end - offset) :]
            offset += os.pwrite(fd, unwritten, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # hugetlbfs can be written only through a mapping of whole pages.
        size = end + -end % os.fstatvfs(fd).f_bsize
        os.posix_fallocate(fd, 0, size)
        with mmap.mmap(fd, size) as pages:
            pages[offset:end] = data
