"""Hands a segment's descriptor to agents on this host."""

import contextlib
import os
import secrets
import socket
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.wire import SEGMENT_OFFER, short_path
from kvpool_server.node.serving.acceptor import Acceptor
from kvpool_server.node.storage.segment import Segment


@dataclass(frozen=True)
class SocketSettings:
    """The kernel admits the socket's owner, and its group if one is given."""

    folder: Path
    user_id: int | None = None
    group_id: int | None = None


def default_socket_dir() -> Path:
    folder = Path(f"/tmp/kvpool-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o711)
    if folder.exists() and folder.lstat().st_uid != os.getuid():
        raise ConfigError(f"{folder} belongs to another user. Choose a folder with --socket-dir.")
    return folder


class UnixServer:
    def __init__(self, serve: Callable[[socket.socket], None], settings: SocketSettings) -> None:
        folder = settings.folder
        self.path = folder.absolute() / f"node-{secrets.token_hex(8)}.sock"
        listener = socket.socket(socket.AF_UNIX)
        try:
            folder.mkdir(0o711, parents=True, exist_ok=True)
            for path in self.path.parent.glob("node-*.sock"):
                _remove_if_dead(path)
            # It takes its name only once it listens, or another node might think it dead.
            unready = self.path.with_suffix(".new")
            with short_path(str(unready)) as name:
                listener.bind(name)
            _admit(unready, settings)
            listener.listen(1024)
            unready.rename(self.path)
        except OSError as error:
            listener.close()
            raise ConfigError(
                f"cannot make a socket in --socket-dir {folder}: {error.strerror}. "
                "Choose a folder that this user can write to."
            ) from None
        self._acceptor = Acceptor(listener, serve)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        self._acceptor.close()


def serve_segment(segment: Segment, connection: socket.socket) -> None:
    offer(connection, segment.id, segment)
    connection.recv(1)


def offer(connection: socket.socket, segment_id: int, memory: Segment) -> None:
    socket.send_fds(connection, [SEGMENT_OFFER.pack(segment_id, memory.mapping.size)], [memory.fd])


def _admit(path: Path, settings: SocketSettings) -> None:
    path.chmod(0o600 if settings.group_id is None else 0o660)
    try:
        os.chown(path, *(-1 if i is None else i for i in (settings.user_id, settings.group_id)))
    except OSError as error:
        path.unlink()
        raise ConfigError(
            f"cannot give the socket to --socket-user or --socket-group: {error.strerror}. Name a "
            "group that this user is in, or give the node CAP_CHOWN."
        ) from None


def _remove_if_dead(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        try:
            with short_path(str(path)) as name:
                probe.connect(name)
        except ConnectionRefusedError:
            if stat.S_ISSOCK(path.lstat().st_mode):
                path.unlink()
