"""A segment's Unix socket, through which agents on this host get memory to map."""

import contextlib
import os
import secrets
import socket
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.wire import SEGMENT_HANDSHAKE, short_path
from kvpool_server.node.serving.acceptor import Acceptor
from kvpool_server.node.storage.memory import MemorySegment


@dataclass(frozen=True)
class SocketAccess:
    """Who may connect to a socket: its owner, and its group if one is given.

    The kernel enforces this. Without a `user_id`, the owner is the node's own user.
    """

    user_id: int | None = None
    group_id: int | None = None


class UnixServer:
    """Listens on a new socket in a folder, and removes the sockets that dead nodes left there."""

    def __init__(
        self, serve: Callable[[socket.socket], None], folder: Path, access: SocketAccess
    ) -> None:
        self.path = folder.absolute() / f"node-{secrets.token_hex(8)}.sock"
        listener = socket.socket(socket.AF_UNIX)
        try:
            folder.mkdir(0o711, parents=True, exist_ok=True)
            for path in self.path.parent.glob("node-*.sock"):
                _remove_if_dead(path)
            # The socket gets its real name only once it listens. Before that, another node would
            # take it for a dead node's and remove it.
            temporary = self.path.with_suffix(".new")
            with short_path(str(temporary)) as name:
                listener.bind(name)
            _set_access(temporary, access)
            listener.listen(1024)
            temporary.rename(self.path)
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


def serve_memory(memory: MemorySegment, connection: socket.socket) -> None:
    """Send the segment's descriptor, then stay connected so that the agent sees the node exit."""
    send_handshake(connection, memory.id, memory)
    connection.recv(1)


def send_handshake(connection: socket.socket, segment_id: int, memory: MemorySegment) -> None:
    """Send a segment's id, with the size and descriptor of the memory that the agent is to map."""
    handshake = SEGMENT_HANDSHAKE.pack(segment_id, memory.mapping.size_bytes)
    socket.send_fds(connection, [handshake], [memory.fd])


def _set_access(path: Path, access: SocketAccess) -> None:
    path.chmod(0o600 if access.group_id is None else 0o660)
    user_id = -1 if access.user_id is None else access.user_id  # -1 leaves it as it is.
    group_id = -1 if access.group_id is None else access.group_id
    try:
        os.chown(path, user_id, group_id)
    except OSError as error:
        path.unlink()
        raise ConfigError(
            f"cannot give the socket to --socket-user or --socket-group: {error.strerror}. Name a "
            "group that this user is in, or give the node CAP_CHOWN."
        ) from None


def _remove_if_dead(path: Path) -> None:
    """Remove a socket on which nothing listens."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        try:
            with short_path(str(path)) as name:
                probe.connect(name)
        except ConnectionRefusedError:
            if stat.S_ISSOCK(path.lstat().st_mode):
                path.unlink()
