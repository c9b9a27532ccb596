"""A socket server that gives each connection a thread."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192
_LOG_INTERVAL_S = 30.0


class Acceptor:
    """Accepts connections, and calls `serve` for each on a new thread.

    A connection is closed when `serve` returns or raises OSError.
    """

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._listener = listener
        self._serve = serve
        self._connections_left = threading.Semaphore(MAX_CONNECTIONS)
        self._is_closed = False
        threading.Thread(target=self._accept_all, name="accept", daemon=True).start()

    def close(self) -> None:
        """Stop accepting. Open connections end with the process."""
        self._is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_all(self) -> None:
        next_log_at = 0.0
        while True:
            self._connections_left.acquire()
            if self._is_closed:
                return
            try:
                connection, _ = self._listener.accept()
                threading.Thread(
                    target=self._run, args=[connection], name="serve", daemon=True
                ).start()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                self._connections_left.release()
                if self._is_closed:
                    return
                if time.monotonic() >= next_log_at:
                    next_log_at = time.monotonic() + _LOG_INTERVAL_S
                    logger.warning("cannot accept a connection: %s", error)
                time.sleep(0.5)

    def _run(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                self._serve(connection)
        finally:
            self._connections_left.release()
