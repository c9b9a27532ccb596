"""Starts real kvpool daemons as child processes, on loopback ports that they choose."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import read_status
from support.direct_http import open_url
from support.waiting import free_port as free_port
from support.waiting import wait_until

KVPOOL = [sys.executable, "-m", "kvpool_server"]


def run_kvpool(*arguments, prefix=(), **environment):
    """Runs a kvpool command to its end. `prefix` is a command that wraps it, such as unshare."""
    command = [*prefix, *KVPOOL, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=os.environ | environment
    )


def read_samples(text):
    """Parses Prometheus text into {(name, label values...): value}."""
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for s in samples}


def open_files(pid):
    """Returns {descriptor: name} for a process, less the files that it closes during the call."""
    names = {}
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            names[int(descriptor)] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return names


class Daemon:
    """One `kvpool master`, `node` or `serve` process, which a test can freeze, kill and restart."""

    def __init__(self, *arguments, prefix=(), env=None, stderr=None):
        self._command = [*prefix, *KVPOOL, *map(str, arguments)]
        self._env = os.environ | (env or {})
        self._stderr = stderr
        self.crashes = []
        self.start()

    def start(self):
        """Starts the process, and waits for the banner that says it is ready."""
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=self._stderr, env=self._env
        )
        last_line = b"kvpool node" if "node" in self._command else b"--kv-transfer-config"
        banner = b""
        while last_line not in banner or not banner.endswith(b"\n"):
            assert select.select([self.process.stdout], [], [], 60)[0], "it did not start"
            more = os.read(self.process.stdout.fileno(), 4096)
            assert more, f"it ended with code {self.process.wait()}"
            banner += more
        self.banner = banner.decode()
        if found := re.search(r"listens on (\S+), with metrics at (\S+)", self.banner):
            self.address, self.metrics_url = found.groups()
            self._command += ["--listen", self.address]  # A restart comes back at the same place.
        if found := re.search(r"kvpool node (\S+)", self.banner):
            self.name = found[1]

    def status(self, **settings):
        """Returns the master's status document."""
        client_settings = Settings(self.address, timeout_s=20, **settings)
        with contextlib.closing(MasterClient(client_settings)) as master:
            return read_status(master)

    def wait_until_rebuilt(self):
        """Waits until a new master has rebuilt its index from the nodes' inventories."""
        wait_until(lambda: not self.status()["rebuilding"])

    def wait_until_logged(self):
        """Waits until the nodes' ledgers hold every commit so far.

        It purges an unused namespace: a node confirms a purge only after the log before it.
        """
        with contextlib.closing(MasterClient(Settings(self.address))) as master:
            reply = master.purge(pb.PurgeRequest(namespace_id=bytes(16)))
        assert not reply.unrecorded_nodes

    def stop(self):
        """Ends the process with SIGTERM, and expects a clean exit."""
        self.process.terminate()
        assert self.process.wait(30) == 0
        self.process.stdout.close()

    def metrics_text(self):
        return open_url(self.metrics_url, timeout=10).read().decode()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        """Ends the process with SIGKILL, and records whether it had already crashed."""
        self.process.kill()
        if -self.process.wait() in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            self.crashes.append(signal.Signals(-self.process.returncode))
        self.process.stdout.close()

    def segment(self):
        """Returns a path that opens the node's memory as a file, for a test to damage."""
        pid = self.process.pid
        descriptor = next(fd for fd, name in open_files(pid).items() if "memfd:kvpool" in name)
        return f"/proc/{pid}/fd/{descriptor}"

    def corrupt(self, offset=0, size=None):
        """Flips bits in `size` bytes of the node's memory, or in all of it from `offset` on."""
        import numpy as np

        memory = np.memmap(self.segment(), np.uint8, "r+")
        end = None if size is None else offset + size
        memory[offset:end] ^= 0x55


class Cluster:
    """The daemons of one host. They share a socket folder, and close() kills them all."""

    def __init__(self, socket_dir):
        self.socket_dir = socket_dir
        self._daemons = []

    def master(self, *flags, listen="127.0.0.1:0", command="master", **options):
        addresses = ("--listen", listen, "--metrics-listen", "127.0.0.1:0")
        return self._add(Daemon(command, *addresses, *flags, **options))

    def serve(self, size="64MB", *flags, **options):
        flags = ("--segment-size", size, "--socket-dir", self.socket_dir, *flags)
        return self.master(*flags, command="serve", **options)

    def node(self, master, size="64MB", *flags, **options):
        flags = ("--segment-size", size, "--socket-dir", self.socket_dir, *flags)
        return self._add(Daemon("node", "--master", master.address, *flags, **options))

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
        assert not [crash for daemon in self._daemons for crash in daemon.crashes]

    def _add(self, daemon):
        self._daemons.append(daemon)
        return daemon
