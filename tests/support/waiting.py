"""Waits for conditions, and finds free ports. It imports nothing of kvpool."""

import socket
import time


def wait_until(condition, timeout_s=20.0):
    """Polls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
