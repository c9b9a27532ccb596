"""Keeps a node's data port at the address that its host name stands for."""

import logging
import socket
import threading
from collections.abc import Callable

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, resolve_all
from kvpool_server.listening import listen
from kvpool_server.node.serving.acceptor import Acceptor

logger = logging.getLogger(__name__)

_INTERVAL_S = 2.0


class NameFollower:
    """Serves a listener, and replaces it whenever its host name moves to another address.

    Agents look the name up for each new link, so they follow it too.
    """

    def __init__(
        self, host: str, listener: socket.socket, serve: Callable[[socket.socket], None]
    ) -> None:
        """`host` is the name, or the numeric address, at which the listener was opened."""
        self._ip, port = listener.getsockname()[:2]
        self._address = Address(host, port)
        self._serve = serve
        self._acceptor = Acceptor(listener, serve)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        if host != self._ip:
            threading.Thread(target=self._run, name="follow-name", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self._acceptor.close()

    def _run(self) -> None:
        refused_ip = None  # So that it is logged once.
        while not self._closing.wait(_INTERVAL_S):
            try:
                ips = [ip for _, ip in resolve_all(self._address)]
            except OSError:
                continue
            if self._ip in ips:
                continue
            ip = ips[0]
            try:
                self._move_to(ip)
                refused_ip = None
            except ConfigError as error:
                if ip != refused_ip:
                    logger.warning("agents now dial %s at %s: %s", self._address.host, ip, error)
                refused_ip = ip

    def _move_to(self, ip: str) -> None:
        with self._lock:
            if self._closing.is_set():
                return
            listener = listen("the data port", self._address._replace(host=ip))
            self._acceptor.close()
            self._acceptor, self._ip = Acceptor(listener, self._serve), ip
        logger.info("%s has moved to %s, so the data port listens there", self._address.host, ip)
