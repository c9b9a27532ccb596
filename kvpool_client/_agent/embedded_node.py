"""The node that `global_segment_size` starts: a child process that ends with its parent."""

import os
import subprocess
import sys
import tempfile

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.config.sources import environment_without_settings
from kvpool_client._common.errors import ConfigError


class EmbeddedNode:
    """A `kvpool node` child process. The constructor returns once it is serving."""

    def __init__(self, settings: Settings, size_bytes: int, npu: int | None = None) -> None:
        """With protocol ascend, the node shares `npu` with its parent."""
        shares_npu = settings.protocol == "ascend" and npu is not None
        flags = {
            "master": settings.master,
            "segment-size": size_bytes,
            "protocol": settings.protocol,
            "device-name": f"npu:{npu}" if shares_npu else settings.device_name,
            "socket-dir": settings.socket_dir and os.path.abspath(settings.socket_dir),
            "parent-pid": os.getpid(),
            "stop-timeout": 3,  # Within the wait in close().
            **{f"tls-{n}": f and os.path.abspath(f) for n, f in vars(settings.tls).items()},
        }
        command = [sys.executable, "-m", "kvpool_server", "node"]
        command += [f"--{name}={value}" for name, value in flags.items() if value]
        with tempfile.TemporaryFile() as log:
            # From "/", so that no folder which happens to hold a kvpool checkout is imported.
            # In a session of its own, so that a Ctrl-C which the parent survives does not end it.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                # Settings that are meant for a daemon, such as its disk, are not for this child.
                env=environment_without_settings(),
                start_new_session=True,
            )
            assert self._process.stdout
            with self._process.stdout as output:
                if any(line.startswith(b"kvpool node") for line in output):
                    return
            self._process.wait()
            log.seek(0)
            reason = log.read().decode(errors="replace").strip()[-1000:]
        raise ConfigError(f"global_segment_size={settings.global_segment_size!r}: {reason}")

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
