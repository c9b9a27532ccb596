"""A real etcd."""

import shutil
import subprocess

import pytest

from kvpool_client._tls import Tls
from kvpool_server.master.etcd import Etcd, EtcdError
from support.pool import free_port, wait_until


class EtcdServer:
    def __init__(self, folder):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed; Debian has it as etcd-server")
        self.address = f"127.0.0.1:{free_port()}"
        clients, peers = f"http://{self.address}", f"http://127.0.0.1:{free_port()}"
        self._command = [
            *("etcd", "--data-dir", folder, "--unsafe-no-fsync"),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
            *("--initial-cluster", f"default={peers}"),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return not Etcd(self.address, Tls()).exists("/nothing")
        except EtcdError:
            assert self.process.poll() is None, "etcd ended"
            return False
