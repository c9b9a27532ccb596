"""A thread for each connection."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192


class Acceptor:
    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._listener, self._serve = listener, serve
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        self._closed = False
        threading.Thread(target=self._accept_all, name="accept", daemon=True).start()

    def close(self) -> None:
        """Stop accepting. Open connections end with the process."""
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_all(self) -> None:
        while self._places.acquire() and not self._closed:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._run, args=[connection], daemon=True).start()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                self._places.release()
                if not self._closed:
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(0.5)

    def _run(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                self._serve(connection)
        finally:
            self._places.release()
