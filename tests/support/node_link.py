"""A proxy in front of a node's data port, whose link a test can slow down, block and mend."""

import contextlib
import socket
import threading
import time

from support.pool import free_port


class NodeLink:
    """Listens at 127.0.0.2, and passes connections on to the same port at 127.0.0.1.

    Start the node with `flags`. Its heartbeats do not pass through here.
    """

    def __init__(self):
        self._port = free_port()
        self.flags = ("--data-listen", f"127.0.0.1:{self._port}", "--advertise", "127.0.0.2")
        self.bytes_per_s = None  # Of all connections together. None means no limit.
        self.is_passing = threading.Event()  # While it is clear, bytes are held back.
        self.is_passing.set()
        self._free_at = 0.0
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.2", self._port))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_passing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(64 << 10 if self.bytes_per_s else 1 << 20):
                self.is_passing.wait()
                self._wait_for_turn(len(data))
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def _wait_for_turn(self, size):
        if rate := self.bytes_per_s:
            with self._lock:
                self._free_at = until = max(self._free_at, time.monotonic() - 0.01) + size / rate
            time.sleep(max(0, until - time.monotonic()))
