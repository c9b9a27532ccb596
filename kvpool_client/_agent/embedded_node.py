"""The node that `global_segment_size` starts: a child process that ends with its parent."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.config.sources import environment_without_settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import is_another_hosts

logger = logging.getLogger(__name__)

# The wait before a restart doubles while the node keeps ending within the longest wait.
_MIN_RESTART_DELAY_S = 0.5
_MAX_RESTART_DELAY_S = 60.0
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}  # The others are errors.


class EmbeddedNode:
    """A `kvpool node` child process. The constructor returns once it is serving.

    A thread copies the child's log into this process's, and starts another child if it ends.
    """

    def __init__(self, settings: Settings, size_bytes: int, npu: int | None = None) -> None:
        """With protocol ascend, the node shares `npu` with its parent."""
        shares_npu = settings.protocol == "ascend" and npu is not None
        flags = {
            "master": settings.master,
            "segment-size": size_bytes,
            "advertise": _own_address(settings.advertise),
            "protocol": settings.protocol,
            "device-name": f"npu:{npu}" if shares_npu else settings.device_name,
            "socket-dir": settings.socket_dir and os.path.abspath(settings.socket_dir),
            "parent-pid": os.getpid(),
            "stop-timeout": 3,  # Within the wait in close().
            "log-format": "json",
            **{f"tls-{n}": f and os.path.abspath(f) for n, f in vars(settings.tls).items()},
        }
        self._command = [sys.executable, "-m", "kvpool_server", "node"]
        self._command += [f"--{name}={value}" for name, value in flags.items() if value]
        self._lock = threading.Lock()  # So that no child starts once close() has begun.
        self._closing = threading.Event()
        self._process = self._spawn()
        messages = self._relay_log()
        start_log = ""
        for message in messages:
            if message.startswith("kvpool node"):
                break
            start_log = f"{start_log}\n{message}".strip()[-1000:]
        else:
            size = settings.global_segment_size
            reason = start_log or f"its node {self._how_it_ended()}"
            raise ConfigError(f"global_segment_size={size!r}: {reason}")
        threading.Thread(
            target=self._supervise, args=[messages], name="kvpool-node", daemon=True
        ).start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        # From "/", so that no folder which happens to hold a kvpool checkout is imported.
        # In a session of its own, so that a Ctrl-C which the parent survives does not end it.
        return subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            # Settings that are meant for a daemon, such as its disk, are not for this child.
            env=environment_without_settings(),
            start_new_session=True,
        )

    def _relay_log(self) -> Iterator[str]:
        """Log and yield each message of the child, until it ends."""
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                level, message = _parse_log_line(line.decode(errors="replace").rstrip())
                logger.log(level, "kvpool's embedded node: %s", message)
                yield message
        self._process.wait()

    def _supervise(self, messages: Iterator[str]) -> None:
        delay_s = _MIN_RESTART_DELAY_S
        while True:
            started_at = time.monotonic()
            for _ in messages:
                pass
            if self._closing.is_set():
                return
            if time.monotonic() - started_at > _MAX_RESTART_DELAY_S:
                delay_s = _MIN_RESTART_DELAY_S
            logger.error(
                "kvpool's embedded node %s, so its blocks are lost. It restarts in %g s.",
                self._how_it_ended(),
                delay_s,
            )
            self._closing.wait(delay_s)
            delay_s = min(2 * delay_s, _MAX_RESTART_DELAY_S)
            with self._lock:
                if self._closing.is_set():
                    return
                try:
                    self._process = self._spawn()
                    messages = self._relay_log()
                except OSError as error:
                    logger.error("kvpool cannot start its embedded node: %s", error)

    def _how_it_ended(self) -> str:
        code = self._process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _own_address(advertise: str | None) -> str | None:
    """A file that many hosts share may name one of them. That must not stop the others' engines."""
    if advertise and is_another_hosts(advertise):
        logger.warning(
            "kvpool's embedded node ignores advertise=%r, which is not an address of this host. "
            "Set KVPOOL_ADVERTISE on each host to choose a NIC.",
            advertise,
        )
        return None
    return advertise


def _parse_log_line(line: str) -> tuple[int, str]:
    """Return a line's level and message. The Transfer Engine's lines are plain text."""
    try:
        record = json.loads(line)
        message = f"{record['message']}\n{record.get('exception', '')}".rstrip()
        return _LEVELS.get(record["level"], logging.ERROR), message
    except (ValueError, KeyError, TypeError):
        return logging.WARNING, line
